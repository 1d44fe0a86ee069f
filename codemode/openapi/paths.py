"""Path templates, in the spellings that routers leave in their documents."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple
from urllib.parse import unquote

from codemode._core.tools.tool import InvalidArguments

SLOT = re.compile(r"\{([^{}]+)\}")

# `{id}` with whatever the router adds, Flask's `<int:id>`, and Express's `:id` or `:id(\d+)`.
_SPELLINGS = re.compile(
    r"\{(?P<braced>(?:[^{}]|\{[^{}]*+\})++)\}"
    r"|<(?:(?P<converter>\w+):)?(?P<angled>\w+)>"
    r"|(?<=[/.-]):(?P<colon>\w+)(?:\([^()]*+\))?(?:\?(?=/|$))?"
)
_PLAIN = re.compile(r"/(?:[\w/.-]|\{\w+\})*+")
_BRACED = re.compile(r"(?P<before>\+|\*{0,2})(?P<name>.+?)(?P<after>[+*?]?)(?P<rule>[:=].*)?")
_SPANNING_RULE = re.compile(r":(path|\.[*+]\??)|=.*(/|\*\*).*")


class Template(NamedTuple):
    path: str
    """With each slot as `{name}`."""
    query: str
    spanning: dict[str, str | None]
    """The slots whose slashes are the path's own, each with its pattern if it has one."""


def read_template(route: str, declared: Collection[str]) -> Template:
    """Read a route. `declared` has the names of the operation's path parameters."""
    spanning: dict[str, str | None] = {}
    if _PLAIN.fullmatch(route):
        return Template(route, "", spanning)

    def plain(match: re.Match[str]) -> str:
        if not (parts := _BRACED.fullmatch(match["braced"] or "")):
            name = match["angled"] or match["colon"]
            if match["converter"] == "path":
                spanning[name] = None
            return f"{{{name}}}" if name in declared else match[0]  # As in `/text/:analyze`.
        is_literal = match["braced"] in declared and "{" not in match["braced"]
        name, rule = match["braced"] if is_literal else parts["name"], parts["rule"] or ""
        if parts["before"] or parts["after"] in ("+", "*") or _SPANNING_RULE.fullmatch(rule):
            spanning[name] = _glob_pattern(rule[1:]) if rule.startswith("=") else None
        return f"{{{name}}}"

    # Authors add a fragment to tell apart operations that share a path.
    template = _SPELLINGS.sub(plain, "/" + route.removeprefix("/")).partition("#")[0]
    path, _, query = template.partition("?")
    return Template(path, query, spanning)


def _glob_pattern(glob: str) -> str | None:
    """Turn Google's `shelves/*` into a regular expression."""
    wildcards = {"*": "[^/]+", "**": ".+"}
    segments = (wildcards.get(each) or each.replace(".", r"\.") for each in glob.split("/"))
    return None if glob == "**" else f"^{'/'.join(segments)}$"


def check_path(path: str, template: str, others: Iterable[str]) -> None:
    """Refuse a path that leads elsewhere, even once a server has undone its escapes."""
    plain = unquote(path)
    if {".", ".."} & set(re.split(r"[/\\;]", plain)):
        raise InvalidArguments(f"the path {plain!r:.200} would have a `.` or `..` segment")
    if plain.count("/") > template.count("/"):
        for other in others:
            if other != template and matches(other, plain):
                raise InvalidArguments(f"a value holds `/`, which would lead to {other}")


def matches(template: str, path: str) -> bool:
    slots, segments = template.rstrip("/").split("/"), path.rstrip("/").split("/")
    return len(slots) == len(segments) and all(map(_fits, slots, segments))


def _fits(slot: str, segment: str) -> bool:
    if "{" not in slot:
        return slot == segment
    return segment.startswith(slot.partition("{")[0]) and segment.endswith(slot.rpartition("}")[2])
