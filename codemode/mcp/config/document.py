"""Parses a config file, and finds its entries wherever its client keeps them."""

import json
import re
import tomllib
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, TypeAlias

from codemode._core.util.files import read_text
from codemode.mcp.config.clients import Client, client_of, rule_files
from codemode.mcp.config.errors import Malformed

Syntax: TypeAlias = Literal["none", "braces", "shell", "opencode"]
"""How variables are written: not at all, `${NAME}`, that and `$NAME`, or `{env:NAME}`."""

# Those with none pass `${...}` on, and servers such as mcp-remote count on it.
_SYNTAX: dict[Client | None, Syntax] = {
    **dict.fromkeys(("codex", "zed"), "none"),
    **dict.fromkeys(("gemini", "copilot"), "shell"),
    "opencode": "opencode",
}
_ALLOW_LISTS = ("allowed", "allowMCPServers", "enabled_tools")
"""A stronger file replaces these. Other lists add up."""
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
    client: Client | None
    settings: dict[str, Any]
    """This file, merged with the others from which its client reads rules."""
    own_settings: dict[str, Any]
    """The same, less the stronger files. Those may be a stranger's, so these must hold too."""
    plugin_prefixes: list[str]
    """What Claude Code puts before the names of a plugin's servers."""
    inputs: dict[str, dict[str, Any]]
    """VS Code's, by id."""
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
    project = as_table(dig(root, "projects", str(Path.cwd())))  # Of ~/.claude.json.
    settings = as_table(root.get("mcp"))  # Of VS Code, Gemini CLI and opencode.
    folder = path.absolute().parent
    is_in_editor_folder = folder.name in _EDITOR_FOLDERS
    workspace = folder.parent if is_in_editor_folder else folder
    is_global = (
        workspace == Path.home()
        or folder.parent == Path.home() / ".config"
        or path.name == ".claude.json"
    )
    workspace = Path.cwd() if is_global else workspace
    entries = _entries(root, settings, project)
    client = client_of(path.absolute(), root, entries)
    manifest = folder / ".claude-plugin/plugin.json"
    plugin = _rules_in(manifest, workspace, client).get("name") if manifest.is_file() else None
    files = rule_files(client, path.absolute(), workspace)
    merged = list(accumulate((_rules_in(file, workspace, client) for file in files), _merged))
    return Document(
        entries=entries,
        client=client,
        settings=merged[-1],
        own_settings=merged[files.index(path.absolute())],
        plugin_prefixes=[f"mcp__plugin_{plugin}_"] if plugin else [],
        inputs={
            str(item.get("id")): item
            for item in map(as_table, as_list(root.get("inputs") or settings.get("inputs")))
        },
        syntax="none"
        if path.name == "claude_desktop_config.json"
        else _SYNTAX.get(client, "braces"),
        folder=folder,
        workspace=workspace,
        is_of_project=not is_global and (is_in_editor_folder or path.name in _PROJECT_FILES),
    )


def _rules_in(path: Path, workspace: Path, client: Client | None) -> dict[str, Any]:
    """Read one file's settings, in a form that merges with the others'."""
    try:
        text = read_text(path).strip()
        found = as_table(_parse(text, path.suffix.lower())) if text else {}
    except Malformed as fault:
        raise Malformed(f"its client's rules are in {path}, and {fault}") from None
    if path.name == "mcp-server-enablement.json":
        return {"disabledMcpServers": [name for name in found if not dig(found, name, "enabled")]}
    if path.name == "requirements.toml":
        return {"requiredIdentities": found.get("mcp_servers"), "hooks": found.get("hooks")}
    if client == "copilot" and path.parent.name == ".claude":
        return {"hooks": found.get("hooks")}
    if path.name == "managed-mcp.json":
        found["requiredIdentities"] = dict.fromkeys(as_table(found.get("mcpServers")), True)
    if isinstance(found.get("permission"), str):
        found["permission"] = {"*": found["permission"]}
    for rule in map(as_table, as_list(found.get("rule"))):  # Gemini CLI ranks a folder's as one.
        rule["folder"] = str(path.parent)
    project = as_table(dig(found.pop("projects", None), workspace.resolve()))  # Of ~/.claude.json.
    return dict(_merged(found, project))


def _merged(weak: Any, strong: Any, key: str = "") -> Any:
    if isinstance(weak, dict) and isinstance(strong, dict):
        if strong.get("allowManagedMcpServersOnly"):
            weak = weak | {"allowedMcpServers": None}
        return weak | {name: _merged(weak.get(name), each, name) for name, each in strong.items()}
    if weak and key not in _ALLOW_LISTS and list in (type(weak), type(strong)):
        return [each for part in (weak, strong) for each in as_list(part) or as_names(part)]
    return weak if strong is None else strong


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
    """Replace all but a string with spaces, which keep the lines and columns of errors true."""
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


def as_names(value: object) -> list[str]:
    """Read names from a list, or from one string with commas."""
    items = value.split(",") if isinstance(value, str) else as_list(value)
    return [str(item).strip() for item in items]


def dig(value: Any, *keys: object) -> Any:
    """Give the value under these keys, or `None`."""
    for key in keys:
        value = as_table(value).get(str(key))
    return value
