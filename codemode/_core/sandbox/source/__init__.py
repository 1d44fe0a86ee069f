"""From the text of a cell to the body of an async function, line for line."""

import re
from collections.abc import Collection

from codemode._core.sandbox.source.awaits import has_predicate, may_hold_promise, missing_await
from codemode._core.sandbox.source.doomed import doomed_call
from codemode._core.sandbox.source.draft import Compiler, Draft, Fault, position
from codemode._core.sandbox.source.escapes import HOW_TO_ESCAPE, has_patch, lost_backslash
from codemode._core.sandbox.source.integers import exact_integers
from codemode._core.sandbox.source.operators import checked_operators, may_mistake_amounts
from codemode._core.sandbox.source.rewrites import (
    branch_values,
    ending,
    position_marks,
    with_entry_called,
    without_exports,
)
from codemode._core.sandbox.source.statements import split
from codemode._core.sandbox.source.typescript import erase_types

__all__ = ["Program", "tests_for_tools"]

# `tools.x` read without being called, or `tools` handed on whole.
_TOOL_TEST = re.compile(r"\btools\b(?!\s*(?:\.\s*[\w$]++|\[[^\]\n]*+\])\s*\()")
# The end of `f<T>(`, the only TypeScript that the engine would accept and misread.
_GENERIC_CALL = re.compile(r">(?<!=>)\s*\(")
_HASHBANG = re.compile(r"\s*(#!)")


def tests_for_tools(source: str) -> bool:
    """Whether the code could notice that `tools.missing` is not `undefined`."""
    return _TOOL_TEST.search(source) is not None


class Program:
    def __init__(
        self,
        source: str,
        dialect: int = 3,
        *,
        argument: str | None = None,
        keeps_variables: bool = False,
    ) -> None:
        """`argument` is the variable to give an entry point that requires one."""
        self._source, self._dialect, self._argument = source, dialect, argument
        self._keeps_variables = keeps_variables
        self._draft = Draft(source)  # What the engine was last given.
        self.tests_for_tools = tests_for_tools(source)
        self.may_test_promises = has_predicate(source) and (
            keeps_variables or may_hold_promise(source)
        )
        """Whether a callback of `filter` and its kin could give a promise."""
        self._takes_amounts = may_mistake_amounts(source, keeps_variables=keeps_variables)
        self.may_mistake_amounts = dialect > 2 and (self._takes_amounts or "Decimal" in source)

    @property
    def body(self) -> str:
        """What the engine has compiled."""
        return self._draft.text

    def compile(self, compiler: Compiler) -> Fault | None:
        """Leave the engine holding the compiled cell, or say why it cannot."""
        draft = Draft(self._source)
        if hashbang := _HASHBANG.match(draft.text):
            draft = draft.edited([(*hashbang.span(1), "//")])
        if "<" in draft.text and _GENERIC_CALL.search(draft.text):
            fault = self._compile(erase_types(draft), compiler)
        elif (fault := self._compile(draft, compiler)) and (
            erased := erase_types(draft)
        ) is not draft:
            fault = self._compile(erased, compiler)
        if not fault:
            if self.may_mistake_amounts:
                self._check_operators(compiler)
            return self._check_escapes() if "\\" in self._source and self._dialect > 1 else None
        message, line, column = fault[0], *self.locate(*fault[1:])
        if advice := _hint(self._source, max(line, 1)):
            message = f"{message.rstrip('.')}. {advice}"
        return message, line, column

    def doomed_call(self, missing_tools: Collection[str]) -> tuple[str, int, int] | None:
        """The name, line and column of a call that is sure to fail the compiled cell."""
        if not (found := doomed_call(self._draft.text, missing_tools)):
            return None
        return found[0], *position(self._source, self._draft.first_offset(found[1]))

    def locate(self, line: int, column: int) -> tuple[int, int]:
        """Turn the engine's line and column into the cell's. Zero stands for unknown."""
        if not line:
            return 0, 0
        if not column:
            return min(line, self._source.rstrip().count("\n") + 1), 0
        return position(self._source, self._draft.origin(line, column))

    def missing_await(self) -> Fault | None:
        """Of the compiled cell."""
        if not (found := missing_await(self._draft.text)):
            return None
        return found[0], *position(self._source, self._draft.first_offset(found[1]))

    def _check_operators(self, compiler: Compiler) -> None:
        edits = checked_operators(self._draft.text, takes_amounts=self._takes_amounts)
        if (checked := self._draft.edited(edits)) is self._draft:
            return
        if compiler(checked.text):  # The two parsers have read it differently.
            compiler(self._draft.text)
        else:
            self._draft = checked

    def _check_escapes(self) -> Fault | None:
        if not (found := lost_backslash(self._source, in_patches_only=self._dialect < 3)):
            return None
        return f"SyntaxError: {found[0]} Nothing was run.", *position(self._source, found[1])

    def _compile(self, draft: Draft, compiler: Compiler) -> Fault | None:
        draft = without_exports(draft.edited(exact_integers(draft.text)), compiler, self._argument)
        statements = split(draft.text, compiler)
        called = with_entry_called(draft, statements, self._argument, self._keeps_variables)
        if called is not draft:
            draft, statements = called, split(called.text, compiler)
        marks = position_marks(draft.text, statements, compiler)
        values = branch_values(draft.text, statements, compiler) if self._dialect > 1 else []
        ways = ending(draft.text, statements, values)
        if marks:
            ways = [*(marks + way for way in ways), marks]
        faults = []
        for edits in (*ways, []):
            self._draft = draft.edited(edits)
            if not (fault := compiler(self._draft.text)):
                return None
            faults.append((self._draft, fault))
        if statements and statements[-1].shape.startswith("{"):
            # Read as a block, an object fails at its second key, before its real error.
            self._draft, fault = max(reversed(faults), key=lambda each: each[1][1])
        return fault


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


def _hint(source: str, line: int) -> str:
    """Advice on a syntax error at `line`, or nothing."""
    text = "".join(source.split("\n", line)[line - 1 : line])
    if has_patch(source):  # A backtick may have ended it early, and the rest is in any language.
        return f"If the fault is in the text of the patch: {HOW_TO_ESCAPE}"
    if _PYTHON.search(text):
        return (
            "This looks like Python, but a cell is JavaScript: const r = await tools.name({ a: 1 })"
        )
    if _MODULE.search(text):
        return (
            "A cell cannot import or re-export modules. Remove the statement, and use the "
            "global `tools` for files, the network and all else outside the cell. "
            "CSV, YAML, XML and HTML are globals too."
        )
    if _NAMESPACE.search(text):
        return "A namespace can only hold types here. For values, write: const Name = { a, b }"
    if _DECORATOR.match(text):
        return "Decorators are not supported. Call the function yourself."
    if _FENCE.search(source):
        return "Send the JavaScript alone, with no Markdown or prose around it."
    return ""
