"""The patterns by which a host picks tools, such as `git__*`."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from codemode._core.catalog.names import alias_of
from codemode._core.tools.tool import Tool


def matching(patterns: Iterable[str], *names: str) -> list[str]:
    """Those that match any name, as its source spells it (`get-sum`) or a cell does (`get_sum`)."""
    spellings = {*names, *map(alias_of, names)}
    return [each for each in patterns if any(fnmatchcase(name, each) for name in spellings)]


def restricting(patterns: Iterable[str], *names: str) -> list[str]:
    """Those that match any name, however it is spelt. A rule that restricts must not miss.

    Case and separators do not count. A pattern may leave out the server, or begin with the `mcp__`
    that clients put before it.
    """
    if not (patterns := list(patterns)):
        return []
    spellings = {*names, *(name.partition("__")[2] or name for name in names)}
    joined = [name.replace("__", "_", 1) for name in names if "__" in name]  # As `git/log` folds.
    spellings |= {prefix + name for name in joined for prefix in ("", "mcp_")}
    spellings = {each for name in spellings for each in (*_readings(name), folded(alias_of(name)))}
    exact = matching(patterns, *names)
    return [
        each
        for each in patterns
        if each in exact
        or any(fnmatchcase(n, p.removeprefix("mcp__")) for p in _readings(each) for n in spellings)
    ]


@lru_cache(1 << 14)
def _readings(name: str) -> tuple[str, ...]:
    """Folded, and also with `dropTable` as two words."""
    return tuple({folded(name), folded(re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name))})


@lru_cache(1 << 14)
def folded(pattern: str) -> str:
    """In lower case, with `_` for each separator. Wildcards stay."""
    return re.sub(r"(\[.+?\])|[^\w*?]", lambda found: found[1] or "_", pattern.lower())


class ToolPatterns:
    """A provider's `include`, `exclude` and `overrides`. A tool may go by several names."""

    def __init__(
        self,
        include: Iterable[str] | None,
        exclude: Iterable[str] | None,
        overrides: Mapping[str, Mapping[str, Any]] | None,
    ) -> None:
        if isinstance(include, str) or isinstance(exclude, str):
            raise TypeError("include and exclude take lists of patterns, not one string.")
        self._include = None if include is None else tuple(include)
        self._exclude = tuple(exclude or ())
        self._overrides = {pattern: dict(options) for pattern, options in (overrides or {}).items()}
        for pattern, options in self._overrides.items():
            Tool(pattern, "", True, print, **options)  # Refuses a bad option now.

    @property
    def approval_rules(self) -> list[object]:
        return list(filter(callable, (each.get("approval") for each in self._overrides.values())))

    def offers(self, *names: str) -> bool:
        is_included = self._include is None or bool(matching(self._include, *names))
        return is_included and not restricting(self._exclude, *names)

    def options(self, *names: str) -> dict[str, Any]:
        """Keyword options of `Tool`. Later patterns win."""
        found: dict[str, Any] = {}
        for pattern, options in self._overrides.items():
            if matching([pattern], *names):
                found |= options
            elif options.get("approval") and restricting([pattern], *names):
                found["approval"] = options["approval"]
        return found

    def unused(self, *names: str) -> list[str]:
        """Those that match none of these names."""
        patterns = {*(self._include or ()), *self._exclude, *self._overrides}
        asking = [each for each, options in self._overrides.items() if options.get("approval")]
        used = matching(patterns, *names) + restricting([*self._exclude, *asking], *names)
        return sorted(patterns.difference(used))
