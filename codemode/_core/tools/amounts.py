"""Notes the whole `Decimal`s in results, which a cell could not tell from ids, years or codes."""

from contextvars import ContextVar
from decimal import Decimal

_MAX_NOTED = 10_000

_noted: ContextVar[dict[str, None] | None] = ContextVar("codemode_decimals", default=None)


def note_in(noted: dict[str, None]) -> None:
    """Keep them here, in order, for the caller's task and all that it starts."""
    if len(noted) >= _MAX_NOTED:
        noted.clear()
    _noted.set(noted)


def note(amount: Decimal) -> None:
    noted = _noted.get()
    if noted is not None and len(noted) < _MAX_NOTED and "." not in (text := str(amount)):
        noted[text] = None
