"""Decides what commands may read: the system and the user's toolchains, and nothing private."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from codemode.workspace.private import OWN_STATE, credentials, homes, real, storage_files
from codemode.workspace.shell.policy import HIDDEN, READ, SHARED_MEMORY, WRITE, Policy
from codemode.workspace.shell.settings import Settings

# In a home folder: programs, libraries and downloaded packages.
_TOOLCHAINS = """
    .pyenv .virtualenvs .rye/py .pixi/envs .conda/envs .local/lib .local/pipx/venvs
    miniconda3 miniforge3 anaconda3 mambaforge
    .local/share/uv/python .local/share/uv/tools .local/share/pipx/venvs .local/share/virtualenvs
    .cache/pypoetry/virtualenvs .cache/ms-playwright .cache/node/corepack
    .nvm .fnm .volta .nodenv .bun/bin .deno/bin .local/share/fnm .local/share/pnpm
    .rustup .cargo/bin .cargo/registry .cargo/git .cargo/env go/pkg/mod
    .sdkman .jdks .m2/repository .rbenv .rvm .ghcup .opam .nix-profile
    .asdf .tool-versions .local/share/mise .config/git/ignore .config/git/attributes
""".split()  # noqa: SIM905
_TOOLCHAIN_VARIABLES = """
    VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT NVM_DIR RUSTUP_HOME GOROOT JAVA_HOME
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS
""".split()  # noqa: SIM905
# These choose registries and versions, and are shown unless they may hold a credential.
_SETTINGS = """
    .npmrc .yarnrc .yarnrc.yml .cargo/config .cargo/config.toml .pip/pip.conf .config/pip/pip.conf
    .config/uv/uv.toml .config/go/env .config/mise/config.toml .condarc .m2/settings.xml
""".split()  # noqa: SIM905
_MAY_BE_SECRET = re.compile(rb"(?i)token|secret|pass|auth|key|credential|://[^/\s]*@")
# What a program in `prefix/bin` needs of its prefix. Some prefixes hold the user's own files too.
_LIBRARIES = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
_DATA = ("share", "pkg", "versions")
_LARGE_FOLDERS = ("/usr/bin", "/usr/sbin")
_MAX_LINKS = 40


def policy_for(
    settings: Settings, temporary: str, environment: Mapping[str, str], more: Iterable[Path] = ()
) -> Policy:
    """Decide what a session's commands may reach. `more` has further paths that they read."""
    given = [*settings.readable, *settings.writable[1:]]
    private = [*homes(), *credentials(), Path(SHARED_MEMORY), real("/run/secrets")]
    private += map(real, filter(None, [os.environ.get("XDG_RUNTIME_DIR")]))
    hidden = [path for path in private if not _is_in(path, given)]
    # A grant of a folder above these is not meant to open them.
    ours = [Path(temporary).parent, *(real(home / OWN_STATE) for home in homes())]
    hidden += [p for p in ours if settings.has_mounts or not _is_in(p, settings.writable[1:])]
    storage = [str(path) for path in storage_files()]

    wanted = [*_toolchains(settings, environment), *_repository(settings), *more]
    found = {path: real(path) for path in wanted if os.path.exists(path)}  # noqa: PTH110
    ways = {path: list(_links(path)) for path in (*found, *settings.as_named)}
    closed, folders = credentials(), homes()
    # No guess opens a private place as a whole, or anything that a command could have put there.
    needed = [
        place
        for path, place in found.items()
        if _is_in(place, hidden)
        and not (_is_in(place, closed) or any(_is_in(home, [place]) for home in folders))
        and not any(_is_in(link, settings.writable) for link, _ in ways[path])
    ]
    readable = [
        path for path in (*needed, *settings.readable) if not _is_in(path, settings.writable)
    ]
    rules = {
        **{str(path): READ for path in readable},
        **{str(path): HIDDEN for path in hidden if path.exists() and path not in given},
        **dict.fromkeys(storage, HIDDEN),
        **{str(path): WRITE for path in (*settings.writable, temporary)},
    }
    links = {str(link): target for way in ways.values() for link, target in way}
    system = settings.landlock_version, settings.has_mounts, "processes" in settings.namespaces
    return Policy(*system, settings.network, rules, links, storage)


