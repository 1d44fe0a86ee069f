"""Reads YAML into JSON data, for OpenAPI documents and for cells.

rapidyaml reads the syntax. It leaves each scalar as text and each alias unexpanded, so that here
no number changes unseen, no key replaces another, and depth and aliases have bounds.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import ryml

from codemode._core.util.yaml_syntax import Syntax

MAX_DEPTH = 200
MAX_ALIASED_VALUES = 1_000_000

# With a leading zero, as in 0440, digits are octal to some readers and a code to others: text.
_DECIMAL = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,3999})(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None} | {
    spell(word): value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spell in (str.lower, str.title, str.upper)
}
TYPE_TAGS = {"!!null": type(None), "!!bool": bool, "!!int": int, "!!float": int | float}

_CORE_TAG = re.compile(r"!<tag:yaml\.org,2002:(.*)>")
_DIRECTIVE = re.compile(r"(?m)^%TAG\s+(\S+)\s+(\S+)")
_NONE, _QUOTED_KEY, _QUOTED_VALUE = ryml.NONE, ryml.KEYQUO, ryml.VALQUO
_COLLECTION = ryml.MAP | ryml.SEQ
_KEY_EXTRAS = ryml.KEYREF | ryml.KEYANCH
_VALUE_EXTRAS = ryml.VALREF | ryml.VALANCH | ryml.VALTAG


class Reader:
    """Reads one text. A subclass may give other values for scalars, keys and tags."""

    key: Callable[[str, bool], str] | None = None
    """Takes a key and whether it is plain. Keys are text, so that 1.10 and 1.1 stay apart."""

    def __init__(self) -> None:
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # The value, its size and its height.
        self._count = self._aliased = self._deepest = 0

    def documents(self, text: str) -> list[Any]:
        """Give those that are not empty, as a last `---` leaves one. Raises `InvalidYAML`."""
        syntax = Syntax(text)
        tree, self._text, self._fault = syntax.tree, syntax.text, syntax.fault
        self._tree = tree
        self._prefixes = dict(_DIRECTIVE.findall(text)) if "%TAG" in text else {}
        root = tree.root_id()
        values = []
        for node in ryml.children(tree, root) if tree.is_stream(root) else [root]:
            self._anchors.clear()
            kind = tree.type(node)
            if kind & (_COLLECTION | _QUOTED_VALUE | _VALUE_EXTRAS) or (
                kind & ryml.VAL and tree.val(node)
            ):
                values.append(self._value(node, kind, 0))
        return values

    def scalar(self, text: str, is_plain: bool, tag: str | None) -> Any:
        """Follow YAML 1.2, in which dates, `no` and `1:30` are text."""
        if not (tag in TYPE_TAGS if tag else is_plain):
            return text
        if text in _WORDS:
            return _WORDS[text]
        if text[0] > "9" or not (number := _DECIMAL.fullmatch(text)):
            return text
        if not number.lastindex:
            return int(text)
        return value if math.isfinite(value := float(text)) else text

    def tagged(self, value: Any, tag: str) -> Any:
        """May raise `ValueError`."""
        return value

    def repeated(self, key: str) -> None:
        """Raise `ValueError`, or else the last value counts."""
        raise ValueError(f"the key {json.dumps(key[:100])} is there twice")

    def pause(self) -> None:
        """Called before each collection."""

    def _value(self, node: int, kind: int, depth: int) -> Any:
        self._count += 1
        if kind & _VALUE_EXTRAS:
            return self._named_value(node, kind, depth)
        if kind & _COLLECTION:
            return self._collection(node, kind, depth + 1)
        is_plain = not kind & _QUOTED_VALUE
        return self.scalar(self._text(node, self._tree.val(node), is_plain), is_plain, None)

    def _named_value(self, node: int, kind: int, depth: int) -> Any:
        """Read an alias, or a value with an anchor or a tag."""
        tree = self._tree
        if kind & ryml.VALREF:
            return self._alias(node, self._text(node, tree.val_ref(node)), depth)
        tag = None
        if kind & ryml.VALTAG:
            tag = self._full_tag(self._text(node, tree.val_tag(node)))
        count, deepest, self._deepest = self._count, self._deepest, depth
        if kind & _COLLECTION:
            value = self._collection(node, kind, depth + 1)
        else:
            value = self.scalar(self._text(node, tree.val(node)), not kind & _QUOTED_VALUE, tag)
        try:
            value = self.tagged(value, tag) if tag else value
        except ValueError as error:
            raise self._fault(node, str(error)) from None
        if kind & ryml.VALANCH:
            size, height = self._count - count + 1, self._deepest - depth
            self._anchors[self._text(node, tree.val_anchor(node))] = value, size, height
        self._deepest = max(self._deepest, deepest)
        return value

    def _full_tag(self, tag: str) -> str:
        """Give it in a form that needs no %TAG directive: `!name`, `!!name` or `!<uri>`."""
        handle = "!" + "".join(tag[1:].rpartition("!")[:2])
        uri = tag.lstrip("!")[1:-1] if tag.endswith(">") else tag
        if uri == tag != "!" and handle in self._prefixes:
            uri = self._prefixes[handle] + tag.removeprefix(handle)
        return uri if uri.startswith("!") else _CORE_TAG.sub(r"!!\1", f"!<{uri}>")

    def _alias(self, node: int, name: str, depth: int) -> Any:
        if name not in self._anchors:
            raise self._fault(node, f"*{name[:100]} names no anchor before it, or contains itself")
        value, size, height = self._anchors[name]
        self._count += size - 1
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise self._fault(node, f"its aliases stand for over {MAX_ALIASED_VALUES:,} values")
        self._reach(node, depth + height)
        return value

    def _reach(self, node: int, depth: int) -> None:
        if depth > self._deepest:
            self._deepest = depth
            if depth > MAX_DEPTH:
                raise self._fault(node, f"it is nested over {MAX_DEPTH} deep")

    def _collection(self, parent: int, kind: int, depth: int) -> Any:
        self.pause()
        self._reach(parent, depth)
        tree = self._tree
        if kind & ryml.SEQ:
            return [self._value(n, tree.type(n), depth) for n in ryml.children(tree, parent)]
        merged: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        node, text = tree.first_child(parent), self._text
        while node != _NONE:
            kind = tree.type(node)
            is_plain = not kind & _QUOTED_KEY
            key = text(node, tree.key(node), is_plain)
            if kind & _KEY_EXTRAS:
                key = self._named_key(node, kind, key)
            elif self.key:
                key = self.key(key, is_plain)
            value = self._value(node, kind, depth)
            if key == "<<" and is_plain:
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise self._fault(node, "<< merges only mappings")
                    merged |= {name: item for name, item in source.items() if name not in merged}
            else:
                if key in fields:
                    try:
                        self.repeated(key)
                    except ValueError as error:
                        raise self._fault(node, str(error)) from None
                fields[key] = value
            node = tree.next_sibling(node)
        return merged | fields if merged else fields

    def _named_key(self, node: int, kind: int, key: str) -> str:
        if kind & ryml.KEYANCH:
            value = self.scalar(str(key), not kind & _QUOTED_KEY, None)
            self._anchors[self._text(node, self._tree.key_anchor(node))] = value, 1, 0
            return key
        value = self._alias(node, self._text(node, self._tree.key_ref(node)), 0)
        if isinstance(value, dict | list):
            raise self._fault(node, "a key is a mapping or a list")
        return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
