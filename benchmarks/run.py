"""Print the benchmarks as Markdown tables: `run.py [NAME...]`, or `make bench [ONLY=NAME]`.

With CHART=FILE in the environment, `speed` also draws its times there.
"""

import asyncio
import importlib
import os
import platform
import subprocess
import sys

BENCHMARKS = [
    "speed",
    "scale",
    "tables",
    "cpu",
    "growth",
    "memory",
    "catalog",
    "learning",
    "mcp_calls",
    "rest_calls",
    "openapi",
    "durable",
    "history",
    "variables",
    "release",
    "plans",
    "agent_modes",
]
BY_NAME_ONLY = ["semantic", "on_temporal", "tokens"]  # They take minutes, or need the corpus.

if __name__ == "__main__":
    names = sys.argv[1:] or BENCHMARKS
    if unknown := set(names) - set(known := BENCHMARKS + BY_NAME_ONLY):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(known)}.")
    if len(names) == 1:
        asyncio.run(importlib.import_module(names[0]).measure())
    else:
        print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
        sys.stdout.flush()
        # A process for each, so that what one imports or leaves on the heap cannot slow the next.
        sys.exit(any([subprocess.call([sys.executable, __file__, name]) for name in names]))  # noqa: C419
