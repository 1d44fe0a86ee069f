"""Learns what the login profile exports. Commands cannot read it, since it often holds keys."""

import os
from dataclasses import replace
from pathlib import Path

import anyio

from codemode import ToolError
from codemode._core.tools.resources import ResourceScope
from codemode._core.util.redaction import Redactor
from codemode.workspace.private import homes
from codemode.workspace.shell.capture import Capture
from codemode.workspace.shell.environment import Environment
from codemode.workspace.shell.jobs import JobTable
from codemode.workspace.shell.settings import Settings
from codemode.workspace.shell.supervisor import Order

_FILES = (".profile", ".bash_profile", ".bash_login", ".bashrc", ".zshenv", ".zprofile", ".zlogin")
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_MAX_SECONDS, _MAX_BYTES = 30, 4 << 20


async def read_profile(settings: Settings, environment: Environment) -> dict[str, str]:
    """Run it in a session of its own, which can read the home folder and write nothing there."""
    own = settings
    # A profile that commands can edit is a command like any other.
    if not any(settings.may_write(home / name) for home in homes() for name in _FILES):
        own = replace(settings, readable=(*settings.readable, *homes()), network=False)
    table = JobTable(own)
    try:
        given = _without_root(environment.variables(table.temporary, login=False), settings)
        table.prepare(given)
        arguments = [settings.shell, "-l", "-c", r"printf '\0'; /usr/bin/env -0"]
        order = Order(arguments, "/", given, tty=False, mutes_profile=True)
        capture = Capture(Redactor([]), _MAX_BYTES)
        job = table.start("", order, capture, ResourceScope({}, ""), None)
        with anyio.move_on_after(_MAX_SECONDS), job.command.in_use():
            await job.command.write(b"\x04")
            await job.wait()
        if job.command.exit_code is None:
            raise ToolError(
                job.command.failure
                or f"The login profile took over {_MAX_SECONDS} s. Pass login: false."
            )
    finally:
        with anyio.CancelScope(shield=True):
            await table.aclose()
    entries = capture.take(_MAX_BYTES, is_last=True).text.split("\0")[1:-1]
    exported = dict(entry.partition("=")[::2] for entry in entries)
    return {
        name: value
        for name, value in exported.items()
        if value != given.get(name) and name not in _OF_THE_SHELL and table.temporary not in value
    }


def _without_root(variables: dict[str, str], settings: Settings) -> dict[str, str]:
    """Keep the profile from running a program or a module that a command has written."""

    def is_safe(folder: str) -> bool:
        return not (Path(folder).is_absolute() and settings.may_write(folder))

    kept = {
        name: value
        for name, value in variables.items()
        if name == "HOME" or all(map(is_safe, value.split(os.pathsep)))
    }
    path = os.pathsep.join(filter(is_safe, variables.get("PATH", "").split(os.pathsep)))
    return kept | {"PATH": path or os.defpath}
