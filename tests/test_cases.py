"""Runs the cases of an outside corpus with its own runner."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CORPUS = os.environ.get("CODEMODE_CORPUS")


@pytest.mark.skipif(not CORPUS, reason="CODEMODE_CORPUS is not set")
@pytest.mark.parametrize("name", ["core.toml", "dialect.toml", "node.json", "programs.json"])
def test_the_cases_hold(name):
    cases = Path(CORPUS, "cases")
    ran = subprocess.run([sys.executable, cases / "run.py", cases / name], capture_output=True)
    assert ran.returncode == 0, ran.stdout.decode()
