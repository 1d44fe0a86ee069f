"""Which client a config belongs to, and the other files from which that client reads its rules."""

import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

Client: TypeAlias = Literal[
    "claude", "cline", "codex", "copilot", "cursor", "gemini", "opencode", "vscode", "zed"
]


class _Places(NamedTuple):
    """Patterns of files, the weakest first. `{user}` is the client's folder in the home."""

    user: str
    variable: str
    """It names another place for the user's folder."""
    files: tuple[str, ...]
    managed: tuple[str, ...] = ()


def _opencode_in(*folders: str) -> tuple[str, ...]:
    return tuple(f"{each}/opencode.{suffix}" for each in folders for suffix in ("json", "jsonc"))


_MAC = "/Library/Application Support"
_PLACES: dict[Client, _Places] = {
    "claude": _Places(
        "~/.claude",
        "CLAUDE_CONFIG_DIR",
        (
            *("~/.claude.json", "{user}/.claude.json", "{user}/settings.json"),
            *("{user}/settings.local.json", ".claude/settings.json", ".claude/settings.local.json"),
        ),
        tuple(
            f"{folder}/managed-{rest}"
            for folder in ("/etc/claude-code", f"{_MAC}/ClaudeCode")
            for rest in ("settings.json", "settings.d/*.json", "mcp.json")
        ),
    ),
    "codex": _Places(
        "~/.codex",
        "CODEX_HOME",
        (
            *("/etc/codex/config.toml", "{user}/config.toml", "{user}/hooks.json"),
            *(".codex/config.toml", ".codex/hooks.json"),
        ),
        ("/etc/codex/managed_config.toml", "/etc/codex/requirements.toml"),
    ),
    "copilot": _Places(
        "~/.copilot",
        "COPILOT_HOME",
        (
            "{user}/config.json",
            *("{user}/settings.json", "{user}/hooks/*.json", ".github/hooks/*.json"),
            *(".github/copilot/settings.json", ".github/copilot/settings.local.json"),
            *(".claude/settings.json", ".claude/settings.local.json"),
        ),
        (
            *("/etc/github-copilot/managed-settings.json", "/etc/github-copilot/policy.d/*.json"),
            f"{_MAC}/GitHubCopilot/managed-settings.json",
        ),
    ),
    "cursor": _Places(
        "~/.cursor",
        "CURSOR_CONFIG_DIR",
        (
            "$XDG_CONFIG_HOME/cursor/cli-config.json",
            *("{user}/cli-config.json", "{user}/permissions.json", "{user}/hooks.json"),
            *(".cursor/cli.json", ".cursor/permissions.json", ".cursor/hooks.json"),
        ),
    ),
    "gemini": _Places(
        "~",
        "GEMINI_CLI_HOME",
        (
            "$GEMINI_CLI_SYSTEM_DEFAULTS_PATH",
            *("/etc/gemini-cli/system-defaults.json", "{user}/.gemini/settings.json"),
            *(".gemini/settings.json", ".gemini/policies/*.toml", "{user}/.gemini/policies/*.toml"),
            "{user}/.gemini/mcp-server-enablement.json",
        ),
        (
            *("/etc/gemini-cli/settings.json", "/etc/gemini-cli/policies/*.toml"),
            *(f"{_MAC}/GeminiCli/settings.json", f"{_MAC}/GeminiCli/policies/*.toml"),
            "$GEMINI_CLI_SYSTEM_SETTINGS_PATH",
        ),
    ),
    "opencode": _Places(
        "~/.config",
        "XDG_CONFIG_HOME",
        (
            *("{user}/opencode/config.json", *_opencode_in("{user}/opencode"), "$OPENCODE_CONFIG"),
            *_opencode_in(".", ".opencode", "~/.opencode", "$OPENCODE_CONFIG_DIR"),
        ),
        _opencode_in("/etc/opencode", f"{_MAC}/opencode"),
    ),
    "vscode": _Places(
        "~/.config",
        "XDG_CONFIG_HOME",
        (
            *("{user}/Code/User/settings.json", f"~{_MAC}/Code/User/settings.json"),
            ".vscode/settings.json",
        ),
    ),
    "zed": _Places(
        "~/.config", "XDG_CONFIG_HOME", ("{user}/zed/settings.json", ".zed/settings.json")
    ),
}
_BY_NAME: dict[str, Client] = {
    **dict.fromkeys((".mcp.json", ".claude.json", "managed-mcp.json", ".claude"), "claude"),
    **dict.fromkeys(("cline_mcp_settings.json", "mcp_settings.json", ".roo", ".kilocode"), "cline"),
    **dict.fromkeys(("gemini-extension.json", ".gemini"), "gemini"),
    "mcp-config.json": "copilot",
    ".cursor": "cursor",
    ".vscode": "vscode",
}


def client_of(path: Path, root: dict[str, Any], entries: dict[str, Any]) -> Client | None:
    """Tell it from the file's shape, or else from its name or its folder's."""
    if "mcp_servers" in root:
        return "codex"
    if "context_servers" in root:
        return "zed"
    if isinstance(mcp := root.get("mcp"), dict) and not root.keys() & {"mcpServers", "servers"}:
        kinds = [entry.get("type") for entry in entries.values() if isinstance(entry, dict)]
        is_opencode = "servers" not in mcp or "local" in kinds or "remote" in kinds
        is_opencode |= path.stem == "opencode"
        return "opencode" if is_opencode and "mcp.servers" not in root else "vscode"
    if named := _BY_NAME.get(path.name) or _BY_NAME.get(path.parent.name):
        return named
    if "mcpServers" in root:
        return "gemini" if mcp or path.stem == "settings" else None
    return "vscode" if "mcp.servers" in root or path.parent.name == "User" else None


def rule_files(client: Client | None, config: Path, workspace: Path) -> list[Path]:
    """List the client's files of rules, with the config among them, the weakest first."""
    if not client or not (places := _PLACES.get(client)):
        return [config]

    def place(pattern: str) -> Path:
        user = os.environ.get(places.variable) or places.user
        return Path(os.path.expandvars(pattern).replace("{user}", user)).expanduser()

    def existing(patterns: tuple[str, ...]) -> list[Path]:
        paths = [folder / place(each) for each in patterns for folder in folders]
        found = (file for p in paths if p.parent.is_dir() for file in sorted(p.parent.glob(p.name)))
        return [file for file in found if file.is_file()]

    project = workspace.parent if workspace.name == ".claude" else workspace
    folders = _from_top_of_repository(project)
    is_users = any(
        "{user}" in each and place(each).parent == config.parent for each in places.files
    )
    if is_users or Path.cwd().is_relative_to(project):  # The client would have been started here.
        folders += _from_top_of_repository(Path.cwd())
    return list(dict.fromkeys([*existing(places.files), config, *existing(places.managed)]))


def _from_top_of_repository(folder: Path) -> list[Path]:
    way = [folder, *folder.parents]
    return way[next((at for at, each in enumerate(way) if (each / ".git").exists()), 0) :: -1]
