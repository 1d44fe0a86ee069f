"""Reads the fields of one entry, and checks their types."""

import json
import math
import re
from typing import Any

from codemode.mcp.config.errors import Malformed


class Fields:
    """Reads each field of an entry under any of the names that clients give it."""

    def __init__(self, entry: object) -> None:
        if not isinstance(entry, dict):
            raise Malformed('it must be an object with a "command" or a "url"')
        if isinstance(nested := entry.get("command"), dict):  # As Zed once wrote it.
            entry = entry | nested | {"command": nested.get("path")}
        self._entry = {key: value for key, value in entry.items() if value is not None}
        self.unread = dict(self._entry)

    def raw(self, *keys: str) -> Any:
        return self._find(keys)[1]

    def text(self, *keys: str) -> str | None:
        key, value = self._find(keys)
        if value is not None and not isinstance(value, str):
            raise Malformed(f'"{key}" must be a string')
        return value or None

    def flag(self, key: str) -> bool | None:
        value = self.raw(key)
        if value is not None and not isinstance(value, bool):
            raise Malformed(f'"{key}" must be true or false, without quotes')
        return value

    def seconds(self, **units_per_second: int) -> float | None:
        key, value = self._find(tuple(units_per_second))
        if value is None:
            return None
        if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value):
            value = float(value)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise Malformed(f'"{key}" must be a positive number')
        return float(min(value, 10**12) / units_per_second[key])

    def texts(self, *keys: str) -> list[str] | None:
        key, value = self._find(keys)
        if value is None:
            return None
        if not isinstance(value, list):
            raise Malformed(f'"{key}" must be a list of strings, as in ["a", "b"]')
        return [_as_text(item, f'item {at} of "{key}"') for at, item in enumerate(value, start=1)]

    def table(self, *keys: str) -> dict[str, str]:
        key, value = self._find(keys)
        if value is None:
            return {}
        if not isinstance(value, dict):
            raise Malformed(f'"{key}" must map names to strings')
        if any(not name or set(name) & set("=: \0\n") for name in value):
            raise Malformed(f'a name in "{key}" is empty, or holds "=", ":" or a space')
        return {
            name: _as_text(item, f'{name!r} in "{key}"')
            for name, item in value.items()
            if item is not None
        }

    def _find(self, keys: tuple[str, ...]) -> tuple[str, Any]:
        key = next((key for key in keys if key in self._entry), keys[0])
        self.unread.pop(key, None)
        return key, self._entry.get(key)


def _as_text(value: object, place: str) -> str:
    if isinstance(value, int | float):  # People leave the quotes off a port, and off `true`.
        return json.dumps(value)
    if not isinstance(value, str):
        raise Malformed(f"{place} must be a string")
    return value
