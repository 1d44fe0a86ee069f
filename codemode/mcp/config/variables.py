"""Expands the variables in an entry, as its client would."""

import os
import re
from collections.abc import Container
from pathlib import Path

from codemode._core.util.files import UnreadableFile, read_text
from codemode.mcp.config.document import Document
from codemode.mcp.config.errors import Unusable

_REFERENCE = re.compile(
    r"""\$\{
        (?: (?P<kind>env|input|command|config) : (?!-) )?
        (?P<name> (?(kind) [\w.-]++ | (?: [A-Za-z_]\w*+ | / ) ) )
        (?: :- (?P<default> (?: \$\{[^{}]*+\} | [^{}] )*+ ) )?
    \}
    | \$ (?P<bare> [A-Za-z_]\w*+ )""",
    re.VERBOSE,
)
_OPENCODE_REFERENCE = re.compile(r"\$?\{(env|file):([^{}]++)\}")


class Variables:
    """It remembers what it took from outside the file, as that may be secret."""

    def __init__(self, document: Document, *, has_bare: bool) -> None:
        """`has_bare` says whether `$NAME` is a variable too."""
        self._document, self._has_bare = document, has_bare
        self.taken: dict[str, str] = {}
        self._built_in = {
            "userHome": str(Path.home()),
            "workspaceFolder": str(document.workspace),
            "workspaceRoot": str(document.workspace),
            "workspaceFolderBasename": document.workspace.name,
            "workspacePath": str(document.workspace),
            "extensionPath": str(document.folder),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        own = {"CLAUDE_PLUGIN_ROOT": document.folder, "CLAUDE_PROJECT_DIR": document.workspace}
        self._built_in |= {name: os.environ.get(name, str(path)) for name, path in own.items()}

    def get(self, name: str) -> str | None:
        if name in os.environ:
            self.taken[name] = os.environ[name]
        return os.environ.get(name)

    def require(self, name: str) -> str:
        if (value := self.get(name)) is None:
            raise Unusable(f"the variable {name} is not set. Set it where codemode starts")
        return value

    def expand(self, text: str, *, passed_on: Container[str] = ()) -> str:
        """Expand the variables. An unset one in `passed_on` is left for the server to expand."""
        if self._document.syntax == "none":
            return text
        if self._document.syntax == "opencode":
            return _OPENCODE_REFERENCE.sub(lambda found: self._outside(*found.groups()), text)
        return _REFERENCE.sub(lambda reference: self._value(reference, passed_on), text)

    def _value(self, reference: re.Match[str], passed_on: Container[str]) -> str:
        if bare := reference["bare"]:
            # An unset `$word` is more likely a part of a password or a script.
            is_meant = bare in os.environ or (bare.isupper() and bare not in passed_on)
            return self.require(bare) if self._has_bare and is_meant else reference[0]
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

    def _outside(self, kind: str, name: str) -> str:
        if kind == "env":
            return self.require(name)
        try:
            text = read_text(self._document.folder / os.path.expanduser(name))  # noqa: PTH111
        except UnreadableFile as error:
            raise Unusable(str(error).removesuffix(".")) from error
        self.taken[Path(name).stem] = text.strip()
        return text.strip()

    def _input(self, name: str) -> str:
        variable = "CODEMODE_INPUT_" + re.sub(r"\W", "_", name).upper()
        declared = self._document.inputs.get(name, {})
        value = os.environ.get(variable, declared.get("default"))
        if not isinstance(value, str):
            raise Unusable(f"codemode cannot prompt for ${{input:{name}}}. Set {variable} instead")
        self.taken[f"{name} password" if declared.get("password") else name] = value
        return value
