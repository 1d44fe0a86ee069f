"""What a developer does all day needs no option, with the project and its tools in the home."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from shells import needs_landlock, once, shell_in, write

pytestmark = [pytest.mark.anyio, once, needs_landlock]

RUSTUP = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")
GIT_SETTINGS = {
    ".gitconfig": """
        [user]
            name = "Some \\"One\\" Else"
            email = home@example.com
        [commit]
            gpgsign = true
        [core]
            excludesFile = ~/.ignored
        [url "https://me:made-up-1a2b@example.com/"]
            insteadOf = https://example.com/
        [github]
            token = made-up
        [includeIf "gitdir:~/work/"]
            path = dotfiles/work
    """,
    "dotfiles/work": "[user]\nemail = work@example.com\n",
    ".ignored": ".env\n",
}


@pytest.fixture
def root(home, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GIT_", "CARGO_", "RUSTUP_")):
            monkeypatch.delenv(name)
    (home / "work/app").mkdir(parents=True)
    return home / "work/app"


async def test_git_commits_under_the_users_name(root, home, has_mounts):
    write(home, GIT_SETTINGS)
    write(root, {"a": "", ".env": ""})
    async with shell_in(root) as sh:
        commit = "git init -qb main && git add . && git commit -qm first && git gc -q"
        said = await sh.output(f"{commit} && git log --format='%an %ae' --name-only", login=True)
        assert said == 'Some "One" Else work@example.com\n\na\n'
        assert "made-up" not in (await sh.run("git config -l; cat ~/.gitconfig"))["output"]
        await sh.output("mkdir part")
    subprocess.run(["git", "worktree", "add", "-q", "../other"], cwd=root, check=True)
    for folder in (root / "part", home / "work/other"):
        async with shell_in(folder) as sh:
            assert await sh.output("git status --short; git log --format=%s") == "first\n"
            hint = (await sh.run("git commit --allow-empty -m x"))["hint"]
            assert hint.startswith(f"{root}/.git is closed") and "`writable`" in hint
    async with shell_in(home / "work/other", writable=[root / ".git"]) as sh:
        await sh.output("git commit --allow-empty -m x")


async def test_python_runs_from_a_virtual_environment(root, home, has_mounts):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "envs/a"], check=True)
    next(home.glob("envs/a/lib/*/site-packages")).joinpath("mine.py").write_text("print('mine')")
    write(root, {"test_it.py": "def test_it(tmp_path): (tmp_path / 'f').touch()"})
    env = {"PATH": f"{home}/envs/a/bin:/usr/bin:/bin", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    async with shell_in(root, env=env) as sh:
        assert await sh.output("python -m mine", login=True) == "mine\n"
        await sh.output("python -m venv --without-pip .venv && .venv/bin/python -c 'import ssl'")
        assert "1 passed in" in await sh.output(f"{shlex.quote(sys.executable)} -m pytest -q")
        await sh.output('mkdir -p "$XDG_CACHE_HOME/pip" "$npm_config_cache"')


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
async def test_node_runs_a_tool_that_is_linked_into_the_path(root, home, has_mounts):
    tool = "#!/usr/bin/env node\nconsole.log(require('../lib/data'), process.execPath)"
    write(home, {"opt/kit/bin/kit": tool, "opt/kit/lib/data.js": "module.exports = 42"})
    write(home, {".profile": "PATH=$HOME/.local/bin:$HOME/.nvm/current/bin:$PATH"})
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin/kit").symlink_to("../../opt/kit/bin/kit")
    (home / ".nvm/v1/bin").mkdir(parents=True)
    (home / ".nvm/current").symlink_to("v1")
    (home / ".nvm/v1/bin/node").symlink_to(shutil.which("node"))
    async with shell_in(root) as sh:
        assert (await sh.output("kit && ~/.nvm/current/bin/node -v", login=True)).startswith("42 ")


@pytest.mark.skipif(not (RUSTUP.exists() and shutil.which("cargo")), reason="needs rustup")
async def test_cargo_builds_and_runs(root, home, has_mounts):
    write(home, {".cargo/credentials.toml": "", ".cargo/config.toml": "[term]\nquiet = true\n"})
    (home / ".rustup").symlink_to(RUSTUP)
    (home / ".cargo/bin").symlink_to(Path(shutil.which("cargo")).parent)
    async with shell_in(root, env={"PATH": f"{home}/.cargo/bin:/usr/bin:/bin"}) as sh:
        assert await sh.output("cargo init && cargo run", login=True) == "Hello, world!\n"


AS_A_USER = """
import os, sys, codemode
from codemode.workspace import Workspace
with Workspace("app") as workspace:
    cmd = "cat ~/key; chmod 600 ../../outside; echo ok > f; cat f; id -u"
    if "processes" in workspace.confinement:
        cmd += f"; grep -a -o import /proc/{os.getpid()}/cmdline"
    cell = f"(await tools.exec_command({{cmd: '({cmd}) 2> /dev/null'}})).output"
    print(codemode.run(cell, workspace.tools()).value.split())
    print("modes" not in workspace.confinement or os.stat("../outside").st_mode & 0o777 == 0o644)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as a plain user")
async def test_a_user_who_is_not_root_is_confined_too():
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), {"home/key": "made-up", "home/app/f": "", "outside": ""})
        for path in (folder, *folder.rglob("*")):
            os.chown(path, 4321, 4321)
        env = {"HOME": f"{name}/home", "TMPDIR": name, "PATH": os.defpath}
        user = {"user": 4321, "group": 4321, "extra_groups": [], "cwd": env["HOME"]}
        env["PYTHONPATH"] = os.pathsep.join(
            [str(Path(__file__).parents[2]), *(p for p in sys.path if p.endswith("-packages"))]
        )
        # This interpreter may lie in root's own home folder.
        for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
            with suppress(OSError):
                said = subprocess.check_output(
                    [python, "-c", AS_A_USER], env=env, text=True, **user
                )
                assert said == "['ok', '4321']\nTrue\n"
                return
    pytest.skip("no interpreter that another user can run")
