"""Strings and numbers that fit a schema."""

import base64
import re
from datetime import UTC, timedelta
from typing import Any

from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from codemode.testing.strategies._data import CHARACTERS

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WORDS = st.text("abcdefghijklmnopqrstuvwxyz", min_size=1, max_size=8)
# Names under example.com are reserved, so a handler that takes one seriously reaches nobody.
_HOSTS = _WORDS.map("{}.example.com".format)
_URLS = st.builds("https://{}/{}".format, _HOSTS, _WORDS)
_EMAILS = st.builds("{}@example.com".format, _WORDS)
_FORMATS: dict[str, st.SearchStrategy[Any]] = {
    "date": st.dates().map(str),
    "date-time": st.datetimes(timezones=st.just(UTC)).map(lambda moment: moment.isoformat()),
    "time": st.times().map("{}Z".format),
    "duration": st.integers(0, int(timedelta(days=400).total_seconds())).map("PT{}S".format),
    "uuid": st.uuids().map(str),
    **{f"uuid{n}": st.uuids(version=n).map(str) for n in (1, 3, 4, 5)},
    **dict.fromkeys(["email", "idn-email"], _EMAILS),
    **dict.fromkeys(["hostname", "idn-hostname"], _HOSTS),
    **dict.fromkeys(["uri", "url", "iri", "uri-reference", "iri-reference"], _URLS),
    **dict.fromkeys(["ipv4", "ipvanyaddress"], st.integers(0, 255).map("192.0.2.{}".format)),
    **dict.fromkeys(
        ["ipv4network", "ipvanynetwork"], st.integers(24, 32).map("192.0.2.0/{}".format)
    ),
    "ipv6network": st.integers(32, 128).map("2001:db8::/{}".format),
    "ipv6": st.integers(1, 0xFFFF).map("2001:db8::{:x}".format),
    **dict.fromkeys(["byte", "base64"], st.binary().map(lambda b: base64.b64encode(b).decode())),
    **dict.fromkeys(["regex", "path"], _WORDS),
    "json-pointer": _WORDS.map("/{}".format),
}
# Python's `re` lacks Unicode properties. A part of each will do to generate from.
_PROPERTIES = {"L": "a-zA-Zé", "Lu": "A-ZÉ", "Ll": "a-zé", "N": "0-9", "Nd": "0-9"}
_PATTERN_PARTS = re.compile(r"\\p\{(\w+)\}|\\.|\[(?:\\.|[^\]\\])*\]|\(\?<(?=\w)")


def strings(node: dict[str, Any]) -> st.SearchStrategy[Any]:
    shortest, longest = int(node.get("minLength", 0)), node.get("maxLength")
    longest = None if longest is None else int(longest)
    if longest is not None and longest < shortest:
        return st.nothing()
    if "pattern" in node:
        pattern = re.compile(_python_pattern(node["pattern"]), re.ASCII)
        found = st.from_regex(pattern, fullmatch=True, alphabet=CHARACTERS)
        found |= st.from_regex(pattern, alphabet=CHARACTERS)
        if shortest > 1:  # Matches tend to be short.
            found |= found.map(lambda text: text.ljust(shortest, text[-1:] or "a"))
    elif node.get("format") == "binary":
        return st.binary(min_size=shortest, max_size=longest)
    elif node.get("format") in _FORMATS:
        found = _FORMATS[node["format"]]
    else:
        return st.text(CHARACTERS, min_size=shortest, max_size=longest)
    return found.filter(lambda text: shortest <= len(text) <= (longest or len(text)))


def numbers(kind: str, node: dict[str, Any]) -> st.SearchStrategy[Any]:
    bounds = {keyword: node[keyword] for keyword in _BOUNDS if keyword in node}
    fitting: st.SearchStrategy[Any] = from_schema({"type": kind, **bounds})
    if kind == "integer":
        return fitting
    # Near the ends of a double all arithmetic overflows, which says nothing about a tool.
    if not bounds:
        return st.floats(width=32, allow_nan=False, allow_infinity=False)
    return fitting.filter(lambda n: n == 0 or 1e-45 < abs(n) < 1e39 or n in bounds.values())


def _python_pattern(pattern: str) -> str:
    def translate(part: re.Match[str]) -> str:
        if part[1] in _PROPERTIES:
            return f"[{_PROPERTIES[part[1]]}]"
        if part[0].startswith("["):
            return re.sub(r"\\p\{(\w+)\}", lambda p: _PROPERTIES.get(p[1], p[0]), part[0])
        return "(?P<" if part[0] == "(?<" else part[0]

    return _PATTERN_PARTS.sub(translate, pattern)
