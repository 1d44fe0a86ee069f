"""One cell clones a repository, runs its failing test, patches it, and runs the test again."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio

from codemode import Runtime
from codemode.workspace import Workspace

FILES = {
    "stats.py": """\
def median(numbers):
    ordered = list(numbers)
    return ordered[len(ordered) // 2]
""",
    "test_stats.py": """\
import unittest

from stats import median


class Median(unittest.TestCase):
    def test_of_unsorted_numbers(self):
        self.assertEqual(median([9, 1, 5]), 5)
""",
}


def make_repository(folder: Path) -> None:
    for name, text in FILES.items():
        (folder / name).write_text(text)
    git = ["git", "-c", "user.name=Example", "-c", "user.email=example@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add median"]):
        subprocess.run([*git, *step], cwd=folder, check=True, capture_output=True)


async def main(cell: str, origin: str, root: str) -> int:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    async with (
        Workspace(root, env={"ORIGIN": origin, "PATH": path}) as workspace,
        Runtime(workspace.tools()) as runtime,
    ):
        result = await runtime.run(cell)
    print(result.text)
    return 0 if result.value is True else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as origin, tempfile.TemporaryDirectory() as root:
        make_repository(Path(origin))
        sys.exit(anyio.run(main, Path(__file__).with_suffix(".js").read_text(), origin, root))
