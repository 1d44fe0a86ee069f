"""The entry point of the shell's own programs, run as a script: `boot.py PROGRAM ARGUMENTS`."""

import sys
from pathlib import Path
from types import ModuleType


def main(program: str, *arguments: str) -> None:
    # The packages' own __init__ would load the whole library, so bare ones stand in.
    for depth, name in enumerate(("codemode.workspace", "codemode"), start=1):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(__file__).parents[depth])]

    if program == "supervise":
        from codemode.workspace.shell import supervisor

        supervisor.run_supervisor()
    elif program == "probe":
        from codemode.workspace.shell import mounts

        mounts.probe()
    else:
        from codemode.workspace.patch import program as apply_patch

        apply_patch.main(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
