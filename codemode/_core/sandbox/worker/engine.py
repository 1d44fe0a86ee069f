"""One QuickJS context with the guest code loaded.

Only small numbers and flat JSON text cross the binding intact, so nothing else is passed.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from json.encoder import encode_basestring_ascii as quote
from operator import attrgetter
from typing import Any

import _quickjs  # `quickjs` itself starts a thread, which a process that forks cannot have.

from codemode._core.sandbox.protocol import MAX_TEXT_LENGTH, has_tag
from codemode._core.sandbox.shorten import shorten_json
from codemode._core.sandbox.source import Program
from codemode._core.sandbox.worker import documents, variables, web

_GUEST = __file__.removesuffix("worker/engine.py") + "guest/"  # `pathlib` is slow to import.
_TAG_BOOL = 1
_STACK_BYTES = 6 << 20  # About 3,700 frames.
_GUEST_HEAP_BYTES = 4 << 20
_SHORTENED_BYTES = 1 << 18

# What the guest may ask of the object in `Engine.host`.
_HOST_METHODS = (
    *("post", "send", "print", "ask", "call", "background", "returned", "fail", "finish"),
    *("now", "seed", "schedule", "unschedule", "offer"),
)

EngineError = _quickjs.JSException


def _guest_file(name: str) -> bytes:
    with open(_GUEST + name, "rb") as file:  # noqa: PTH123
        return file.read()


# A worker can open no file, so these are read now. A cell parses only those that it uses.
_INTL_TABLES = {
    name.removesuffix(".json"): _guest_file(f"intl/data/{name}")
    for name in os.listdir(_GUEST + "intl/data")  # noqa: PTH208
}


class Engine:
    host: Any
    """The cell that is running. The context is built first, in the launcher."""
    reader: variables.SourceReader

    def __init__(self) -> None:
        self._context = context = _quickjs.Context()
        context.set_max_stack_size(_STACK_BYTES)
        for name in _HOST_METHODS:
            context.add_callable(f"host_{name}", self._forward("host", name))
        for name in variables.METHODS:
            context.add_callable(f"host_{name}", self._forward("reader", name))
        functions = {
            "source": lambda name: _guest_file(name).decode(),
            "shorten": _shorten,
            **web.FUNCTIONS,
            "document": documents.run,
            "intlTable": lambda name: _INTL_TABLES[name].decode(),
        }
        for name, function in functions.items():
            context.add_callable(f"host_{name}", function)
        export = context.eval(_guest_file("loader.js").decode())(
            json.dumps({"maxTextLength": MAX_TEXT_LENGTH})
        )
        self._keep_variables = export("keepVariables")
        self._save_variables = export("saveVariables")
        self._compile = export("compile")
        self._run = export("run")
        self._watch_predicates = export("watchPredicates")
        self._watch_sorts = export("watchSorts")
        self._resolve = export("resolve")
        self.resolve_text = export("fulfil")
        self._conclude = export("conclude")
        self._reject = export("reject")
        self._declare_saved = export("declareSaved")
        self._define_saved = export("defineSaved")
        self._enter = export("enter")
        self._fire = export("fire")
        self._report_rejections = export("reportRejections")
        self._rejections_changed = False
        # The engine calls this hook, and holds no reference to it.
        self._tracker = _track_rejections(context, export("onRejection"), self._note_rejection)
        context.gc()

    def limit_memory(self, memory_bytes: int) -> None:
        # Half as much again, so that the worker sees the breach before allocations start to fail.
        self._context.set_memory_limit(memory_bytes * 3 // 2 + _GUEST_HEAP_BYTES)

    def keep_variables(self, listing: bytes) -> None:
        """Call it before `compile`, with the answer to `ListVariables`."""
        self._keep_variables(listing.decode())

    def save_variables(self, max_bytes: int) -> None:
        self._save_variables(max_bytes)

    def compile(self, body: str, skipped_lines: int = 0) -> tuple[str, int, int] | None:
        """Keep `body` for `run`, or give the message, line and column of its syntax error."""
        fault = self._compile(quote(body), skipped_lines)
        return tuple(json.loads(fault)) if fault else None

    def run(self, dialect: int, program: Program) -> None:
        self._watch(program)
        self._run(dialect, program.tests_for_tools)

    def resolve(self, call: int, value: bytes) -> None:
        self._resolve(call, value.decode(), has_tag(value))  # The engine's own search is slow.

    def conclude(self, value: bytes) -> None:
        self._conclude(value.decode())

    def reject(self, call: int, message: str, data: bytes) -> None:
        self._reject(call, quote(message), data.decode())

    def load_saved(self, name: str, source: str, skipped_lines: int) -> None:
        """Compile a saved cell for `enter`, below so many lines of other code."""
        self._declare_saved(json.dumps([name, source, skipped_lines]))
        program = Program(source, argument="args")
        fault = program.compile(lambda body: self.compile(body, skipped_lines))
        fault = fault or program.missing_await()
        self._watch(program)
        self._define_saved(json.dumps([name, program.tests_for_tools, fault]))

    def enter(self, call: int, name: str, arguments: bytes) -> None:
        self._enter(call, quote(name), arguments.decode())

    def fire(self, timer: int) -> None:
        self._fire(timer)

    def drain_jobs(self) -> None:
        run_job = self._context.execute_pending_job
        while run_job():
            pass
        if self._rejections_changed:
            self._rejections_changed = False
            self._report_rejections()

    def _watch(self, program: Program) -> None:
        if program.may_test_promises:
            self._watch_predicates()
        if program.may_mistake_amounts:
            self._watch_sorts()

    def _note_rejection(self) -> None:
        self._rejections_changed = True

    def _forward(self, owner: str, name: str) -> Callable[..., Any]:
        method = attrgetter(f"{owner}.{name}")
        return lambda *arguments: method(self)(*arguments)


def _shorten(line: str) -> str:
    """For a line that is too long for a frame. The host shortens it further."""
    return json.dumps(shorten_json(json.loads(line), _SHORTENED_BYTES))


class _Value(ctypes.Structure):
    """`JSValue`, as laid out on 64-bit systems."""

    _fields_ = (("payload", c_int64), ("tag", c_int64))


_Tracker = ctypes.CFUNCTYPE(None, c_void_p, _Value, _Value, c_bool, c_void_p)


def _track_rejections(
    context: _quickjs.Context, guest_hook: object, on_change: Callable[[], None]
) -> object:
    """Call `guest_hook(promise, reason, is_handled)`, then `on_change`, while the result is kept.

    No JavaScript can see the promise of an async function whose caller dropped it. The engine has a
    hook for this that its binding leaves out, so it is installed through the engine's C interface.
    Where the engine's build does not allow it, this does nothing, and cells run as before.
    """
    library = ctypes.CDLL(_quickjs.__file__)
    if sys.maxsize < 1 << 32 or not hasattr(library, "JS_SetHostPromiseRejectionTracker"):
        return None

    def bind(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
        return ctypes.CFUNCTYPE(result, *arguments)((name, library))

    # The binding's object starts with its runtime and its context.
    runtime, js_context = (c_void_p * 2).from_address(id(context) + object.__basicsize__)
    if bind("JS_GetRuntime", c_void_p, c_void_p)(js_context) != runtime:
        return None
    call = bind("JS_Call", _Value, c_void_p, _Value, _Value, c_int, c_void_p)
    this = bind("JS_GetGlobalObject", _Value, c_void_p)(js_context)
    context.set("hook", guest_hook)
    hook = bind("JS_GetPropertyStr", _Value, c_void_p, _Value, c_char_p)(js_context, this, b"hook")
    context.eval("delete globalThis.hook")

    def track(js_context: int, promise: _Value, reason: _Value, handled: bool, _: int) -> None:
        call(js_context, hook, this, 3, (_Value * 3)(promise, reason, _Value(handled, _TAG_BOOL)))
        on_change()

    tracker = _Tracker(track)
    bind("JS_SetHostPromiseRejectionTracker", None, c_void_p, _Tracker, c_void_p)(
        runtime, tracker, None
    )
    return tracker
