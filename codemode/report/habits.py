"""Notes on what a cell did that is no error, but that its author can hardly have meant."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from codemode.sandbox.protocol import Habit

MAX_HABITS = 9

_PER_KIND = 2
_AWAIT = "Await the call first: const r = await tools.name(args)"
_WORDS = {
    "promise_field": "`{0}` was looked for in a promise, which has no such field. " + _AWAIT,
    "promise_value": "a promise was used as a number or a string. " + _AWAIT,
    "promise_tested": "`{0}` gives a promise, which always counts as true. " + _AWAIT,
    "promise_listed": "`{0}` gives a promise, which has no keys. " + _AWAIT,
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


# The engine cannot tell of a promise that is tested for truth, spread or listed, but the text can.
_BLIND_USE = re.compile(
    r"(?:(?P<test>\b(?:if|while) ?\(|!)|(?P<list>\bObject\.(?:keys|values|entries)\(|\{ ?\.\.\.))"
    r"(?:(?P<call>tools\.[\w$]{1,256}+)\(|(?P<name>[\w$]{1,64}+)(?= ?(?:[)},]|&&|\|\|)))"
)
_CONSTANT = re.compile(r"\bconst ([\w$]{1,64}+) ?= ?tools\.[\w$]{1,256}+\(")
_BOUND = re.compile(r"\b(?:const|let|var|await|of) ([\w$]{1,64}+)|\b([\w$]{1,64}+)\)? ?=>")
_MAX_SCANNED = 100_000


def blind_use(source: str) -> Habit | None:
    """The first place where a call, or a constant that holds one, stands for its result."""
    source = source[:_MAX_SCANNED]
    if promises := set(_CONSTANT.findall(source)):
        # A name that is also awaited, or that something else has too, may be used rightly.
        bound = Counter(map("".join, _BOUND.findall(source)))
        promises = {name for name in promises if bound[name] == 1}
    for use in _BLIND_USE.finditer(source):
        if use["call"] or use["name"] in promises:
            kind = "promise_tested" if use["test"] else "promise_listed"
            return Habit(kind, use["call"] or use["name"], source.count("\n", 0, use.start()) + 1)
    return None


def notes(habits: Sequence[Habit], source: str) -> Iterator[str]:
    told: list[str] = []
    for kind, detail, line in habits:
        if kind == "promise_field" and re.search(rf"\.{re.escape(detail)}\s*[?|]*=[^=]", source):
            continue  # A mark of the cell's own, as in `promise.isDone = true`.
        if kind in _WORDS and told.count(kind) < _PER_KIND:
            told.append(kind)
            yield f"Note: {f'on line {line}, ' if line > 0 else ''}{_WORDS[kind].format(detail)}"
