"""Makes the engine note the position of statements that it would blame on an earlier one.

It notes names, calls, operators and expression statements, so `const [a] = x` has no position until
`0;` goes before it. Functions are left alone, since a cell can read their text.
"""

import re

from codemode.sandbox.source.draft import Compiler, Edit
from codemode.sandbox.source.statements import Statement, split

_MAX_DEPTH = 4  # Each level is scanned once more.

_UNNOTED = re.compile(
    r"\b(?:(?:const|let|var)(?:[ \t]*[\[{]|[ \t]+[\w$]+\s*=\s*(?:[\[({]|null\b|undefined\b))"
    r"|return[ \t]*(?:[\[({]|null\b|undefined\b))"
)
# These read an outline.
_HEAD = r"(?<![\w$.])(?:else|do|try|finally|catch|(?:if|for|while|with|catch|await)\s*\(_*+\))"
_AWAITS_BODY = re.compile(_HEAD + r"\Z")
_CONTROL_BLOCK = re.compile(r"(?:else\s+)?(?:for\s+)?" + _HEAD + r"\s*\{(_*+)\}")


def marks(source: str, statements: list[Statement], compiler: Compiler) -> list[Edit]:
    return [(at, at, "0;") for at in _unnoted(source, statements, compiler, _MAX_DEPTH)]


def _unnoted(source: str, statements: list[Statement], compiler: Compiler, depth: int) -> list[int]:
    found = []
    previous = ""
    for start, _, shape in statements:
        if _UNNOTED.match(source, start):
            if not _AWAITS_BODY.search(previous):
                found.append(start)
        elif depth and (block := _CONTROL_BLOCK.match(shape)):
            offset = start + block.start(1)
            body = source[offset : start + block.end(1)]
            if _UNNOTED.search(body):
                inner = _unnoted(body, split(body, compiler), compiler, depth - 1)
                found += (offset + at for at in inner)
        previous = shape
    return found
