"""The settings that limit a server: which are honoured, and a warning for each that is not."""

import glob
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, TypeAlias

from codemode.mcp.config.document import Document, as_list, as_table
from codemode.mcp.config.errors import Malformed
from codemode.mcp.config.fields import Fields
from codemode.mcp.servers import Permission

Rules: TypeAlias = Iterator[tuple[str, Any]]
"""Patterns of the server's own tool names, each with a client's word for what to do."""

_MEANINGS: dict[str, Permission] = {
    **dict.fromkeys(("allow", "approve", "true"), "allow"),
    **dict.fromkeys(("ask", "prompt", "confirm"), "ask"),
    **dict.fromkeys(("writes", "auto"), "ask_writes"),  # Codex's "auto" also goes by the hints.
    **dict.fromkeys(("deny", "false"), "deny"),
}
_SOUNDS_LIKE_SAFETY = re.compile(
    r"(?i)sandbox|approv|permi|allow|den[yi]|block|exclu|inclu|disabled|enabled|confirm|read.?only"
    r"|polic|restrict|tools|environment"
)
_UNCONFINED = "The server runs here, with all your rights."
_UNASKED = "Its tools run without a question, unless `--ask` or `overrides` names them."


class Safety:
    def __init__(self, name: str, fields: Fields, document: Document) -> None:
        self._name, self._fields, self._document = name, fields, document
        self._root = document.root
        self._warnings: list[str] = []

    def is_off(self) -> bool:
        """Whether a list outside the entry turns it off."""
        gemini, name = as_table(self._root.get("mcp")), self._name.lower()
        allowed = _names(gemini.get("allowed", self._root.get("allowMCPServers")))
        return name in self._turned_off() or (bool(allowed) and name not in map(str.lower, allowed))

    def _turned_off(self) -> set[str]:
        off = [as_table(self._root.get("mcp")).get("excluded"), self._root.get("excludeMCPServers")]
        for settings in self._document.claude_settings:
            off += settings.get("disabledMcpServers"), settings.get("disabledMcpjsonServers")
        return {each.lower() for names in off for each in _names(names)}

    def options(self) -> dict[str, Any]:
        fields = self._fields
        included = fields.texts("enabled_tools", "includeTools")
        if not isinstance(tools := fields.raw("tools"), dict | None):  # Copilot's.
            names = _names(tools) if isinstance(tools, str) else fields.texts("tools") or []
            if "*" not in names:
                included = [name for name in names if included is None or name in included]
        excluded = [
            name
            for key in ("disabled_tools", "disabledTools", "excludeTools")
            for name in fields.texts(key) or ()
        ]
        return {
            "include": None if included is None else list(map(glob.escape, included)),
            "exclude": list(map(glob.escape, excluded)),
            "permissions": self._permissions(),
        }

    def warnings(self) -> list[str]:
        return [*dict.fromkeys(self._warnings), *self._not_honoured()]

    def _permissions(self) -> dict[str, Permission]:
        permissions: dict[str, Permission] = {}
        for rules in self._codex(), self._opencode(), self._zed(), self._gemini(), self._claude():
            for pattern, word in rules:
                if word is None:
                    continue
                if (meaning := _MEANINGS.get(str(word).strip().lower())) is None:
                    self._warnings.append(
                        f"The rule for the tools {pattern!r} is not understood, so each call of "
                        "them needs approval."
                    )
                permissions.pop(pattern, None)  # The last one wins, so it must stand last.
                permissions[pattern] = meaning or "ask"
        return permissions

    def _codex(self) -> Rules:
        yield "*", self._fields.raw("default_tools_approval_mode", "approval_mode")
        for tool, settings in as_table(self._fields.raw("tools")).items():
            if not isinstance(settings, dict):
                raise Malformed(f'{tool!r} in "tools" must be a table with an "approval_mode"')
            rule = "deny" if settings.get("enabled") is False else settings.get("approval_mode")
            yield glob.escape(tool), rule
            self._warnings += _unknown(settings, "enabled", "approval_mode")

    def _opencode(self) -> Rules:
        if self._document.syntax != "opencode":
            return
        prefix = re.sub(r"[^\w-]", "_", self._name) + "_"
        for key in ("tools", "permission"):
            rules = self._root.get(key, {})
            for pattern, word in rules.items() if isinstance(rules, dict) else [("*", rules)]:
                is_plain = isinstance(word, dict) and word.keys() == {"*"}
                yield from ((p, word["*"] if is_plain else word) for p in _after(prefix, pattern))

    def _zed(self) -> Rules:
        rules = as_table(as_table(self._root.get("agent")).get("tool_permissions"))
        yield "*", rules.get("default")
        for name, rule in as_table(rules.get("tools")).items():
            if (tool := name.removeprefix(f"mcp:{self._name}:")) != name:
                has_patterns = as_table(rule).keys() & {"always_deny", "always_confirm"}
                word = as_table(rule).get("default")
                yield glob.escape(tool), rule if has_patterns and word != "deny" else word

    def _gemini(self) -> Rules:
        excluded = as_table(self._root.get("tools")).get("exclude", self._root.get("excludeTools"))
        for name in _names(excluded):
            bare = name.removeprefix(f"mcp_{self._name}_").removeprefix(f"{self._name}__")
            yield bare, "deny"

    def _claude(self) -> Rules:
        whole = "mcp__" + re.sub(r"[^\w-]", "_", self._name)
        for word in ("ask", "deny"):
            for settings in self._document.claude_settings:
                for rule in _names(as_table(settings.get("permissions")).get(word)):
                    patterns = ["*"] if rule == whole else _after(f"{whole}__", rule)
                    yield from ((pattern, word) for pattern in patterns)

    def _not_honoured(self) -> Iterator[str]:
        unread = self._fields.unread
        strays = self._turned_off() - set(map(str.lower, self._document.entries))
        if _letters(self._name) in map(_letters, strays):
            yield "A list of excluded servers has a name that is nearly this one. It still runs."
        if unread.get("trust") is False:
            yield f'"trust": false is not honoured. {_UNASKED}'
        yield from _unknown(unread)
        if as_table(self._root.get("tools")).get("sandbox") or self._root.get("sandbox") is True:
            yield f'The file\'s "sandbox" is not honoured. {_UNCONFINED}'
        agents = as_table(self._root.get("agent"))
        profiles = [*agents.values(), *as_table(agents.get("profiles")).values()]
        if any(as_table(p).keys() & {"permission", "context_servers"} for p in profiles) or (
            self._document.syntax == "opencode" and any("tools" in as_table(p) for p in profiles)
        ):
            yield 'Rules for single agents or profiles, under "agent", are not honoured.'
        for key in ("allowedMcpServers", "deniedMcpServers"):
            if any(key in settings for settings in self._document.claude_settings):
                yield f'"{key}" is not honoured. Disable the entries that must not run.'
        if as_list(self._root.get("permissions")):
            yield f'The list of "permissions" is not honoured. {_UNASKED}'


def _unknown(settings: dict[str, Any], *known: str) -> Iterator[str]:
    """Clients keep adding settings, and people misspell them, so any that sounds so counts."""
    for key, value in settings.items():
        if value and key not in known and _SOUNDS_LIKE_SAFETY.search(key):
            is_about_place = re.search("(?i)sandbox|environment", key)
            yield f'"{key}" is not honoured. {_UNCONFINED if is_about_place else _UNASKED}'


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def _names(value: object) -> list[str]:
    """From a list, or from one string with commas."""
    items = value.split(",") if isinstance(value, str) else as_list(value)
    return [str(item).strip() for item in items]


def _after(prefix: str, pattern: str) -> list[str]:
    """The patterns that a name must match for `prefix + name` to match `pattern`."""
    rests = {re.sub(r"\*+", "*", pattern[:500])}
    for letter in prefix:
        starred = {rest for rest in rests if rest.startswith("*")}
        rests |= {rest[1:] for rest in starred}
        rests = starred | {rest[1:] for rest in rests if rest[:1] in (letter, "?")}
    return sorted(filter(None, rests))
