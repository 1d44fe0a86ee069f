"""Expands `${...}` as Claude Code, Cursor and VS Code do."""

import os
import re
from collections.abc import Container
from pathlib import Path

from codemode.mcp.config.document import Document
from codemode.mcp.config.errors import Unusable

_REFERENCE = re.compile(
    r"""\$\{
        (?: (?P<kind>env|input|command|config) : (?!-) )?
        (?P<name> (?(kind) [\w.-]++ | (?: [A-Za-z_]\w*+ | / ) ) )
        (?: :- (?P<default> (?: \$\{[^{}]*+\} | [^{}] )*+ ) )?
    \}""",
    re.VERBOSE,
)


class Variables:
    """Those of one entry. It remembers what it took from the environment, as that may be secret."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self.taken: dict[str, str] = {}
        self._built_in = {
            "userHome": str(Path.home()),
            "workspaceFolder": str(document.workspace),
            "workspaceRoot": str(document.workspace),
            "workspaceFolderBasename": document.workspace.name,
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def get(self, name: str) -> str | None:
        if name in os.environ:
            self.taken[name] = os.environ[name]
        return os.environ.get(name)

    def require(self, name: str) -> str:
        if (value := self.get(name)) is None:
            raise Unusable(f"the variable {name} is not set. Set it where codemode starts")
        return value

    def expand(self, text: str, *, passed_on: Container[str] = ()) -> str:
        """An unset variable in `passed_on` stays as it is written, for the server to expand."""
        if not self._document.has_variables:
            return text
        return _REFERENCE.sub(lambda reference: self._value(reference, passed_on), text)

    def _value(self, reference: re.Match[str], passed_on: Container[str]) -> str:
        kind, name, default = reference.group("kind", "name", "default")
        if kind == "input":
            return self._input(name)
        if kind in ("command", "config"):
            raise Unusable(f"only an editor knows ${{{kind}:{name}}}. Write ${{env:NAME}} instead")
        if kind is None and name in self._built_in:
            return self._built_in[name]
        if default is not None:
            return self.get(name) or self.expand(default)
        if kind is None and name in passed_on and name not in os.environ:
            return reference[0]
        return self.require(name)

    def _input(self, name: str) -> str:
        variable = "CODEMODE_INPUT_" + re.sub(r"\W", "_", name).upper()
        if (value := self.get(variable)) is not None:
            return value
        if name in self._document.input_defaults:
            return self._document.input_defaults[name]
        raise Unusable(f"codemode cannot prompt for ${{input:{name}}}. Set {variable} instead")
