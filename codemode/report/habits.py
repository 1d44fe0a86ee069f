"""Notes on what a cell did that is no error, but that its author can hardly have meant."""

import re
from collections.abc import Iterator, Sequence

from codemode.sandbox.protocol import Habit

MAX_HABITS = 9

_PER_KIND = 2
_AWAIT = "Await the call first: const r = await tools.name(args)"
_WORDS = {
    "promise_field": "`{0}` was looked for in a promise, which has no such field. " + _AWAIT,
    "promise_value": "a promise was used as a number or a string. " + _AWAIT,
    "stored_as": "store() keeps plain data, so load() will give {0}.",
    "lost_backslash": r"in a string, {0} loses its backslash. To keep it, escape it: \{0}",
    "escape_in_patch": (
        r"JavaScript read {0} in the patch as an escape. If the file needs its backslash, "
        r"write \{0}"
    ),
    "kept_backslash": (
        "String.raw keeps the backslash of {0}, so the patch has it too. If the file should not, "
        "use a plain template literal, and double its other backslashes."
    ),
}


def notes(habits: Sequence[Habit], source: str) -> Iterator[str]:
    told: list[str] = []
    for kind, detail, line in habits:
        if kind == "promise_field" and re.search(rf"\.{re.escape(detail)}\s*[?|]*=[^=]", source):
            continue  # A mark of the cell's own, as in `promise.isDone = true`.
        if kind in _WORDS and told.count(kind) < _PER_KIND:
            told.append(kind)
            yield f"Note: {f'on line {line}, ' if line > 0 else ''}{_WORDS[kind].format(detail)}"
