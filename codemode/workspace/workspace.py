"""A folder, and the standard tools that work in it."""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Self, TypeAlias

from codemode import Tool, ToolError
from codemode.workspace.endpoint import Endpoint
from codemode.workspace.images import RecentImages, imagegen_tool, view_image_tool
from codemode.workspace.patch import patch_tool
from codemode.workspace.plan import plan_tool
from codemode.workspace.shell import landlock
from codemode.workspace.shell.environment import Environment
from codemode.workspace.shell.jobs import JobTables
from codemode.workspace.shell.settings import Settings, allowed_namespaces, default_shell
from codemode.workspace.shell.tools import ShellTools
from codemode.workspace.web import web_tool
from codemode.workspace.writing import locked, recover

_PathLike: TypeAlias = str | os.PathLike[str]

_NAMES = (
    "exec_command",
    "write_stdin",
    "apply_patch",
    "update_plan",
    "view_image",
    "web__run",
    "image_gen__imagegen",
)


class Workspace:
    """Gives a runtime the tools of a coding agent. Use it with `async with` or `with`.

    Closing it ends every command at once. Each also ends with its session, or with the host.

    Args:
        root: The folder in which commands start, and which patches cannot leave.
        shell: The program that runs commands. By default the user's own, or bash.
        env: Variables for commands, over those of the host. `None` removes one.
        shown_directory, shown_shell: What the model is told in place of the real ones. They are
            mapped back in arguments and in a patch's paths, but not in a command or its output.
        readable: More folders or files that commands may read, such as some in the home folder.
        writable: More folders or files that commands may read and write.
        network: Let commands use the network, and the Unix sockets of services.
        confine: If false, commands run with the host's rights and need no approval.
        web, image_gen: Each adds its tool.
    """

    def __init__(
        self,
        root: _PathLike,
        *,
        shell: _PathLike | None = None,
        env: Mapping[str, str | None] | None = None,
        shown_directory: _PathLike | None = None,
        shown_shell: str | None = None,
        readable: Iterable[_PathLike] = (),
        writable: Iterable[_PathLike] = (),
        network: bool = False,
        confine: bool = True,
        web: Endpoint | None = None,
        image_gen: Endpoint | None = None,
    ) -> None:
        named_root, root = root, _existing("root", root)
        if not root.is_dir():
            raise ValueError(f"The root {str(root)!r} is a file. Name a folder.")
        readable, writable = _paths("readable", readable), _paths("writable", writable)
        for name, switch in (("network", network), ("confine", confine)):
            if not isinstance(switch, bool):
                raise TypeError(f"{name} is True or False, not {switch!r}.")
        for name, endpoint in (("web", web), ("image_gen", image_gen)):
            if not isinstance(endpoint, Endpoint | None):
                raise TypeError(f"Write {name}=Endpoint(url, key=...).")
        program = default_shell() if shell is None else _program(shell)
        version = landlock.kernel_version() if confine else 0
        self._settings = settings = Settings(
            root=root,
            shell=program,
            shown_directory=_text("shown_directory", shown_directory, str(root)),
            shown_shell=_text("shown_shell", shown_shell, Path(program).name),
            env=_variables({} if env is None else env),
            keys=tuple(endpoint.key for endpoint in (web, image_gen) if endpoint),
            confine=confine,
            landlock_version=version,
            namespaces=allowed_namespaces(os.geteuid()) if version else frozenset(),
            readable=tuple(_existing("readable path", path) for path in readable),
            writable=(root, *(_existing("writable path", path) for path in writable)),
            as_named=tuple(
                Path(path).expanduser().absolute() for path in (named_root, *readable, *writable)
            ),
            network=network,
        )
        self._tables = JobTables(settings)
        alias, recent = settings.shown_directory, RecentImages()
        environment = Environment(settings)
        self._tools = [
            *ShellTools(settings, self._tables, environment).tools(),
            patch_tool(root, alias, environment),
        ]
        for tool in self._tools:
            tool._mask = environment.used_mask
        self._tools += plan_tool(), view_image_tool(root, alias, recent)
        if web:
            self._tools.append(web_tool(web))
        if image_gen:
            self._tools.append(imagegen_tool(image_gen, root, alias, recent))
        # A process that holds the lock has recovered already.
        with suppress(OSError, ToolError), locked(root, seconds=0):
            recover(root)

    @property
    def root(self) -> Path:
        """Absolute, with no link in it."""
        return self._settings.root

    @property
    def confinement(self) -> frozenset[str]:
        """What is enforced in full: of files, reads, modes, processes, tcp, sockets and signals."""
        return self._settings.protections

    def tools(self, *, without: Iterable[str] = ()) -> list[Tool]:
        """Give the standard tools. Leave one out to withhold it, or to give your own its name."""
        if isinstance(without, str):
            raise TypeError(f"without is a list of names, as in [{without!r}].")
        left_out = list(without)
        for name in left_out:
            if name not in _NAMES:
                raise ValueError(f"There is no standard tool {name!r}. Use: {', '.join(_NAMES)}.")
        return [tool for tool in self._tools if tool.name not in left_out]

    def close(self) -> None:
        """End every command, and remove the temporary folders. It blocks until that is done."""
        for table in self._tables.kill():
            table.close()

    async def aclose(self) -> None:
        """Close it without blocking the event loop."""
        for table in self._tables.kill():
            await table.ended()

    def __enter__(self) -> Self:
        self._tables.reopen()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Workspace {self.root}>"


def _text(option: str, given: object, default: str | None = None) -> str:
    if given is None and default is not None:
        return default
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise TypeError(f"The {option} must be a string or a path, not {given!r}.")
    if not text.strip():
        raise ValueError(f"The {option} must not be blank.")
    if "\0" in text:
        raise ValueError(f"The {option} must not hold a NUL character.")
    return text


def _paths(option: str, given: Iterable[_PathLike]) -> list[_PathLike]:
    if isinstance(given, str | os.PathLike):
        raise TypeError(f"{option} is a list of paths, as in [{given!r}].")
    return list(given)


def _existing(option: str, given: _PathLike) -> Path:
    text = _text(option, given)
    try:
        return Path(text).expanduser().resolve(strict=True)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise ValueError(f"The {option} {text!r} cannot be used: {reason}.") from error


def _program(shell: _PathLike) -> str:
    name = _text("shell", shell)
    if not (found := shutil.which(name)):
        raise ValueError(
            f"There is no shell {name!r}. Name a program, such as 'bash'. "
            "To change only what the model is told, use shown_shell."
        )
    return str(Path(found).absolute())


def _variables(env: Mapping[str, str | None]) -> Mapping[str, str | None]:
    if not isinstance(env, Mapping):
        raise TypeError("env maps names to strings, as in {'CI': '1'}.")
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError("Each name in env is a string that is not empty, with no = or NUL.")
        if not isinstance(value, str | None):
            raise TypeError(f"env[{name!r}] must be a string, or None to remove it.")
        if value and "\0" in value:
            raise ValueError(f"env[{name!r}] must not hold a NUL character.")
    return MappingProxyType(dict(env))
