"""The supervisor's entry point, run as a script: `boot.py CONFIG`."""

import sys
from pathlib import Path
from types import ModuleType


def main(config: str) -> None:
    # The packages' own __init__ would load the whole library, so bare ones stand in.
    for depth, name in enumerate(("codemode.workspace", "codemode"), start=1):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(__file__).parents[depth])]

    from codemode.workspace.shell import supervisor

    supervisor.run_supervisor(config)


if __name__ == "__main__":
    main(sys.argv[1])
