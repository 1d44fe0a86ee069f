"""Cells written as a module or a function: drops `export`, and calls what was meant to run."""

import re

from codemode.sandbox.source.draft import Compiler, Draft, Edit
from codemode.sandbox.source.outline import PARENTHESISED, outline
from codemode.sandbox.source.statements import Statement, split

_DEFAULT = "__default__"

# These read an outline.
_EXPORT = re.compile(
    r"(?<![\w$.])export(?:\s*+\{_*+\}(?!\s*from\b)"
    r"|\s+(?=(?:const|let|var|class|function|async)\b)"
    r"|\s+(?P<default>default\b\s*+)"
    r"(?=(?:async\s+)?(?:function[\s*]+|class\s+(?!extends\b))(?P<name>[\w$]+)|))"
)
_PARAMETERS = r"(?P<parameters>\(_*+\)|[\w$]++(?=\s*=>))"
_ANONYMOUS = re.compile(
    rf"(?:async\b\s*)?(?:function\s*|(?=(?:\(_*+\)|[\w$]++)\s*=>)){_PARAMETERS}"
    r"(?:\s*=>[^,]*|\s*\{_*+\})",
)
NAMED_FUNCTION = re.compile(
    r"(?:(?:const|let|var)\s+(?P<variable>[\w$]+)\s*=\s*)?(?P<async>async\b\s*)?"
    r"(?:function\b\s*(?P<name>[\w$]*+)\s*|(?=(?:\(_*+\)|[\w$]++)\s*=>))"
    rf"{_PARAMETERS}(?:\s*=>[^,]*|\s*\{{_*+\}})",
)
_DECLARATION = re.compile(r"(?:const|let|var|class|(?:async\s+)?function)\b|\"_*\"\Z")


def without_exports(draft: Draft, compiler: Compiler) -> Draft:
    """The default export becomes the last statement: called if it is a function, else as it is."""
    if "export" not in draft.text:
        return draft
    edits: list[Edit] = []
    default = None
    for export in _EXPORT.finditer(outline(draft.text)):
        is_unnamed = export["default"] and not export["name"]
        edits.append((*export.span(), f"const {_DEFAULT} = " if is_unnamed else ";"))
        if export["default"]:
            default = export["name"] or _DEFAULT
    draft = draft.edited(edits)
    if default is None:
        return draft
    statements = split(draft.text, compiler)
    functions = named_functions(statements)
    holder = f"const {_DEFAULT} = "
    for statement in statements:
        name = statement.shape.removeprefix(holder)
        if statement.shape.startswith(holder) and name in functions:  # `export default main`
            draft = draft.edited([(statement.start, statement.end, "")])
            default, functions = name, named_functions(split(draft.text, compiler))
            break
    if default in functions:
        return _call_if_unused(draft, default, functions[default])
    return _append(draft, default) if default == _DEFAULT else draft


def with_entry_called(draft: Draft, statements: list[Statement]) -> Draft:
    """Call a function that is the whole cell, or an unused `main` among declarations."""
    if not statements:
        return draft
    *others, last = statements
    if not all(_DECLARATION.match(statement.shape) for statement in others):
        return draft
    start, shape = last.start, last.shape
    if PARENTHESISED.fullmatch(shape):
        inner = outline(draft.text[start + 1 : last.end - 1])
        start, shape = last.end - 1 - len(inner.lstrip()), inner.strip()
    if function := _ANONYMOUS.fullmatch(shape):
        arguments = _arguments(draft.text, start, function)
        if arguments is None:
            return draft
        return draft.edited(
            [(last.start, last.start, ";("), (last.end, last.end, f")({arguments})")]
        )
    if _DECLARATION.match(last.shape):
        for name, statement in named_functions(statements).items():
            if name == "main" or not others:
                return _call_if_unused(draft, name, statement)
    return draft


def named_functions(statements: list[Statement]) -> dict[str, Statement]:
    return {
        name: statement
        for statement in statements
        if (function := NAMED_FUNCTION.fullmatch(statement.shape))
        and (name := function["variable"] or function["name"])
    }


def _call_if_unused(draft: Draft, name: str, statement: Statement) -> Draft:
    before, after = draft.text[: statement.start], draft.text[statement.end :]
    for text in (before, after):
        # A comment is no mention, but one inside brackets is not told from code.
        shape = outline(text)
        for mention in re.finditer(rf"(?<![\w$]){re.escape(name)}(?![\w$])", text):
            if not shape[mention.start()].isspace():
                return draft
    function = NAMED_FUNCTION.fullmatch(statement.shape)
    assert function
    arguments = _arguments(draft.text, statement.start, function)
    return draft if arguments is None else _append(draft, f"{name}({arguments})")


def _arguments(source: str, start: int, function: re.Match[str]) -> str | None:
    """What to call a function with. None if it needs something that only the model knows."""
    text = source[start + function.start("parameters") : start + function.end("parameters")]
    text = text[1:-1] if text.startswith("(") else text
    first, *rest = (part.strip() for part in outline(text).split(","))
    if not all(map(_is_optional, rest)):
        return None
    if first == "tools":
        return "tools"
    if first.startswith("{") and re.search(r"[{,]\s*tools\s*[,}]", text):
        return "globalThis"
    return "" if _is_optional(first) else None


def _is_optional(parameter: str) -> bool:
    return not parameter or "=" in parameter or parameter.startswith("...")


def _append(draft: Draft, expression: str) -> Draft:
    end = len(draft.text)
    # Unlike `;`, a declaration cannot complete a statement that the model left unfinished.
    return draft.edited([(end, end, f"\nlet __entry__; {expression}")])
