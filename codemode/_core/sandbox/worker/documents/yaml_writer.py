"""Writes JSON data as block YAML that readers of 1.1 and of 1.2 take alike."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

TAG = re.compile(r"!(?:!?[A-Za-z][\w:./-]*|<[!-;=?-~]+>)", re.ASCII)

_CORE = (
    r"~|null|Null|NULL|true|True|TRUE|false|False|FALSE|0o[0-7]+|0x[0-9a-fA-F]+"
    r"|[-+]?(?:\.\d+|\d++(?:\.\d*)?)(?:[eE][-+]?\d+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)|"
)
_OLDER = (
    r"[yYnN=]|<<|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF|[-+]?0[bBoOxX][\da-fA-F_]+"
    r"|[-+]?(?=\.?\d)[\d_]*+(?::[0-5]?\d)*(?:\.[\d_]*+)?(?:[eE][-+]?\d+)?"
    r"|\d{4}-\d\d?-\d\d?(?:(?:[Tt]| +)\d\d?:\d\d:\d\d(?:\.\d*)?(?: *(?:Z|[-+]\d\d?(?::\d\d)?))?)?"
)
LOOKS_TYPED = re.compile(f"{_CORE}|{_OLDER}", re.ASCII)
"""Without quotes, some reader takes this for a number, a date, a truth value or nothing."""

_CORE_TYPED = re.compile(_CORE, re.ASCII)
_SYNTAX = re.compile(r"""^(?:[ #,[\]{}&*!|>'"%@`]|[-?](?: |$)|---|\.\.\.)|: |[: ]$| #""")
_UNPRINTABLE = re.compile("[\0-\t\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
_UNFIT_FOR_BLOCK = re.compile(r"^[ \n]| \n| $")
_MAX_KEY_LENGTH = 1000  # A longer one needs a `?` before it.


class Spelt(NamedTuple):
    """A scalar that is written as this text."""

    text: str


class Tagged(NamedTuple):
    tag: str
    value: Any


def write(value: Any) -> str:
    return "".join(_lines(value, "", "")).removeprefix(" ").removeprefix("\n")


def spelling(value: Any) -> str:
    """Write a scalar, or an empty collection, on one line."""
    if isinstance(value, Spelt):
        return value.text
    if isinstance(value, str):
        is_special = "\n" in value or _UNPRINTABLE.search(value) or LOOKS_TYPED.fullmatch(value)
        return quoted(value) if is_special or _SYNTAX.search(value) else value
    if not isinstance(value, float):
        return json.dumps(value)
    text = repr(value).replace("inf", ".inf").replace("nan", ".nan").removesuffix(".0")
    return text if "." in text else text.replace("e", ".0e")  # 1.1 needs the point.


def quoted(text: str) -> str:
    if "\n" in text or _UNPRINTABLE.search(text) or _CORE_TYPED.fullmatch(text):
        escaped = json.dumps(text, ensure_ascii=False)
        return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", escaped)
    return "'" + text.replace("'", "''") + "'"


def _lines(value: Any, indent: str, after: str) -> Iterator[str]:
    """Write what comes `after` a ":" or a "-" that stands at `indent`, or at the top after ""."""
    inner = indent + "  " if after else ""
    start = " " if after == "-" else f"\n{inner}"  # After a dash, the first entry shares its line.
    is_tagged = isinstance(value, Tagged)
    if is_tagged:
        yield f" {value.tag}"
        value, start = value.value, f"\n{inner}"
        if isinstance(value, Tagged):  # A value has one tag.
            value = {value.tag: value.value}
    if isinstance(value, dict) and value:
        for key, item in value.items():
            name = spelling(key)
            yield f"{start}{name}:" if len(name) < _MAX_KEY_LENGTH else f"{start}? {name}\n{inner}:"
            yield from _lines(item, inner, ":")
            start = inner
    elif isinstance(value, list) and value:
        if after == ":":
            inner, start = indent, f"\n{indent}"
        for item in value:
            yield f"{start}-"
            yield from _lines(item, inner, "-")
            start = inner
    elif isinstance(value, str) and _fits_a_block(value):
        yield " |+\n" if value.endswith("\n\n") else " |\n" if value.endswith("\n") else " |-\n"
        for line in value.removesuffix("\n").split("\n"):
            yield f"{indent}  {line}\n" if line else "\n"
    else:
        yield f" {quoted(value) if is_tagged and isinstance(value, str) else spelling(value)}\n"


def _fits_a_block(text: str) -> bool:
    return "\n" in text and not (_UNPRINTABLE.search(text) or _UNFIT_FOR_BLOCK.search(text))
