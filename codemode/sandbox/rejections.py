"""Hears of promises that were rejected with no handler.

No JavaScript can see the promise of an async function whose caller dropped it. The engine has a
hook for this that its binding leaves out, so it is installed through the engine's C interface.
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from typing import Any

import _quickjs

_TAG_BOOL = 1


class _Value(ctypes.Structure):
    """`JSValue`, as laid out on 64-bit systems."""

    _fields_ = (("payload", c_int64), ("tag", c_int64))


_Tracker = ctypes.CFUNCTYPE(None, c_void_p, _Value, _Value, c_bool, c_void_p)


def track_rejections(
    context: _quickjs.Context, guest_hook: object, on_change: Callable[[], None]
) -> object:
    """Call `guest_hook(promise, reason, is_handled)`, then `on_change`, while the result is kept.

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
