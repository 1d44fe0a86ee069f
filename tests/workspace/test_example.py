import subprocess
import sys
from pathlib import Path

from shells import needs_landlock

EXAMPLE = Path(__file__).parents[2] / "examples/fix_a_repo.py"


@needs_landlock
def test_a_cell_clones_a_repository_and_makes_its_test_pass():
    said = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    assert said.splitlines()[3:] == [
        "Before: FAILED (failures=1)",
        "After: OK",
        "1 file changed, 1 insertion(+), 1 deletion(-)",
        "true",
    ]
