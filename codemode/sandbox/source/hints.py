"""What to write in place of source that does not compile."""

import re

_PYTHON = re.compile(
    r"^[ \t]*(?:(?:async +)?def \w+\(|from [\w.]+ import |import [\w.]+(?: as \w+)?(?:, *\w+)*$"
    r"|(?:for [\w, ]++|(?:if|elif|while|with) (?!\()|class |except\b).*:$|(?:try|else):$|# )"
    r"|\bf[\"'][^\"'\n]*\{|\blambda[\w ,]*+:|[\w)\]] for \w+(?:, \w+)* in ",
    re.MULTILINE,
)
_MODULE = re.compile(r"(?:^|;)\s*(?:import\b(?!\s*\()|export\s*\*)|\}\s*from\s*[\"']")
_NAMESPACE = re.compile(r"\b(?:namespace|module)\s+[\w$.]+\s*\{")
_DECORATOR = re.compile(r"\s*@[\w$]")
_FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)


def hint(source: str, line: int) -> str:
    """Advice on a syntax error at `line`, or nothing."""
    text = "".join(source.split("\n", line)[line - 1 : line])
    if _PYTHON.search(text):
        return (
            "This looks like Python, but a cell is JavaScript: const r = await tools.name({ a: 1 })"
        )
    if _MODULE.search(text):
        return (
            "A cell cannot import or re-export modules. Remove the statement, and use the "
            "global `tools` for files, the network and all else outside the cell."
        )
    if _NAMESPACE.search(text):
        return "A namespace can only hold types here. For values, write: const Name = { a, b }"
    if _DECORATOR.match(text):
        return "Decorators are not supported. Call the function yourself."
    if _FENCE.search(source):
        return "Send the JavaScript alone, with no Markdown or prose around it."
    return ""
