import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_short_soak_passes(backend):
    script = Path(__file__).with_name("soak.py")
    options = ["--cells", "800", "--sessions", "10", "--backend", backend]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "'launchers killed': 10" in done.stdout and "'loses_its_worker'" in done.stdout
