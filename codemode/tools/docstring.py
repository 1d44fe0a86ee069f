"""Splits the descriptions of parameters out of a docstring, and leaves the rest as written."""

import inspect
import re
import textwrap

_GOOGLE_SECTION = re.compile(
    r"^(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments):[ \t]*\n"
    r"((?:[ \t]+.*(?:\n|\Z)|\n)+)",
    re.MULTILINE,
)
_NUMPY_SECTION = re.compile(
    r"^Parameters\n-{3,}\n((?:(?!.+\n-{3,}$).*(?:\n|\Z))+)",
    re.MULTILINE,
)
_CONTINUED = r"(.*(?:\n+[ \t]+.*)*)"
_GOOGLE_ENTRY = re.compile(r"^(?:[-*] +)?\*{0,2}(\w+) *(?:\(.*?\))? *:" + _CONTINUED, re.MULTILINE)
_NUMPY_ENTRY = re.compile(r"^\*{0,2}(\w+) *(?::.*)?$" + _CONTINUED, re.MULTILINE)
_SPHINX_FIELD = re.compile(
    r"^:(param|type) +(?:[^:\n]* )?(\w+):" + _CONTINUED + r"\n?", re.MULTILINE
)


def parse_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Give the description, and that of each parameter, from Google, NumPy or Sphinx style."""
    text = inspect.cleandoc(docstring or "")
    entries = [(name, body) for kind, name, body in _SPHINX_FIELD.findall(text) if kind == "param"]
    text = _SPHINX_FIELD.sub("", text)
    for section, entry in (_GOOGLE_SECTION, _GOOGLE_ENTRY), (_NUMPY_SECTION, _NUMPY_ENTRY):
        for body in section.findall(text):
            entries += entry.findall(textwrap.dedent(body))
        text = section.sub("", text)
    return text.strip(), {name: " ".join(body.split()) for name, body in entries}
