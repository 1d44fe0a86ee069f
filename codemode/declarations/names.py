"""Names for named types: one for all that are equal, and never one that is taken."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from unicodedata import ucd_3_2_0

from codemode.declarations.linking import depth_first
from codemode.declarations.nodes import Named, Type, references

MAX_NAME_LENGTH = 64

# Declared beside the tools, by the description or for the globals of a cell.
_OUR_NAMES = frozenset(
    {"CallToolResult", "ContentBlock", "ToolError", "ALL_TOOLS", "InternalError", "DOMException"}
    | {"Buffer", "BufferEncoding", "TextDecoder", "TextEncoder", "URL", "URLSearchParams"}
)


class Namespace:
    """The named types of one text."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        """By fingerprint."""
        self._namesakes: dict[str, int] = {}

    def name_of(self, named: Named) -> str:
        return self._names[named.fingerprint]

    def add(self, roots: Iterable[Type]) -> list[Named]:
        """Name what `roots` need, and return the types that are new, each after its parts."""
        added = []
        starts = (named for root in roots for named in references(root))
        for named in depth_first(starts, lambda named: references(named.body), set()):
            if named.fingerprint not in self._names:
                stem = type_name(named.name)
                count = self._namesakes[stem] = self._namesakes.get(stem, 0) + 1
                self._names[named.fingerprint] = stem if count == 1 else _numbered(stem, count)
                added.append(named)
        return added

    def take_back(self, added: Iterable[Named]) -> None:
        """Undo the last `add`."""
        for named in added:
            del self._names[named.fingerprint]
            self._namesakes[type_name(named.name)] -= 1


def type_name(wish: str) -> str:
    """PascalCase, which no reserved word is, with `_` after a name that TypeScript has."""
    kept = "".join(c if _is_portable(c) else " " for c in wish[:MAX_NAME_LENGTH])
    name = "".join(_capitalize(word) for word in kept.split())
    if not re.match(r"\D", name):
        name = "Type" + name
    return name + "_" if name in _taken_names() else name


def _numbered(stem: str, count: int) -> str:
    # No stem has an underscore inside it, so this is nobody else's name.
    return f"{stem.rstrip('_')}_{count}"


def _capitalize(word: str) -> str:
    first = word[0].upper()
    return first + word[1:] if len(first) == 1 and _is_portable(first) else word


def _is_portable(character: str) -> bool:
    """Whether every version of tsc takes it in an identifier."""
    is_letter = ucd_3_2_0.category(character) in ("Lu", "Ll", "Lo") and character <= "\uffff"
    return is_letter or "0" <= character <= "9"


@cache
def _taken_names() -> frozenset[str]:
    lines = files(__package__).joinpath("lib_names.txt").read_text("ascii").splitlines()
    return _OUR_NAMES.union(*(line.split() for line in lines if not line.startswith("#")))
