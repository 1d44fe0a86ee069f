"""`YAML`: the values that a cell gets, and how each was spelt.

Readers disagree on `0440`, `no` or `1.0`, so a file keeps its meaning only if they are written back
as they were. Each mapping therefore takes its spellings along, in a field that the cell cannot see.
"""

import json
import math
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from codemode._core.sandbox.worker.documents import Malformed
from codemode._core.sandbox.worker.documents.yaml_writer import (
    LOOKS_TYPED,
    TAG,
    Spelt,
    Tagged,
    quoted,
    spelling,
    write,
)
from codemode._core.util.yaml import TYPE_TAGS, Reader
from codemode._core.util.yaml_syntax import InvalidYAML

_SPELLINGS = "\0spellings"  # guest/documents.js hides this field, and puts it back.
_MAX_SAFE_INTEGER = 2**53 - 1
_RADIX = re.compile(r"0o[0-7]{1,4000}|0x[0-9a-fA-F]{1,3000}")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_NO_NEWS = {"!", "!!str", "!!seq", "!!map"}
_STYLE = object()

# By key and value. A key's own spelling is under None, and its texts' style under _STYLE.
_Spellings = dict[tuple[str, object], set[str]]
_seen: _Spellings = defaultdict(set)
"""All that this cell has read, for a mapping that was copied without its hidden field."""


class _Scalar(NamedTuple):
    value: str | float
    spelling: str

    def __str__(self) -> str:
        return str(self.value)


class _Key(str):
    spelling: str


@lru_cache(maxsize=4096)
def _key(text: str, is_plain: bool) -> str:
    if not (LOOKS_TYPED.fullmatch(text) or TAG.fullmatch(text)):
        return text
    key = _Key(text)
    key.spelling = (text or "null") if is_plain else spelling(text)
    return key


class _Reader(Reader):
    key = staticmethod(_key)

    def scalar(self, text: str, is_plain: bool, tag: str | None) -> Any:
        if not (tag or LOOKS_TYPED.fullmatch(text)):
            return text
        value = super().scalar(text, is_plain, tag)
        if tag in TYPE_TAGS if tag else is_plain:
            value = _exact(value, text)
        if value is None or isinstance(value, bool) or (tag and not _is_standard(tag)):
            return value
        if tag and tag not in _NO_NEWS:
            return _Scalar(value, f"{tag} {text if tag in TYPE_TAGS else quoted(text)}")
        if tag and not LOOKS_TYPED.fullmatch(text):
            return value
        return _Scalar(value, text if is_plain and not tag else spelling(text))

    def tagged(self, value: Any, tag: str) -> Any:
        bare = value.value if isinstance(value, _Scalar) else value
        is_long_number = tag in ("!!int", "!!float") and re.fullmatch(r"[-+\d.eE]+", str(bare))
        if tag in TYPE_TAGS and not (isinstance(bare, TYPE_TAGS[tag]) or is_long_number):
            raise ValueError(f"{json.dumps(str(bare)[:100])} is no {tag}")
        is_kept = isinstance(value, dict | list) or not _is_standard(tag)
        return {tag: value} if is_kept and tag not in _NO_NEWS else value


def _is_standard(tag: str) -> bool:
    """As against an application's own, such as `!Ref`."""
    return tag == "!" or tag.startswith(("!!", "!<"))


def _exact(value: Any, text: str) -> Any:
    """Add the numbers that JSON lacks. One with more digits than a float holds stays text."""
    if isinstance(value, float):
        digits = re.sub(r"[eE].*|\D", "", text).strip("0")
        rounded = re.sub(r"e.*|\D", "", f"{value:.{len(digits[1:])}e}").strip("0")
        return value if digits in (rounded, re.sub(r"e.*|\D", "", repr(value)).strip("0")) else text
    if _RADIX.fullmatch(text):
        return int(text, 0)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else value


