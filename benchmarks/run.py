"""Print the benchmarks as Markdown tables: `run.py [NAME...]`, or `make bench` for all.

With CHART=FILE in the environment, `speed` also draws its times there.
"""

import asyncio
import importlib
import os
import platform
import sys

BENCHMARKS = [
    "speed",
    "scale",
    "tables",
    "memory",
    "catalog",
    "mcp_calls",
    "openapi",
    "durable",
    "variables",
    "agent_modes",
]

if __name__ == "__main__":
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    for name in sys.argv[1:] or BENCHMARKS:
        asyncio.run(importlib.import_module(name).measure())
