import sys
from subprocess import CompletedProcess

import pytest

from codemode.cli import main


@pytest.fixture
def quick_command(tmp_path, monkeypatch, capfd):
    """As `command`, but in this process, which has already loaded the vendors' SDKs."""

    def run_command(*arguments):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setattr(sys, "path", [*sys.path])
            try:
                code = main(arguments)
            except SystemExit as exit:
                code = exit.code
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        return CompletedProcess(arguments, code, *capfd.readouterr())

    return run_command
