"""Other people's text, written so that it cannot end a comment, a string or a code fence."""

import inspect
import json
import re

IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")
# Controls, JavaScript's extra line ends, and lone surrogates, which UTF-8 cannot carry.
_UNPRINTABLE = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
_UNSAFE_IN_STRING = re.compile(_UNPRINTABLE + r"|`(?=``)|(?<=\*)/")
_UNSAFE_IN_COMMENT = re.compile(_UNPRINTABLE)
_FENCE = re.compile("`{3,}")


def string_literal(text: str) -> str:
    return _UNSAFE_IN_STRING.sub(_escape, json.dumps(text, ensure_ascii=False))


def property_name(name: str) -> str:
    return name if IDENTIFIER.fullmatch(name) else string_literal(name)


def method_name(name: str) -> str:
    # Unquoted, `new(...)` would declare a constructor.
    return string_literal(name) if name == "new" else property_name(name)


def comment(text: str, indent: str = "") -> str:
    text = _UNSAFE_IN_COMMENT.sub(_escape, text).replace("*/", "*\\/")
    text = _FENCE.sub(lambda fence: "'" * len(fence[0]), text)
    return "/** " + text.replace("\n", "\n" + indent) + " */"


def tidy(prose: str) -> str:
    """Drop the margin and blank lines that a docstring brings along."""
    lines = prose.strip().splitlines()
    if len(lines) < 2:
        return "".join(lines)
    return inspect.cleandoc("\n".join(line.rstrip() for line in lines if line.strip()))


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"
