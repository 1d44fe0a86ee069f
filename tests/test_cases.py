"""Runs the cases of an outside corpus with its own runner."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["core.toml", "dialect.toml", "node.json", "programs.json"])
def test_the_cases_hold(corpus, name):
    cases = corpus / "cases"
    ran = subprocess.run([sys.executable, cases / "run.py", cases / name], capture_output=True)
    assert ran.returncode == 0, ran.stdout.decode()
