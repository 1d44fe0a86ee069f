"""Runs the properties with fresh seeds for some minutes: `make fuzz MINUTES=10`."""

import argparse
import itertools
import secrets
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
FAILURES = Path(".hypothesis/failures")
FILES = [
    *sorted(path.relative_to(ROOT) for path in Path(__file__).parent.glob("test_*.py")),
    Path("tests/core/source/test_meaning_is_kept.py"),
]


def passes(file):
    seed = secrets.randbits(32)
    print(f"{file}, seed {seed}: ", end="", flush=True)
    command = [sys.executable, "-m", "pytest", str(file), "-q", "--timeout=600"]
    command += ["--hypothesis-profile=fuzz", f"--hypothesis-seed={seed}"]
    run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if run.returncode == 0:
        print(run.stdout.decode().splitlines()[-1])
        return True
    log = FAILURES / f"{file.stem}-{seed}.log"
    (ROOT / FAILURES).mkdir(parents=True, exist_ok=True)
    (ROOT / log).write_bytes(f"$ {shlex.join(command)}\n".encode() + run.stdout)
    print(f"FAILED. The command and its output are in {log}")
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float, help="no round begins after this long")
    minutes = parser.parse_args().minutes
    if not minutes > 0:
        parser.error("minutes must be more than 0")
    end = time.monotonic() + 60 * minutes
    files = itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(FILES))
    rounds = [passes(file) for file in files]
    print(f"{rounds.count(False)} of {len(rounds)} rounds failed.")
    return 0 if all(rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
