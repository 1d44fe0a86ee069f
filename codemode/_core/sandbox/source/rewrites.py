"""The edits that make a cell run as its author meant: call its entry point, return its last
value, and give each statement a position for errors.
"""

import re

from codemode._core.sandbox.source.draft import Compiler, Draft, Edit
from codemode._core.sandbox.source.statements import PARENTHESISED, Statement, outline, split

_DEFAULT = "__default__"
_REFUSED_PARAMETERS = "__cell__.refuseParameters()"  # It throws: see guest/saved.js.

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
_NAMED_FUNCTION = re.compile(
    r"(?:(?:const|let|var)\s+(?P<variable>[\w$]+)\s*=\s*)?(?P<async>async\b\s*)?"
    r"(?:function\b\s*(?P<name>[\w$]*+)\s*|(?=(?:\(_*+\)|[\w$]++)\s*=>))"
    rf"{_PARAMETERS}(?:\s*=>[^,]*|\s*\{{_*+\}})",
)
_DECLARATION = re.compile(r"(?:const|let|var|class|(?:async\s+)?function)\b|\"_*\"\Z")


def without_exports(draft: Draft, compiler: Compiler, given: str | None) -> Draft:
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
    functions = _named_functions(statements)
    holder = f"const {_DEFAULT} = "
    for statement in statements:
        name = statement.shape.removeprefix(holder)
        if statement.shape.startswith(holder) and name in functions:  # `export default main`
            draft = draft.edited([(statement.start, statement.end, "")])
            default, functions = name, _named_functions(split(draft.text, compiler))
            break
    if default in functions:
        return _call_if_unused(draft, default, functions[default], given)
    return _append(draft, default) if default == _DEFAULT else draft


def with_entry_called(
    draft: Draft, statements: list[Statement], given: str | None, keeps_variables: bool
) -> Draft:
    """Call a function that is the whole cell, or an unused `main` among declarations.

    One that has a name and is kept is not called, since the next cell may be meant to call it.
    """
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
        arguments = _arguments(draft.text, start, function, given)
        if arguments is None:
            return draft
        return draft.edited(
            [(last.start, last.start, ";("), (last.end, last.end, f")({arguments})")]
        )
    if _DECLARATION.match(last.shape) and not keeps_variables:
        for name, statement in _named_functions(statements).items():
            if name == "main" or not others:
                return _call_if_unused(draft, name, statement, given)
    return draft


def _named_functions(statements: list[Statement]) -> dict[str, Statement]:
    return {
        name: statement
        for statement in statements
        if (function := _NAMED_FUNCTION.fullmatch(statement.shape))
        and (name := function["variable"] or function["name"])
    }


def _call_if_unused(draft: Draft, name: str, statement: Statement, given: str | None) -> Draft:
    before, after = draft.text[: statement.start], draft.text[statement.end :]
    for text in (before, after):
        # A comment is no mention, but one inside brackets is not told from code.
        shape = outline(text)
        for mention in re.finditer(rf"(?<![\w$]){re.escape(name)}(?![\w$])", text):
            if not shape[mention.start()].isspace():
                return draft
    function = _NAMED_FUNCTION.fullmatch(statement.shape)
    assert function
    arguments = _arguments(draft.text, statement.start, function, given)
    return draft if arguments is None else _append(draft, f"{name}({arguments})")


def _arguments(source: str, start: int, function: re.Match[str], given: str | None) -> str | None:
    """What to call a function with. None if it needs something that only the model knows."""
    text = source[start + function.start("parameters") : start + function.end("parameters")]
    text = text[1:-1] if text.startswith("(") else text
    first, *rest = (part.strip() for part in outline(text).split(","))
    if given and rest[:1] == ["tools"]:
        return f"{given}, tools"
    if not all(map(_is_optional, rest)):
        return _REFUSED_PARAMETERS if given else None
    if first == "tools":
        return "tools"
    if first.startswith("{") and re.search(r"[{,]\s*tools\s*[,}]", text):
        return "globalThis"
    return given or ("" if _is_optional(first) else None)


def _is_optional(parameter: str) -> bool:
    return not parameter or "=" in parameter or parameter.startswith("...")


