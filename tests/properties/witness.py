"""Tools that keep their own account of what ran, to hold the runtime's records against."""

import threading
from collections import Counter
from contextlib import contextmanager

import anyio
import anyio.lowlevel

from codemode import Provider, Tool, ToolError

KEYED = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}


class Witness(Provider):
    def __init__(self):
        self.runs = Counter()
        self.finished = set()
        self.running = {}
        """The context of each handler that is running, and whether it is exclusive, by key."""
        self.overlaps = []
        self.held = {}
        self.in_threads = set()
        self.version = "first"
        self._is_holding = True
        self._lock = threading.Lock()

    def tools(self):
        return [
            self._tool("quick", anyio.lowlevel.checkpoint, concurrency="parallel"),
            self._tool("held", None),
            self._tool("alone", anyio.lowlevel.checkpoint, concurrency="exclusive"),
            self._tool("alone_held", None, concurrency="exclusive"),
            self._tool("uncancellable", lambda: anyio.sleep(0.003), cancellable=False),
            self._tool("fail", anyio.lowlevel.checkpoint, error=ToolError),
            self._tool("panic", anyio.lowlevel.checkpoint, error=KeyError),
            self._tool("strict", anyio.lowlevel.checkpoint, schema={**KEYED, "required": ["no"]}),
            Tool("alone_in_thread", "", KEYED, self._in_thread, concurrency="exclusive"),
        ]

    def available_tools(self):
        if self.version is None:
            return []
        return [self._tool("provided", anyio.lowlevel.checkpoint, suffix=self.version)]

    def release(self, key):
        with self._lock:
            if gate := self.held.pop(key, None):
                gate.set()

    def release_all(self):
        with self._lock:
            self._is_holding = False
            while self.held:
                self.held.popitem()[1].set()

    def _tool(self, name, work, *, error=None, suffix="", schema=KEYED, **options):
        async def handle(args, ctx):
            key = args["key"]
            with self._running(key, ctx, options.get("concurrency") == "exclusive"):
                await (work() if work else self._hold(key, anyio.Event()).wait())
            if error:
                raise error(key)
            return key + suffix

        return Tool(name, "", schema, handle, **options)

    def _in_thread(self, args, ctx):
        self.in_threads.add(key := args["key"])
        with self._running(key, ctx, True):
            self._hold(key, threading.Event()).wait()
        return key

    def _hold(self, key, gate):
        with self._lock:
            if self._is_holding:
                self.held[key] = gate
            else:
                gate.set()
        return gate

    @contextmanager
    def _running(self, key, ctx, is_exclusive):
        with self._lock:
            self.runs[key] += 1
            self.overlaps += [
                (key, other)
                for other, (its, also_exclusive) in self.running.items()
                if its.session_id == ctx.session_id and (is_exclusive or also_exclusive)
            ]
            self.running[key] = ctx, is_exclusive
        try:
            yield
            self.finished.add(key)
        finally:
            with self._lock:
                self.running.pop(key, None)
                self.held.pop(key, None)
