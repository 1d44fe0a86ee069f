"""A folder of saved cells that goes bad while the command runs."""

TOOLS = """
from pathlib import Path

from codemode import CellLibrary

Path("cells").mkdir()
library = CellLibrary("cells")
Path("cells").rmdir()
Path("cells").symlink_to("cells")  # Unlike a lack of permission, a loop stops root too.

def one() -> int:
    return 1

TOOLS = [one, library]
"""


def test_a_folder_that_cannot_be_listed_costs_only_its_own_tools(quick_command, tmp_path):
    (tmp_path / "looped.py").write_text(TOOLS)
    ran = quick_command("run", "--tools", "looped.py", "-e", "await tools.one()")
    assert (ran.returncode, ran.stdout) == (0, "1\n")
    assert ran.stderr.count("The folder cannot be listed.") == 1