def parse(text: str, wants_all: bool) -> str:
    try:
        documents = [_for_guest(each, "", []) for each in _Reader().documents(text)]
    except InvalidYAML as error:
        line = "".join(re.split("\r\n?|\n", text, maxsplit=error.line)[error.line - 1 : error.line])
        shown = f". The line is {json.dumps(line[:120])}" if line else ""
        if ":\xa0" in text:
            shown += ". The text has a no-break space after a colon, where YAML needs a plain one"
        raise Malformed(
            f"line {error.line}, column {error.column}: {error.problem}{shown}"
        ) from error
    if wants_all:
        return json.dumps(documents)
    if len(documents) > 1:
        raise Malformed(f"the text has {len(documents)} documents. Use YAML.parseAll(text)")
    return json.dumps(documents[0] if documents else None)


def _for_guest(value: Any, key: str, found: list[tuple[str, object, str]]) -> Any:
    """Move the spellings to `found`. What JSON lacks becomes a NUL, a letter and its text."""
    if isinstance(value, list):
        return [_for_guest(item, key, found) for item in value]
    if isinstance(value, dict):
        found = [(name, None, name.spelling) for name in value if isinstance(name, _Key)]
        for name, _, spelt in found:
            _seen[name, None].add(spelt)
        fields = {name: _for_guest(item, name, found) for name, item in value.items()}
        if any(
            not isinstance(each, int | float) or text != spelling(each) for _, each, text in found
        ):
            fields[_SPELLINGS] = json.dumps(found)
        return fields
    if isinstance(value, _Scalar):
        found.append((key, *value))
        _seen[key, value.value].add(value.spelling)
        value = value.value
    if type(value) is int and abs(value) > _MAX_SAFE_INTEGER:
        return f"\0n{value}"
    if type(value) is float and not math.isfinite(value):
        return f"\0f{json.dumps(value)}"
    return f"\0s{value}" if type(value) is str and value.startswith("\0") else value


def stringify(value_as_json: str) -> str:
    return json.dumps(write(_respelt(json.loads(value_as_json), "", _seen)))


def _respelt(value: Any, key: str, known: _Spellings) -> Any:
    """Give each scalar that was read the spelling that it had."""
    if isinstance(value, list):
        return [_respelt(item, key, known) for item in value]
    if not isinstance(value, dict):
        return value if value is None or isinstance(value, bool) else _recalled(key, value, known)
    known = _seen
    if _SPELLINGS in value:
        known = defaultdict(set)
        for name, each, spelt in json.loads(value.pop(_SPELLINGS)):
            known[name, each].add(spelt)
            if isinstance(each, str):
                known[name, _STYLE].add("plain" if each == spelt else "quoted")
    if len(value) == 1:
        [(name, item)] = value.items()
        if (
            TAG.fullmatch(name)
            and (name, None) not in known
            and isinstance(item, str | list | dict)
        ):
            return Tagged(name, item if isinstance(item, str) else _respelt(item, name, known))
    return {
        _recalled(name, None, known) or name: _respelt(item, name, known)
        for name, item in value.items()
    }


def _is_typed_text(value: object) -> bool:
    """Without quotes it is text here, and something else to other readers."""
    read = isinstance(value, str) and _Reader().scalar(value, True, None)
    return read == _Scalar(str(value), str(value))


def _recalled(key: str, value: object, known: _Spellings) -> object:
    spellings = known.get((key, value))
    if not spellings and known.get((key, _STYLE)) == {"plain"} and _is_typed_text(value):
        return Spelt(str(value))  # `yes` was changed to "no", and means what `no` does.
    spellings = spellings or _seen.get((key, value), set())
    if len(spellings) == 1:
        return Spelt(*spellings)
    if spellings and isinstance(value, str):
        one, other = sorted(spellings)[:2]
        raise Malformed(
            f"{json.dumps(key)} was read as both {one} and {other}, which some readers tell "
            "apart, and this value could be either. Change the parsed objects, not a deep copy. "
            f'Or set it to true or a number, or for text to {{"!!str": {json.dumps(value)}}}'
        )
    return value
