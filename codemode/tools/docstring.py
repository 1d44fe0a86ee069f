"""Splits the descriptions of parameters out of a docstring, and leaves the rest as written."""

import inspect
import re
import textwrap

_HEADING = r"(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments):[ \t]*\n"
_GOOGLE_SECTION = re.compile(rf"^{_HEADING}((?:(?:[ \t]|[-*] ).*(?:\n|\Z)|\n)+)", re.MULTILINE)
_NUMPY_SECTION = re.compile(
    r"^Parameters\n-{3,}\n((?:(?!.+\n-{3,}$).*(?:\n|\Z))+)",
    re.MULTILINE,
)
_CONTINUED = r"(.*(?:\n+[ \t]+.*)*)"
_GOOGLE_ENTRY = re.compile(
    r"^(?:[-*] +)?[*`]{0,2}(\w+)[*`]{0,2} *(?:\(.*?\))? *:" + _CONTINUED, re.MULTILINE
)
_NUMPY_ENTRY = re.compile(r"^\*{0,2}(\w+) *(?::.*)?$" + _CONTINUED, re.MULTILINE)
_SPHINX_FIELD = re.compile(
    r"^:(param|type) +(?:[^:\n]* )?(\w+):" + _CONTINUED + r"\n?", re.MULTILINE
)
# `cleandoc` takes the indentation from the entries of a section that starts on the first line.
_FLATTENED_SECTION = re.compile(
    rf"\A({_HEADING})((?:(?!\w+:$)\S.*(?:\n[ \t].*)*\n?)+)", re.MULTILINE
)


def parse_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Give the description, and that of each parameter, from Google, NumPy or Sphinx style."""
    text = inspect.cleandoc(docstring or "")
    text = _FLATTENED_SECTION.sub(lambda found: found[1] + textwrap.indent(found[2], " "), text)
    entries = [(name, body) for kind, name, body in _SPHINX_FIELD.findall(text) if kind == "param"]
    text = _SPHINX_FIELD.sub("", text)
    for section, entry in (_GOOGLE_SECTION, _GOOGLE_ENTRY), (_NUMPY_SECTION, _NUMPY_ENTRY):
        for body in section.findall(text):
            entries += entry.findall(textwrap.dedent(body))
        text = section.sub("", text)
    return text.strip(), {name: " ".join(body.split()) for name, body in entries}
