"""Turns every client's safety settings into one model, and fails closed on those it cannot.

A rule is a pattern of a server's own tool names, with a client's word for what to do. Within one
list of rules the last match wins, and of several lists the strictest.
"""

import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from codemode._core.catalog.patterns import folded
from codemode.mcp.config.admission import check_lists, check_switches, is_called
from codemode.mcp.config.document import Document, as_list, as_names, as_table, dig
from codemode.mcp.config.errors import Malformed, Omitted, Unusable
from codemode.mcp.config.fields import Fields
from codemode.mcp.servers import Permission, Server, StdioServer, permission_lists

Rules: TypeAlias = Iterator[tuple[str, Any]]

_MEANINGS: dict[str, Permission] = {
    **dict.fromkeys(("allow", "approve", "true"), "allow"),
    **dict.fromkeys(("ask", "ask_user", "prompt", "confirm"), "ask"),
    **dict.fromkeys(("writes", "auto", "plan"), "ask_writes"),  # Codex's "auto" goes by the hints.
    **dict.fromkeys(("deny", "false"), "deny"),
}
_EXCLUDING = ("disabled_tools", "disabledTools", "excludeTools")
_CONDITIONS = {"argsPattern", "toolAnnotations"}
_HOOKS = (
    *("PreToolUse", "preToolUse", "PermissionRequest", "permissionRequest"),
    *("BeforeTool", "beforeMCPExecution"),
)
# Clients keep adding settings, and people misspell them, so any that sounds like one counts.
_CONFINES = re.compile(r"(?i)sandbox|environment")
_RESTRICTS = re.compile(
    r"(?i)sandbox|environment|den[yi]|block|exclu|disabled|confirm|read.?only|restrict|require.*app"
    r"|filter|(black|white).?list|forbid"
)
_GRANTS = re.compile(r"(?i)approv|permi|allow|inclu|enabled|polic|trust|(?<!defer)(?<!direct)tools")


