"""Gives a command the program `apply_patch`, which some models expect of a shell."""

import os
import re
import shlex
import sys
from pathlib import Path

from codemode._core.util.processes import python_environment
from codemode.workspace.shell.settings import Settings, boot_command

_HERE = Path(__file__).parent
_BARE_TAG = re.compile(
    r"(\bapply_patch[ \t]{0,8}<<-?[ \t]{0,8})(\w{1,64}+)(?=.{0,200}\n\s{0,80}\*\*\* Begin Patch)"
)


def with_apply_patch(cmd: str, environment: dict[str, str], settings: Settings) -> str:
    """Add the program to `environment` if `cmd` names it, and give the command to run.

    It runs as part of the command, so it is confined like any other.
    """
    if "apply_patch" not in cmd:
        return cmd
    folders = filter(os.path.isabs, sys.path)
    variables = python_environment() | {"PYTHONPATH": os.pathsep.join(folders)}
    environment["CODEMODE_APPLY_PATCH"] = shlex.join(
        [
            *("/usr/bin/env", "-i", *(f"{name}={value}" for name, value in variables.items())),
            *(*boot_command("patch"), str(settings.root), settings.shown_directory),
        ]
    )
    environment["PATH"] = f"{environment.get('PATH') or os.defpath}{os.pathsep}{_HERE / 'bin'}"
    # Without quotes, the shell would expand `$` and backticks, and so spoil the patch.
    return _BARE_TAG.sub(r"\1'\2'", cmd)
