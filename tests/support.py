"""Tools and probes that many tests share."""

import os
import re
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

import codemode
from codemode import Tool, ToolError, tool

CODEMODE = str(Path(sys.executable).with_name("codemode"))
ORDERS = [
    {"id": 1, "customer": "ada", "total": 10.5},
    {"id": 2, "customer": "Bob", "total": 20},
    {"id": 3, "customer": "Émile", "total": 1200},
]


async def list_orders(page: int = 1) -> Any:
    """List orders, two to a page."""
    return {"items": ORDERS[2 * page - 2 : 2 * page], "next_page": 2 if page == 1 else None}


def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


async def echo(value: Any) -> Any:
    """Return the value."""
    return value


async def python_repr(value: Any) -> str:
    """Return the value as the handler sees it."""
    return ascii(value)


async def fail(message: str) -> None:
    """Fail with the message."""
    raise ToolError(message)


async def panic() -> None:
    """Fail by a bug."""
    raise KeyError("a secret")


@tool(read_only=True)
async def hang() -> None:
    """Never return."""
    await anyio.sleep_forever()


TOOLS = [list_orders, add, echo, python_repr, fail, panic, hang]


def short(call_id):
    """A nested call's id, without the random part that makes it unique."""
    return re.sub(r"/[0-9a-f]{24}/", "/", call_id)


class Held:
    """A tool whose calls wait until the test releases them."""

    def __init__(self, name="held", **options):
        self.entered, self.release, self.unwound = anyio.Event(), anyio.Event(), anyio.Event()
        self.runs = 0
        self.tool = Tool(name, "", {"type": "object"}, self._handle, **options)

    async def _handle(self, args, ctx):
        self.runs += 1
        self.entered.set()
        try:
            await self.release.wait()
            return "released"
        finally:
            self.unwound.set()


def children(pid=None):
    """The processes that `pid`, or this process, has started and not reaped."""
    parent, found = str(pid or os.getpid()), []
    if Path("/proc/thread-self/children").exists():  # Quicker, where the kernel has it.
        with suppress(OSError):
            lists = [path.read_text() for path in Path(f"/proc/{parent}/task").glob("*/children")]
            return sorted(map(int, " ".join(lists).split()))
    for folder in Path("/proc").iterdir():
        if folder.name.isdigit() and process_status(int(folder.name)).get("PPid") == parent:
            found.append(int(folder.name))
    return sorted(found)


def process_status(pid):
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_running(pid):
    return not process_status(pid).get("State", "Z").startswith(("Z", "X"))


async def eventually(condition):
    """Poll for a change in another process, which no event can announce."""
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.005)


@contextmanager
def counting_work():
    """Counts the calls that our own code makes, here and in threads that start meanwhile."""
    work, package = Counter(), str(Path(codemode.__file__).parent)

    def count(frame, event, _):
        if event in ("call", "c_call") and frame.f_code.co_filename.startswith(package):
            work["calls"] += 1
            work["on the loop"] += threading.current_thread() is threading.main_thread()

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        yield work
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
