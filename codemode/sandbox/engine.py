"""One QuickJS context with the guest code loaded.

Only small numbers and flat JSON text cross the binding intact, so nothing else is passed.
"""

import json
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quote
from typing import Any

import _quickjs  # `quickjs` itself starts a thread, which a process that forks cannot have.

from codemode.sandbox import intl, web
from codemode.sandbox.loading import guest_file
from codemode.sandbox.protocol import MAX_TEXT_LENGTH, TAG
from codemode.sandbox.rejections import track_rejections
from codemode.sandbox.shorten import shorten_json

_STACK_BYTES = 6 << 20  # About 3,700 frames.
_GUEST_HEAP_BYTES = 4 << 20
_SHORTENED_BYTES = 1 << 18

# What the guest may ask of the object in `Engine.host`.
_HOST_METHODS = (
    *("post", "send", "ask", "call", "background", "returned", "fail", "finish"),
    *("now", "seed", "schedule", "unschedule"),
)

EngineError = _quickjs.JSException


class Engine:
    host: Any
    """The cell that is running. The context is built first, in the launcher."""

    def __init__(self) -> None:
        self._context = context = _quickjs.Context()
        context.set_max_stack_size(_STACK_BYTES)
        for name in _HOST_METHODS:
            context.add_callable(f"host_{name}", self._forward(name))
        functions = {
            "source": _guest_source,
            "shorten": _shorten,
            **web.FUNCTIONS,
            **intl.FUNCTIONS,
        }
        for name, function in functions.items():
            context.add_callable(f"host_{name}", function)
        export = context.eval(_guest_source("loader.js"))(
            json.dumps({"maxTextLength": MAX_TEXT_LENGTH})
        )
        self._compile = export("compile")
        self._run = export("run")
        self._resolve = export("resolve")
        self._reject = export("reject")
        self._fire = export("fire")
        self._report_rejections = export("reportRejections")
        self._rejections_changed = False
        # The engine calls this hook, and holds no reference to it.
        self._tracker = track_rejections(context, export("onRejection"), self._note_rejection)
        context.gc()

    def limit_memory(self, memory_bytes: int) -> None:
        # Half as much again, so that the worker sees the breach before allocations start to fail.
        self._context.set_memory_limit(memory_bytes * 3 // 2 + _GUEST_HEAP_BYTES)

    def compile(self, body: str) -> tuple[str, int, int] | None:
        """Keep `body` for `run`, or give the message, line and column of its syntax error."""
        fault = self._compile(quote(body))
        return tuple(json.loads(fault)) if fault else None

    def run(self, *, tests_for_tools: bool) -> None:
        self._run(tests_for_tools)

    def resolve(self, call: int, value: bytes) -> None:
        self._resolve(call, value.decode(), TAG in value)  # The engine's own search is slow.

    def reject(self, call: int, message: str, data: bytes) -> None:
        self._reject(call, quote(message), data.decode())

    def fire(self, timer: int) -> None:
        self._fire(timer)

    def drain_jobs(self) -> None:
        run_job = self._context.execute_pending_job
        while run_job():
            pass
        if self._rejections_changed:
            self._rejections_changed = False
            self._report_rejections()

    def _note_rejection(self) -> None:
        self._rejections_changed = True

    def _forward(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(self.host, name)(*arguments)


def _shorten(line: str) -> str:
    """For a line that is too long for a frame. The host shortens it further."""
    return json.dumps(shorten_json(json.loads(line), _SHORTENED_BYTES))


def _guest_source(name: str) -> str:
    return guest_file(name).decode()
