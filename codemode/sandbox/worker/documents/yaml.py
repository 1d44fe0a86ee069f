"""`YAML`. PyYAML reads the syntax, and this gives it the values of YAML 1.2's core schema."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from codemode.sandbox.worker.documents import MAX_DEPTH, Malformed

MAX_ALIASED = 10_000_000
"""What aliases may add to a text: their characters, and ten for each value."""

_CORE = "tag:yaml.org,2002:"
_OWN_TAG = re.compile(r"![A-Za-z][\w:.-]*", re.ASCII)
_MAX_SAFE_INTEGER = 2**53 - 1
_TYPES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": (r"~|null|Null|NULL|", lambda text: None),
    "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: text[0] in "tT"),
    "int": (
        r"[-+]?[0-9]{1,4000}|0o[0-7]{1,4000}|0x[0-9a-fA-F]{1,3000}",
        lambda text: int(text, 0 if text[:2] in ("0o", "0x") else 10),
    ),
    "float": (
        r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?"
        r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
        lambda text: float(text.replace(".", "") if text[-1].isalpha() else text),
    ),
}
_PLAIN = re.compile("|".join(f"(?P<{name}>{pattern})" for name, (pattern, _) in _TYPES.items()))


def parse(text: str, wants_all: bool) -> str:
    # Neither loader makes a Python object of a tag, and only their events are used.
    events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    try:
        documents = list(_Builder(events).documents())
    except yaml.MarkedYAMLError as error:
        raise Malformed(_explained(error, text)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise Malformed(f"line {line}: {str(error).splitlines()[0]}") from error
    if wants_all:
        return json.dumps(documents)
    if len(documents) > 1:
        raise Malformed(f"the text has {len(documents)} documents. Use YAML.parseAll(text)")
    return json.dumps(documents[0] if documents else None)


def _explained(error: yaml.MarkedYAMLError, text: str) -> str:
    mark: Any = error.problem_mark
    message = f"{_place(mark)}: {error.problem}"
    if error.context_mark and error.context_mark.line != mark.line:
        message += f" {error.context} from {_place(error.context_mark)}"
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    if line[mark.column : mark.column + 1] == "\t" and not line[: mark.column].strip():
        return f"{message}. Indent with spaces, not tabs"
    if ":\xa0" in text:
        message += ". The text has a no-break space after a colon, where YAML needs a plain one"
    return f"{message}. The line is {json.dumps(line[:120])}" if line else message


def _place(mark: Any) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}"


class _Builder:
    """Makes values in the form that guest/documents.js reads."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # The value, its size and its height.
        self._size = self._aliased = self._deepest = 0

    def documents(self) -> Iterator[Any]:
        """An empty one, as a last "---" leaves, does not count."""
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                root = next(self._events)
                if root.start_mark.index != root.end_mark.index or not hasattr(root, "value"):
                    yield self._value(root, 0)

    def _value(self, event: Any, depth: int) -> Any:
        return _for_guest(self._node(event, depth))

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._grow(event, 10 + len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.tag and event.tag.startswith("!") and event.tag != "!":
            value = {event.tag: _for_guest(value)}  # An application's own, such as "!Ref".
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _fault(event, f"*{event.anchor} names no anchor that is complete by then")
        value, size, height = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            raise _fault(event, f"aliases expand to over {MAX_ALIASED:,} characters")
        self._grow(event, size, depth + height)
        return value

    def _grow(self, event: Any, size: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _fault(event, f"it is nested over {MAX_DEPTH} deep")
        self._size += size
        self._deepest = max(self._deepest, depth)

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        for event in self._children():
            key, value = self._node(event, depth), self._value(next(self._events), depth)
            if isinstance(key, dict | list):
                raise _fault(event, "a key is a mapping or a list. Quote text such as {{ name }}")
            if key == "<<" and not getattr(event, "style", None):
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _fault(event, "<< merges only mappings")
                    merged |= {name: item for name, item in source.items() if name not in merged}
                continue
            # As it is written, so that the keys 1.10 and 1.1 stay apart.
            name = str(getattr(event, "value", key))
            if name in fields:
                raise _fault(event, f"the key {json.dumps(name[:100])} is there twice")
            fields[name] = value
        return merged | fields


def _fault(event: Any, message: str) -> Malformed:
    return Malformed(f"{_place(event.start_mark)}: {message}")


def _scalar(event: Any) -> Any:
    text: str = event.value
    if event.tag is None:
        match = None if event.style else _PLAIN.fullmatch(text)
        return _TYPES[str(match.lastgroup)][1](text) if match else text
    if not (kind := _TYPES.get(name := event.tag.removeprefix(_CORE))):
        return text
    if not re.fullmatch(kind[0], text):
        raise _fault(event, f"{json.dumps(text[:100])} is no !!{name}")
    return kind[1](text)


def _for_guest(value: Any) -> Any:
    """What JSON lacks becomes a string that starts with NUL and a letter."""
    if type(value) is int and abs(value) > _MAX_SAFE_INTEGER:
        return f"\0n{value}"
    if type(value) is float and not math.isfinite(value):
        return f"\0f{json.dumps(value)}"
    return f"\0s{value}" if type(value) is str and value.startswith("\0") else value


class _Dumper(yaml.SafeDumper):
    """Quotes a string that YAML 1.1 or 1.2 would read as something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else '"' if _PLAIN.fullmatch(data) else None
        if re.search("[\x85\u2028\u2029]", data):  # Line ends in 1.1 only.
            style = '"'
        return self.represent_scalar(_CORE + "str", data, style)

    def represent_fields(self, data: dict[str, Any]) -> yaml.Node:
        """`{"!Ref": "x"}` is written as the tag that `parse` made it from."""
        if len(data) == 1:
            [(tag, value)] = data.items()
            if _OWN_TAG.fullmatch(tag) and isinstance(value, str | list | dict):
                node = (
                    self.represent_dict(value)
                    if type(value) is dict
                    else self.represent_data(value)
                )
                node.tag = tag
                return node
        return self.represent_dict(data)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(dict, _Dumper.represent_fields)


def stringify(value_as_json: str) -> str:
    value = json.loads(value_as_json)
    text = yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=1 << 30)
    return json.dumps(text if isinstance(value, dict | list) else text.removesuffix("...\n"))