class Safety:
    def __init__(self, name: str, document: Document) -> None:
        self._name, self._document, self._settings = name, document, document.settings
        merged = None
        if document.client in ("codex", "opencode", "zed"):  # They merge the entries of one name.
            places = (("mcp_servers",), ("context_servers",), ("mcp", "servers"), ("mcp",))
            merged = next(filter(None, (dig(self._settings, *p, name) for p in places)), None)
        self._fields = Fields(merged or document.entries[name])
        self.warnings: list[str] = []

    def check_enabled(self) -> None:
        flag = self._fields.flag
        if flag("disabled") or False in (flag("enabled"), flag("isActive")):
            raise Omitted("it is disabled")
        check_switches(self._name, self._document)

    def limited(self, server: Server) -> Server:
        """Give the server with these limits too, or raise why it must not run."""
        check_lists(self._name, server, self._document)
        fields = self._fields
        included = fields.texts("enabled_tools", "includeTools")
        if not isinstance(tools := fields.raw("tools"), dict | None):  # Copilot's.
            names = as_names(tools) if isinstance(tools, str) else fields.texts("tools") or []
            if "*" not in names:
                included = [name for name in names if included is None or name in included]
        excluded = [name for key in _EXCLUDING for name in fields.texts(key) or ()]
        lists = [
            *(self._of_entry(), self._approved(), self._restrictions(), self._policies()),
            *(self._opencode(self._settings), self._zed(), self._zed_profile()),
            self._unhonoured(server),
        ]
        permissions = list(filter(None, permission_lists(server)))
        permissions += [p for p in map(self._permissions, lists) if p and p not in permissions]
        kept = server.include if included is None else list(map(glob.escape, included))
        hidden = [name.partition("(")[0].replace("[", "[[]") for name in excluded]
        return replace(
            server,
            include=kept
            and [each for each in kept if server.include is None or each in server.include],
            exclude=list(dict.fromkeys([*server.exclude, *hidden])),
            permissions=permissions if len(permissions) > 1 else dict(*permissions),
        )

    def _permissions(self, rules: Rules) -> dict[str, Permission]:
        permissions: dict[str, Permission] = {}
        for pattern, word in rules:
            if word is None:
                continue
            if (meaning := _MEANINGS.get(str(word).strip().lower())) is None:
                cause = word if isinstance(word, _Unhonoured) else "A rule is not understood"
                which = "its tools" if pattern == "*" else repr(pattern)
                self.warnings.append(f"{cause}, so each call of {which} needs approval.")
            permissions.pop(pattern, None)  # The last one wins, so it must stand last.
            permissions[pattern] = meaning or "ask"
        return permissions

    def _tools(self, rule: str, word: Any) -> Rules:
        """Read a pattern of the names by which a client knows the tools of all its servers."""
        name = re.sub(r"[^A-Za-z\d_-]", "_", self._name)
        prefixes = [f"{each}{name}__" for each in ("mcp__", *self._document.plugin_prefixes)]
        if (client := self._document.client) != "claude":
            prefixes += [f"mcp_{name}_", f"{self._name}__"]
            prefixes += {"copilot": [f"{name}-"], "cursor": ["MCP:"]}.get(str(client), [])
        if folded(f"{rule}__") in map(folded, prefixes):  # It names the whole server.
            rule += "__*"
        return ((pattern, word) for prefix in prefixes for pattern in _after(prefix, rule))

    def _of_entry(self) -> Rules:
        yield "*", self._fields.raw("default_tools_approval_mode", "approval_mode")
        for tool, given in as_table(self._fields.raw("tools")).items():
            if not isinstance(given, dict):
                raise Malformed(f'{tool!r} in "tools" must be a table with an "approval_mode"')
            yield glob.escape(tool), given.get("approval_mode")
            for key in _unknown(given, "approval_mode", "enabled"):
                yield glob.escape(tool), _Unhonoured(f'"{key}"')
            if given.get("enabled") is False:
                yield glob.escape(tool), "deny"

    def _approved(self) -> Rules:
        """Read the lists of tools that need no question, which mean that the others do."""
        given = self._fields.raw("autoApprove", "alwaysAllow")
        if given is False or (given and given is not True):  # Cline writes `[]` in every entry.
            yield "*", "ask"
            yield from ((name, "allow") for name in as_names(given))
        elif (listed := self._settings.get("mcpAllowlist")) is not None:  # Cursor's.
            yield "*", "ask"
            for rule in as_names(listed):
                yield from ((pattern, "allow") for pattern in _after(f"{self._name}:", rule))
        elif dig(self._settings, "permissions", "defaultMode") == "dontAsk":  # Claude Code's.
            yield "*", "ask"
            for rule in as_names(dig(self._settings, "permissions", "allow")):
                yield from self._tools(rule, "allow")

    def _restrictions(self) -> Rules:
        """Read the settings that can only restrict, from the mildest."""
        settings = self._settings
        modes = ("permissions", "defaultMode"), ("general", "defaultApprovalMode")
        if "plan" in [dig(settings, *keys) for keys in modes]:
            yield "*", "plan"
        if self._fields.raw("trust") not in (None, True):
            yield "*", "ask"
        for rule, is_eligible in as_table(
            settings.get("chat.tools.eligibleForAutoApproval")
        ).items():
            if not is_eligible:
                yield from ((tool, "ask") for tool in (*_after(f"{self._name}/", rule), rule))
        for word, gemini_key in (("ask", "confirmationRequired"), ("deny", "exclude")):
            for rule in as_names(dig(settings, "permissions", word)):
                if cursor := re.fullmatch(r"Mcp\(\s*([^:,]*?)\s*(?:[:,]\s*(.*?))?\s*\)", rule):
                    whole = f"{cursor[1] or '*'}:{cursor[2] or '*'}"
                    yield from ((tool, word) for tool in _after(f"{self._name}:", whole))
                else:
                    yield from self._tools(re.sub(r"\(\*?\)$", "", rule), word)
            keys = (*_EXCLUDING, "disallowedTools") if word == "deny" else ()
            loose = [rule for key in keys for rule in as_names(settings.get(key))]
            for rule in as_names(dig(settings, "tools", gemini_key)) + loose:
                yield from [(rule, word), *self._tools(rule, word)]

    def _policies(self) -> Rules:
        """Read Gemini CLI's policies, less those with a condition."""
        rules = list(filter(as_table, as_list(self._settings.get("rule"))))
        tiers = {rule["folder"]: at for at, rule in enumerate(rules)}

        def rank(rule: dict[str, Any]) -> tuple[int, float, bool, bool]:
            priority, word = rule.get("priority"), rule.get("decision")
            number = priority if isinstance(priority, int | float) else 0
            return tiers[rule["folder"]], number, word == "deny", word != "allow"

        for rule in sorted(rules, key=rank):
            if not rule.keys() & _CONDITIONS:
                yield from self._policy(rule, rule.get("decision"))

    def _policy(self, rule: dict[str, Any], word: Any) -> Rules:
        if "default" not in as_names(rule.get("modes") or "default"):
            return
        for tool in as_names(rule.get("toolName") or "*"):
            if "mcpName" not in rule:
                yield from [*self._tools(tool, word), *[(tool, word)] * (word != "allow")]
            elif rule["mcpName"] == "*" or is_called(self._name, rule["mcpName"], self._document):
                yield tool, word

    def _opencode(self, holder: dict[str, Any]) -> Rules:
        if self._document.client != "opencode":
            return
        rules = [
            *as_table(holder.get("tools")).items(),
            *as_table(holder.get("permission")).items(),
        ]
        if isinstance(holder.get("permission"), str):  # Of an agent.
            rules.append(("*", holder["permission"]))
        for rule in map(as_table, as_list(holder.get("permissions"))):
            action, resource = (str(rule.get(key, "*")) for key in ("action", "resource"))
            rules.append((action, {resource: rule.get("effect", "")}))
        for rule in map(as_table, as_list(holder.get("policies"))):  # Nothing lifts their denials.
            if rule.get("effect") != "allow" and fnmatchcase("tool.use", str(rule.get("action"))):
                tool, _, resource = str(rule.get("resource")).partition(":")
                rules.append((tool, {resource or "*": rule.get("effect")}))
        for pattern, word in rules:
            plain = word
            if isinstance(word, dict):  # By resource, such as a file, which an MCP call has not.
                is_narrow = any(each != "allow" for key, each in word.items() if key != "*")
                if not is_narrow or pattern == "*" or word.get("*") == "deny":
                    plain = word.get("*")
            yield from ((tool, plain) for tool in _after(f"{self._name}_", pattern))

    def _zed(self) -> Rules:
        rules = as_table(dig(self._settings, "agent", "tool_permissions"))
        if dig(self._settings, "agent", "always_allow_tool_actions") is False:
            yield "*", "ask"
        yield "*", rules.get("default")
        for name, rule in as_table(rules.get("tools")).items():
            word = rule.get("default") if isinstance(rule, dict) else rule
            yield from ((tool, word) for tool in _after(f"mcp:{self._name}:", name))

    def _unhonoured(self, server: Server) -> Rules:
        """Find the settings that need what we lack: a sandbox, a hook or an agent's name."""
        settings = self._settings
        unknown = list(_unknown(self._fields.unread, "environment"))
        sandbox = as_table(settings.get("sandbox")) if self._document.client == "copilot" else {}
        if (
            dig(settings, "tools", "sandbox")
            or settings.get("sandbox") is True  # Both are Gemini CLI's.
            or (sandbox.get("enabled") and sandbox.get("sandboxMcpServers") is not False)
        ):
            unknown.append("sandbox")
        unknown += filter(settings.get, ("policyPaths", "adminPolicyPaths"))  # Gemini CLI's.
        if as_list(settings.get("permissions")) and self._document.client != "opencode":
            unknown.append("permissions")
        for key in unknown:
            if not _CONFINES.search(key):
                yield "*", _Unhonoured(f'"{key}"')
            elif isinstance(server, StdioServer):
                raise Unusable(
                    f'"{key}" cannot be honoured, and the server would have all your rights. To '
                    "run it so, copy its entry to a file of its own, without that setting"
                )
        for event in _HOOKS:
            for hook in as_list(dig(settings, "hooks", event)):
                matcher = str(dig(hook, "matcher") or "*")
                for rule in _hooked(matcher, is_always_regex=event == "BeforeTool"):
                    yield from self._tools(rule, _Unhonoured(f"A {event} hook"))
        yield from self._conditional(_Unhonoured("A rule with a condition"))
        yield from self._of_agents()

    def _conditional(self, word: str) -> Rules:
        settings = self._settings
        for key in ("ask", "deny"):
            for text in as_names(dig(settings, "permissions", key)):
                if found := re.fullmatch(r"(mcp__.*?)\((?!\*?\)).*", text):
                    yield from self._tools(found[1], word)
        for rule in map(as_table, as_list(settings.get("rule"))):
            if rule.keys() & _CONDITIONS and rule.get("decision") != "allow":
                yield from self._policy(rule, word)
        for name, given in as_table(dig(settings, "agent", "tool_permissions", "tools")).items():
            if dig(given, "always_deny") or dig(given, "always_confirm"):
                yield from ((tool, word) for tool in _after(f"mcp:{self._name}:", name))

    def _of_agents(self) -> Rules:
        settings = self._settings
        agents = as_table(settings.get("agent")) | as_table(settings.get("agents"))
        for agent in map(as_table, [*agents.values(), *as_table(agents.get("profiles")).values()]):
            zed = as_table(dig(agent, "context_servers", self._name, "tools"))
            for tool, word in *self._opencode(agent), *zed.items():
                if word not in (None, True, "allow"):
                    yield tool, _Unhonoured("A rule for one agent or profile")

    def _zed_profile(self) -> Rules:
        """Read the profile that Zed starts in. Only its own "write" has all servers unasked."""
        name = dig(self._settings, "agent", "default_profile") or "write"
        profile = dig(self._settings, "agent", "profiles", name)
        has_all = dig(profile, "enable_all_context_servers")
        if has_all is False or (has_all is None and name != "write"):
            yield "*", _Unhonoured("A profile without all context servers")
            tools = as_table(dig(profile, "context_servers", self._name, "tools"))
            yield from ((glob.escape(tool), "allow") for tool in tools if tools[tool] is True)


