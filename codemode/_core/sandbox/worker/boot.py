"""The launcher's entry point, run as a script: `boot.py ROLE HOST_PID PATH...`."""

import gc
import os
import sys
from types import ModuleType


def main(role: str, parent: str, *import_path: str) -> None:
    # A collection would write to every object, and so copy every page, in each worker.
    gc.disable()
    # The package's own __init__ would load pydantic into every worker, so a bare one stands in.
    package = ModuleType("codemode")
    package.__path__ = [__file__.rsplit(os.sep, 4)[0]]
    sys.modules["codemode"] = package
    sys.path += import_path

    from codemode._core.sandbox.worker import launcher

    launcher.main(role, int(parent), import_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
