"""Print the benchmarks as Markdown tables: `run.py [NAME...]`, or `make bench` for all."""

import asyncio
import importlib
import os
import platform
import sys

BENCHMARKS = ["speed", "memory", "catalog", "mcp_calls", "durable", "agent_modes"]

if __name__ == "__main__":
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    for name in sys.argv[1:] or BENCHMARKS:
        asyncio.run(importlib.import_module(name).measure())
