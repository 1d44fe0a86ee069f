import re
import shutil
import subprocess
from pathlib import Path

import pytest

LOCAL_BINARIES = Path(__file__).parents[3] / "node_modules" / ".bin"
COMPLAINT = re.compile(r"^(\S+)\((\d+),\d+\): error (.*)$", re.MULTILINE)


class Compiler:
    def __init__(self, program, folder):
        self.program = program
        self.folder = folder

    def run(self, *arguments):
        command = [self.program, "--strict", "--noEmit", "--pretty", "false", *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def check(self, files, *options):
        """Compile `files` in one run, and give the complaints by file and line."""
        for name, text in files.items():
            (self.folder / name).write_text(text, encoding="utf-8")
        done = self.run(*options, *files)
        complaints = {(f, int(line)): text for f, line, text in COMPLAINT.findall(done.stdout)}
        assert complaints or done.returncode == 0, done.stdout + done.stderr
        return complaints

    def check_apart(self, texts):
        """Compile each text as a module of its own, so that each can declare `tools`."""
        return self.check({f"{name}.ts": text + "export {};\n" for name, text in texts.items()})


@pytest.fixture
def tsc(tmp_path):
    program = shutil.which("tsc", path=LOCAL_BINARIES) or shutil.which("tsc")
    if program is None:
        pytest.skip("needs tsc: run `npm install --no-package-lock`")
    return Compiler(program, tmp_path)
