"""Parses a config file, and finds its entries wherever its client keeps them."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from codemode._util.files import read_text
from codemode.mcp.config.errors import Malformed

Syntax: TypeAlias = Literal["none", "braces", "shell", "opencode"]
"""How variables are written: not at all, `${NAME}`, that and `$NAME`, or `{env:NAME}`."""

_SECTIONS = ("mcpServers", "servers", "mcp_servers", "mcp.servers", "context_servers")
_EDITOR_FOLDERS = (".vscode", ".cursor", ".codex", ".gemini", ".zed", ".opencode", ".copilot")
_PROJECT_FILES = (".mcp.json", "opencode.json", "opencode.jsonc")
# Strings match too, so that what is inside them is left alone.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[}}\]])")


@dataclass(frozen=True, slots=True, kw_only=True)
class Document:
    entries: dict[str, Any]
    root: dict[str, Any]
    claude_settings: list[dict[str, Any]]
    """Where Claude Code may keep rules for these entries."""
    input_defaults: dict[str, str]
    syntax: Syntax
    folder: Path
    workspace: Path
    """What `${workspaceFolder}` means, and where `cwd` and `envFile` start from."""
    is_of_project: bool
    """Whether its client would start servers in the workspace."""


def read_document(path: Path) -> Document:
    root = _parse(read_text(path), path.suffix.lower())
    if not isinstance(root, dict):
        raise Malformed('it must hold an object, as in {"mcpServers": {...}}')
    project = as_table(as_table(root.get("projects")).get(str(Path.cwd())))  # Of ~/.claude.json.
    settings = as_table(root.get("mcp"))  # Of VS Code, Gemini CLI and opencode.
    folder = path.absolute().parent
    is_in_editor_folder = folder.name in _EDITOR_FOLDERS
    workspace = folder.parent if is_in_editor_folder else folder
    is_global = workspace == Path.home() or folder.parent == Path.home() / ".config"
    entries = _entries(root, settings, project)
    return Document(
        entries=entries,
        root=root,
        claude_settings=[root, project, *_claude_settings(path)],
        input_defaults={
            str(item.get("id")): item["default"]
            for item in map(as_table, as_list(root.get("inputs") or settings.get("inputs")))
            if isinstance(item.get("default"), str)
        },
        syntax=_syntax(path, root, entries),
        folder=folder,
        workspace=Path.cwd() if is_global else workspace,
        is_of_project=not is_global and (is_in_editor_folder or path.name in _PROJECT_FILES),
    )


def _syntax(path: Path, root: dict[str, Any], entries: dict[str, Any]) -> Syntax:
    # These pass `${...}` on, and servers such as mcp-remote count on it.
    if (
        root.keys() & {"mcp_servers", "context_servers"}
        or path.name == "claude_desktop_config.json"
    ):
        return "none"
    settings = as_table(root.get("mcp"))
    if settings and not root.keys() & set(_SECTIONS):
        kinds = [as_table(entry).get("type") for entry in entries.values()]
        is_opencode = "servers" not in settings or "local" in kinds or "remote" in kinds
        return "opencode" if is_opencode else "braces"
    is_gemini = "mcpServers" in root and (settings or path.stem in ("settings", "gemini-extension"))
    return "shell" if is_gemini or path.name == "mcp-config.json" else "braces"


def _claude_settings(config: Path) -> list[dict[str, Any]]:
    """A project's `.mcp.json` has its rules in files beside it."""
    found = []
    for name in ("settings.json", "settings.local.json") if config.name == ".mcp.json" else ():
        if (path := config.parent / ".claude" / name).is_file():
            try:
                found.append(as_table(_parse(read_text(path).strip() or "{}", ".json")))
            except Malformed as fault:
                raise Malformed(f"its permissions are in {path}, and {fault}") from None
    return found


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
    root, settings, _ = holders
    if any(isinstance(entry, dict) for entry in settings.values()):
        return settings  # opencode has them straight under "mcp".
    if any(as_table(entry).keys() & {"command", "url"} for entry in root.values()):
        # A Claude Code plugin's file has them at the top.
        return {name: entry for name, entry in root.items() if isinstance(entry, dict)}
    raise Malformed(
        'it lists no servers. Put them under "mcpServers", "servers", "mcp_servers", '
        '"context_servers" or "mcp"'
    )


def as_table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
