"""Parses a config file, finds its entries wherever its client keeps them, and expands `${...}`."""

import json
import os
import re
import tomllib
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codemode._util.files import read_text
from codemode.mcp.config.errors import Malformed, Unusable

_SECTIONS = ("mcpServers", "servers", "mcp_servers", "mcp.servers")
_EDITOR_FOLDERS = (".vscode", ".cursor", ".codex")
# Strings match too, so that what is inside them is left alone.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[}}\]])")


@dataclass(frozen=True, slots=True, kw_only=True)
class Document:
    entries: dict[str, Any]
    disabled: list[Any]
    """Names that are turned off outside their entries."""
    input_defaults: dict[str, str]
    has_variables: bool
    workspace: Path
    """What `${workspaceFolder}` means, and where `cwd` and `envFile` start from."""
    is_of_project: bool
    """Whether its client would start servers in the workspace."""


def read_document(path: Path) -> Document:
    root = _parse(read_text(path), path.suffix.lower())
    if not isinstance(root, dict):
        raise Malformed('it must hold an object, as in {"mcpServers": {...}}')
    project = _table(_table(root.get("projects")).get(str(Path.cwd())))  # Of ~/.claude.json.
    settings = _table(root.get("mcp"))  # Of VS Code's settings.json.
    folder = path.absolute().parent
    is_in_editor_folder = folder.name in _EDITOR_FOLDERS
    workspace = folder.parent if is_in_editor_folder else folder
    is_global = workspace == Path.home()
    return Document(
        entries=_entries(root, settings, project),
        disabled=_list(project.get("disabledMcpServers")),
        input_defaults={
            str(item.get("id")): item["default"]
            for item in map(_table, _list(root.get("inputs") or settings.get("inputs")))
            if isinstance(item.get("default"), str)
        },
        # Codex and Claude Desktop pass `${...}` on, and servers such as mcp-remote count on it.
        has_variables="mcp_servers" not in root and path.name != "claude_desktop_config.json",
        workspace=Path.cwd() if is_global else workspace,
        is_of_project=not is_global and (is_in_editor_folder or path.name == ".mcp.json"),
    )


def _parse(text: str, suffix: str) -> Any:
    if not text.strip():
        raise Malformed("it is empty")
    is_json = suffix != ".toml" and (
        suffix in (".json", ".jsonc") or text.lstrip().startswith(("{", "/"))
    )
    try:
        if is_json:
            return json.loads(_LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text)))
        return tomllib.loads(text)
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} (at line {error.lineno}, column {error.colno})"
    except ValueError as error:
        fault = str(error)
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    raise Malformed(f"it is not valid {'JSON' if is_json else 'TOML'}: {fault}{_hint(fault, text)}")


def _blank(match: re.Match[str]) -> str:
    """Spaces keep the lines and columns of errors true."""
    return match[0] if match[0].startswith('"') else re.sub(r".", " ", match[0])


def _hint(fault: str, text: str) -> str:
    if "escape" in fault or "hex value" in fault:
        return ". Write each backslash twice"
    if not (place := re.search(r"line (\d+), column (\d+)\)$", fault)):
        return ""
    line, column = map(int, place.groups())
    found = text.split("\n")[line - 1][column - 1 : column]
    if found == "`":
        return ". Remove the Markdown fence around it"
    if found in ("'", "\u2018", "\u201c", "\u201d"):
        return ". Use straight double quotes"
    if found.isspace() and not found.isascii():
        return f". Replace the special space there (U+{ord(found):04X}) with a plain one"
    return ""


def _entries(*holders: dict[str, Any]) -> dict[str, Any]:
    sections = [(key, holder[key]) for holder in holders for key in _SECTIONS if key in holder]
    for key, section in sections:
        if not isinstance(section, dict):
            raise Malformed(f'"{key}" must be an object that maps names to servers')
    if sections:
        return {name: entry for _, section in sections for name, entry in section.items()}
    root = holders[0]
    if root and all(_table(entry).keys() & {"command", "url"} for entry in root.values()):
        return root  # A Claude Code plugin's file has the entries at the top.
    raise Malformed('it lists no servers. Put them under "mcpServers", "servers" or "mcp_servers"')


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


_REFERENCE = re.compile(
    r"""\$\{
        (?: (?P<kind>env|input|command|config) : (?!-) )?
        (?P<name> (?(kind) [\w.-]++ | (?: [A-Za-z_]\w*+ | / ) ) )
        (?: :- (?P<default> (?: \$\{[^{}]*+\} | [^{}] )*+ ) )?
    \}""",
    re.VERBOSE,
)


class Variables:
    """Expands `${...}` in one entry, as Claude Code, Cursor and VS Code do.

    It remembers what it took from the environment, as that may be secret.
    """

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