class _Unhonoured(str):
    """Stands for a client's word where the setting cannot be followed. Its tools then ask."""

    def __str__(self) -> str:
        return f"{self[:]} cannot be honoured"


def _unknown(settings: dict[str, Any], *known: str) -> Iterator[str]:
    """Find the keys that sound like safety settings, unless their value lifts the restriction."""
    for key, value in settings.items():
        is_on = bool(value) and value != "local"
        if key not in known and (
            is_on if _RESTRICTS.search(key) else _GRANTS.search(key) and value is not True
        ):
            yield key


def _hooked(matcher: str, *, is_always_regex: bool) -> list[str]:
    """Give patterns that cover every name that a hook's matcher can match.

    Most clients read a list of plain names as that, and all else as a regular expression that may
    match anywhere in a name.
    """
    if re.fullmatch(r"[\w|, -]+", matcher) and not is_always_regex:
        return [f"{name}*" if name[-1] == "_" else name for name in re.findall(r"[\w-]+", matcher)]
    parts = matcher.strip().split("|")
    if group := re.fullmatch(r"([^(|]*)\((?:\?:)?([^()]*)\)([^)|*+]*|\.\*)", matcher.strip()):
        parts = [group[1] + each + group[3] for each in group[2].split("|")]
    parts = [re.sub(r"\.[*+]?", "\0", part) for part in parts]
    if not all(re.fullmatch(r"\^?[\w\0: -]*\$?", part) for part in parts):
        return ["*"]
    return [re.sub(r"\*\^|\$\*", "", f"*{part}*").replace("\0", "*") for part in parts]


def _after(prefix: str, pattern: str) -> list[str]:
    """Give the patterns that a name must match for `prefix + name` to match `pattern`."""
    rests = {re.sub(r"\*+", "*", pattern[:500])}
    for letter in map(folded, prefix):
        starred = {rest for rest in rests if rest.startswith("*")}
        rests |= {rest[1:] for rest in starred}
        rests = starred | {rest[1:] for rest in rests if folded(rest[:1]) in (letter, "?")}
    return sorted(filter(None, rests))
