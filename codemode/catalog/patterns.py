"""The patterns by which a host picks tools, such as `git__*`."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from codemode.catalog.names import alias_of
from codemode.tools.tool import Tool


def matching(patterns: Iterable[str], *names: str) -> list[str]:
    """Those that match any name, as its source spells it (`get-sum`) or a cell does (`get_sum`)."""
    spellings = {*names, *map(alias_of, names)}
    return [each for each in patterns if any(fnmatchcase(name, each) for name in spellings)]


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

    def offers(self, *names: str) -> bool:
        is_included = self._include is None or bool(matching(self._include, *names))
        return is_included and not matching(self._exclude, *names)

    def options(self, *names: str) -> dict[str, Any]:
        """Keyword options of `Tool`. Later patterns win."""
        applying = (self._overrides[pattern] for pattern in matching(self._overrides, *names))
        return {key: value for each in applying for key, value in each.items()}

    def unused(self, *names: str) -> list[str]:
        """Those that match none of these names."""
        patterns = {*(self._include or ()), *self._exclude, *self._overrides}
        return sorted(patterns.difference(matching(patterns, *names)))
