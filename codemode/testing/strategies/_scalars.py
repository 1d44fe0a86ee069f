"""Strings and numbers that fit a schema's keywords."""

import base64
import math
import re
from datetime import UTC, date, datetime, timedelta, timezone
from fractions import Fraction
from string import ascii_lowercase, punctuation
from typing import Any

import jsonschema_rs
from hypothesis import strategies as st

from codemode.testing.strategies._data import ALPHABETS, CHARACTERS, INTEGERS

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")

_LARGEST_FLOAT = 3e38  # Near the ends of a double all arithmetic overflows, in any tool.
_WORDS = st.text(ascii_lowercase, min_size=1, max_size=8)
# Names under example.com are reserved, so a handler that takes one seriously reaches nobody.
_HOSTS = _WORDS.map("{}.example.com".format)
_URLS = st.builds("https://{}/{}".format, _HOSTS, _WORDS)
_EMAILS = st.builds("{}@example.com".format, _WORDS)
_DAYS = st.integers(0, 15_000).map(lambda days: date(2000, 1, 1) + timedelta(days))
_DATES = _DAYS | st.dates() | st.sampled_from([date(2024, 2, 29), date(2025, 12, 31)])
_OFFSETS = st.sampled_from([330, -480]).map(lambda minutes: timezone(timedelta(minutes=minutes)))
_MOMENTS = st.one_of(
    _DATES,
    st.builds(datetime.combine, _DATES, st.times(), st.just(UTC)),
    # An offset would overflow in the first year and the last, which says nothing about a tool.
    st.builds(datetime.combine, _DAYS, st.times(), st.none() | _OFFSETS),
)
_UUIDS = st.uuids().map(str)
_SLIPS = ("", "null", " ", "0", "1.5", "a b", "a\nb", "\0", punctuation, "İß日本😀", "x" * 300)
ADDRESS_FORMATS = ("hostname", "idn-hostname", "ipv4", "ipv6", "ipvanyaddress")
_FORMATS: dict[str, st.SearchStrategy[Any]] = {
    "date": _DATES.map(str),
    "date-time": _MOMENTS.map(lambda moment: moment.isoformat()),
    "time": st.times().map("{}Z".format) | st.times().map(str),
    "duration": st.integers(0, int(timedelta(days=400).total_seconds())).map("PT{}S".format),
    "uuid": _UUIDS | _UUIDS.map(str.upper),
    **{f"uuid{n}": st.uuids(version=n).map(str) for n in (1, 3, 4, 5)},
    **dict.fromkeys(["email", "idn-email"], _EMAILS | _EMAILS.map(str.capitalize)),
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
        texts = [st.text(each, min_size=shortest, max_size=longest) for each in ALPHABETS]
        most = math.inf if longest is None else longest
        slips = [slip for slip in _SLIPS if shortest <= len(slip) <= most]
        return st.one_of(*texts, st.sampled_from(slips) if slips else st.nothing())
    return found.filter(lambda text: shortest <= len(text) <= (longest or len(text)))


def numbers(kind: str, node: dict[str, Any]) -> st.SearchStrategy[Any]:
    bounds = {keyword: node[keyword] for keyword in BOUNDS if keyword in node}
    fits = jsonschema_rs.validator_for({"type": kind, **bounds}).is_valid
    lows, highs = ([n for k, n in bounds.items() if end in k.lower()] for end in ("min", "max"))
    usual: st.SearchStrategy[Any] = INTEGERS
    if kind == "integer" or "multipleOf" in bounds:
        step = Fraction(str(bounds.get("multipleOf", 1)))
        first = max((math.ceil(Fraction(str(n)) / step) for n in lows), default=None)
        last = min((math.floor(Fraction(str(n)) / step) for n in highs), default=None)
        if first is not None and last is not None and first > last:
            return st.nothing()
        as_number = int if step.denominator == 1 else float
        any_one = st.integers(first, last).map(lambda count: as_number(count * step))
    else:
        usual |= INTEGERS.map(lambda cents: cents / 100) | st.floats(width=32).filter(math.isfinite)
        any_one = st.floats(max(lows, default=-_LARGEST_FLOAT), min(highs, default=_LARGEST_FLOAT))
    usual |= st.sampled_from([*lows, *highs, -1, 100, 1000, 2**31])
    chosen = st.builds(lambda n, other: next(filter(fits, (n, -n)), other), usual, any_one)
    return chosen.filter(fits)


def _python_pattern(pattern: str) -> str:
    def translate(part: re.Match[str]) -> str:
        if part[1] in _PROPERTIES:
            return f"[{_PROPERTIES[part[1]]}]"
        if part[0].startswith("["):
            return re.sub(r"\\p\{(\w+)\}", lambda p: _PROPERTIES.get(p[1], p[0]), part[0])
        return "(?P<" if part[0] == "(?<" else part[0]

    return _PATTERN_PARTS.sub(translate, pattern)