def _append(draft: Draft, expression: str) -> Draft:
    end = len(draft.text)
    # Unlike `;`, a declaration cannot complete a statement that the model left unfinished.
    return draft.edited([(end, end, f"\nlet __entry__; {expression}")])


# A declaration is illegal as the body of an `if` or a loop, and in mid-expression, so the engine
# refuses this anywhere but at the start of a statement of the top level.
# The `0` makes it record the line.
_GUARD = "let __last__; 0; "
_IMPLICIT = "__cell__.isImplicit = true; "
_BACKGROUND = "__cell__.background = "  # A setter, in guest/cell.js.

# These read an outline.
_NO_EXPRESSION = re.compile(
    r"(?:return|const|let|var|if|else|for|while|do|switch|try|catch|finally|throw|class|break|continue"
    r"|(?:async\s+)?function)(?![\w$])"
)
_ASSIGNMENT = re.compile(
    r"(?:[=!]==?|(?<![<>])[<>]=|\?[.?]|[^=?])*+=(?!>)|\+\+|--|.*(?:\+\+|--)\Z", re.DOTALL
)
_START = re.compile(
    r"(?P<void>void\b\s*)?(?:(?P<name>[\w$]++)\s*\(_*+\)|\(_*+\)(?:\s*\(_*+\))?)"
    r"(?:\s*\.\s*(?:then|catch|finally)\s*\(_*+\))*"
)

# These read the source.
_ASYNC_FUNCTION = re.compile(r"(?:void\s*)?\(\s*async\b")
# `{ if (x) { y() } }` would also pass for an object, with a method named `if`.
_BLOCK = re.compile(r"\{(?:\s++|//.*+|/\*(?s:.*?)\*/|[\w$]++\s*:\s*\{)*+[\w$]++\s*\(")


def ending(source: str, statements: list[Statement], branches: list[Edit]) -> list[list[Edit]]:
    """Ways to end the cell, best first. The engine refuses those that misread it.

    `branches` is what `branch_values` gave.
    """
    if not statements:
        return []
    last, edits = statements[-1], []
    for statement, void in _unawaited_starts(source, statements):
        # Awaiting an earlier one would change the order in which the rest runs.
        prefix = "void await " if statement is last else _BACKGROUND
        edits.append((statement.start, statement.start + void, prefix))
    ways = [edits] if edits else []
    if branches:
        ways.insert(0, branches + [edit for edit in edits if edit[0] < branches[0][0]])
    elif _has_value(source, last) and not (edits and edits[-1][0] == last.start):
        keep = [(last.start, last.start, f"{_GUARD}{_IMPLICIT}return ("), (last.end, last.end, ")")]
        ways.insert(0, edits + keep)
    return ways


_BRANCH_VALUE = "__value__"

# These read an outline.
_BRANCHING = re.compile(r"(?:if|try)(?![\w$])")
_LATER_BRANCH = re.compile(r"(?:else|catch|finally)(?![\w$])")
_BRANCH_HEADS = re.compile(r"(?:(?:(?:if|catch)\s*\(_*+\)|(?:else|try|catch)(?![\w$]))\s*)*+")
_BRACED = re.compile(r"\{_*+\}")


def branch_values(source: str, statements: list[Statement], compiler: Compiler) -> list[Edit]:
    """Give a final `if` or `try` the value of the branch that ran.

    It is assigned, and returned afterwards, so that the flow stays as it was written.
    """
    edits: list[Edit] = []
    if "if" not in source and "try" not in source:
        return edits
    for start, end in _branch_ends(source, _final_branches(statements), compiler, _MAX_DEPTH):
        edits += (start, start, f" {_BRANCH_VALUE} = ("), (end, end, ")")
    if edits:
        edits.append(
            (len(source), len(source), f"\n;var {_BRANCH_VALUE}; {_IMPLICIT}return {_BRANCH_VALUE}")
        )
    return edits


def _final_branches(statements: list[Statement]) -> list[Statement]:
    """The pieces of the last statement, if that is an `if` or a `try`."""
    first = len(statements) - 1
    while first > 0 and (
        _LATER_BRANCH.match(statements[first].shape)
        or _AWAITS_BODY.search(statements[first - 1].shape)
    ):
        first -= 1
    return statements[first:] if statements and _BRANCHING.match(statements[first].shape) else []


