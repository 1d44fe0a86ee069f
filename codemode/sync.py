"""A blocking `Runtime` and `Session`, for code that has no event loop or cannot await on it.

Async handlers, providers and `on_event` run on an event loop in a thread of the runtime's own.
"""

from codemode._core.run import run
from codemode._core.sync import Runtime, Session

__all__ = ["Runtime", "Session", "run"]