def new_temporary_folder() -> str:
    """Make a session's folder. All lie in one, so that one rule hides those of other sessions."""
    shared = real(tempfile.gettempdir()) / f"codemode-{os.geteuid()}"
    shared.mkdir(mode=0o700, exist_ok=True)
    if shared.is_symlink() or shared.stat().st_uid != os.geteuid():
        raise PermissionError(f"{shared} is not this user's own. Remove it, or set TMPDIR")
    return tempfile.mkdtemp(prefix="", dir=shared)


def _is_in(path: Path, folders: Iterable[Path]) -> bool:
    # `is_relative_to` is slow enough to hold up the event loop.
    return any(path.parts[: len(folder.parts)] == folder.parts for folder in folders)


def _toolchains(settings: Settings, environment: Mapping[str, str]) -> Iterator[Path]:
    for home in homes():
        yield from (home / name for name in _TOOLCHAINS)
        yield from filter(_holds_no_secret, (home / name for name in _SETTINGS))
    yield from (Path(environment[name]) for name in _TOOLCHAIN_VARIABLES if environment.get(name))
    if cargo := environment.get("CARGO_HOME"):
        yield from (Path(cargo, name) for name in ("bin", "registry", "git"))
    # The program `apply_patch` is this package, run by this interpreter.
    yield Path(__file__).parents[2]
    yield from (Path(folder) for folder in sys.path if folder.endswith("-packages"))
    folders = [f"{sys.prefix}/bin", f"{sys.base_prefix}/bin", os.path.dirname(settings.shell)]  # noqa: PTH120
    for folder in map(Path, {*folders, *environment.get("PATH", "").split(os.pathsep)}):
        if folder.is_absolute() and not settings.may_write(folder):
            yield from _with_prefix(folder)
            for program in _linked_programs(folder):
                yield program
                if (its_folder := real(program).parent).name == "bin":
                    yield from _with_prefix(its_folder)


def _with_prefix(folder: Path) -> Iterator[Path]:
    yield folder
    if folder.name in ("bin", "shims"):
        is_mixed = real(folder.parent) in homes() or folder.parent.name == ".local"
        yield from (folder.parent / name for name in _LIBRARIES + (() if is_mixed else _DATA))


def _linked_programs(folder: Path) -> Iterator[Path]:
    """Find the programs that installers link into a folder such as `~/.local/bin`."""
    if str(real(folder)) not in _LARGE_FOLDERS:
        with suppress(OSError):
            for path in folder.iterdir():
                if path.is_symlink() and os.access(path, os.X_OK) and path.is_file():
                    yield path


def _holds_no_secret(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and not _MAY_BE_SECRET.search(path.read_bytes())
    return False


def _repository(settings: Settings) -> Iterator[Path]:
    """Find the repository that the root is a part or a worktree of."""
    for folder in (settings.root, *settings.root.parents):
        with suppress(OSError, UnicodeError):
            if (mark := folder / ".git").exists():
                yield folder
            if mark.is_file():
                with mark.open() as file:
                    own = real(folder / file.readline(4096).removeprefix("gitdir:").strip())
                # A command can write the mark, but not this way back to it.
                is_outside = own.parent.name == "worktrees" and not settings.may_write(own)
                if is_outside and real(own / (own / "gitdir").read_text().strip()) == mark:
                    yield own.parents[1]


def _links(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield each link that is followed on the way to a path, and its target."""
    for _ in range(_MAX_LINKS):
        steps = (*reversed(path.parents), path)
        if not (link := next(filter(os.path.islink, steps), None)):
            return
        yield real(link.parent) / link.name, str(target := link.readlink())
        path = link.parent / target / path.relative_to(link)