def _branch_ends(
    source: str, pieces: list[Statement], compiler: Compiler, depth: int
) -> list[tuple[int, int]]:
    """The span of each expression that ends a branch."""
    found: list[tuple[int, int]] = []
    is_other_body = False  # Of a loop, or of `finally`.
    for start, end, shape in pieces:
        heads = _BRANCH_HEADS.match(shape)
        assert heads
        start, shape = start + heads.end(), shape[heads.end() :]
        if not shape:
            continue
        if is_other_body:
            pass
        elif not _BRACED.fullmatch(shape):
            found += [(start, end)] * _has_value(source, Statement(start, end, shape))
        elif depth and (inner := split(body := source[start + 1 : end - 1], compiler)):
            is_body = len(inner) > 1 and _AWAITS_BODY.search(inner[-2].shape)
            last = _final_branches(inner) or ([] if is_body else inner[-1:])
            spans = _branch_ends(body, last, compiler, depth - 1)
            found += ((start + 1 + first, start + 1 + after) for first, after in spans)
        is_other_body = bool(_AWAITS_BODY.search(shape))
    return found


def _has_value(source: str, statement: Statement) -> bool:
    start, end, shape = statement
    if _NO_EXPRESSION.match(shape):
        return False
    if shape.startswith("{"):
        return bool(source[start + 1 : end - 1].strip()) and not _BLOCK.match(source, start)
    if PARENTHESISED.fullmatch(shape):  # As in `({ a, b } = pair)`.
        shape = outline(source[start + 1 : end - 1]).strip()
    return not _ASSIGNMENT.match(shape)


def _unawaited_starts(source: str, statements: list[Statement]) -> list[tuple[Statement, int]]:
    """Statements such as `main();`, each with the length of its `void`."""
    if "async" not in source:
        return []
    names = {
        name
        for name, statement in _named_functions(statements).items()
        if name == "main" or ((match := _NAMED_FUNCTION.match(statement.shape)) and match["async"])
    }
    return [
        (statement, len(call["void"] or ""))
        for statement in statements
        if (call := _START.fullmatch(statement.shape))
        and (call["name"] in names or _ASYNC_FUNCTION.match(source, statement.start))
        and (call["void"] or statement is not statements[-1])
    ]


_MAX_DEPTH = 4  # Each level is scanned once more.

_UNPOSITIONED = re.compile(
    r"\b(?:(?:const|let|var)(?:[ \t]*[\[{]|[ \t]+[\w$]+\s*=\s*(?:[\[({]|null\b|undefined\b))"
    r"|return[ \t]*(?:[\[({]|null\b|undefined\b))"
)
# These read an outline.
_HEAD = r"(?<![\w$.])(?:else|do|try|finally|catch|(?:if|for|while|with|catch|await)\s*\(_*+\))"
_AWAITS_BODY = re.compile(_HEAD + r"\Z")
_CONTROL_BLOCK = re.compile(r"(?:else\s+)?(?:for\s+)?" + _HEAD + r"\s*\{(_*+)\}")


def position_marks(source: str, statements: list[Statement], compiler: Compiler) -> list[Edit]:
    """Make the engine record the position of statements that it would blame on an earlier one.

    It records names, calls, operators and expression statements, so `const [a] = x` has no position
    until `0;` goes before it. Functions are left alone, since a cell can read their text.
    """
    return [(at, at, "0;") for at in _unpositioned(source, statements, compiler, _MAX_DEPTH)]


def _unpositioned(
    source: str, statements: list[Statement], compiler: Compiler, depth: int
) -> list[int]:
    found = []
    previous = ""
    for start, _, shape in statements:
        if _UNPOSITIONED.match(source, start):
            if not _AWAITS_BODY.search(previous):
                found.append(start)
        elif depth and (block := _CONTROL_BLOCK.match(shape)):
            offset = start + block.start(1)
            body = source[offset : start + block.end(1)]
            if _UNPOSITIONED.search(body):
                inner = _unpositioned(body, split(body, compiler), compiler, depth - 1)
                found += (offset + at for at in inner)
        previous = shape
    return found
