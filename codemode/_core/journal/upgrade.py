"""Reads the entries that earlier releases wrote as today's. No other file knows of them.

A cell keeps the dialect that it began in. In dialect 1, a call takes any number of arguments, no
escape is refused, and `recall` and the parsers are no globals. In dialects 1 and 2, there is no
`Decimal`, only a patch is refused for a lost backslash, and `crypto` draws on the seed.
"""

import json
from typing import Any

from codemode._core.tools import values
from codemode._core.tools.defaults import shaped_like

RESULT_FIELDS = {"seconds": 0.0, "trailer": [], "usage": {}, "is_final": False}
"""Those that an older `Result` may lack."""


def upgraded(kind: str, fields: list[Any]) -> list[Any]:
    """Take and give the stored fields of an entry."""
    if kind == "Begun":
        version, exec_id, source, seed, is_direct, keeps, key, dialect, secret = [
            *fields,
            *[0] * 4,
        ][:9]
        # Before format 3, the ids of calls began with the exec's, and the version was the dialect.
        return [
            version,
            exec_id,
            source,
            seed,
            is_direct,
            bool(keeps),
            key or exec_id,
            dialect or version,
            secret or "",
        ]
    if kind == "Asked" and not any(fields[6:]):
        call, id, tool, input, meaning, expires_at = fields[:6]
        # Format 1 had a digest in place of the meaning. Format 2 had defaults only in the meaning.
        meaning = meaning if meaning.startswith("{") else ""
        by_path = json.loads(meaning)["defaults"] if meaning else {}
        defaults = _defaults_in(json.loads(input), "", by_path)
        wire = values.encode(defaults)[1].decode()
        return [call, id, tool, input, meaning, expires_at, wire, "", "", 0.0]
    return fields


def _defaults_in(value: Any, path: str, by_path: dict[str, list[str]]) -> Any:
    if isinstance(value, list):
        items = {at: _defaults_in(item, f"{path}[]", by_path) for at, item in enumerate(value)}
        return shaped_like(value, {at: inner for at, inner in items.items() if inner})
    if not isinstance(value, dict):
        return {}
    own = {
        name: json.loads(texts[0])
        for place, texts in by_path.items()
        if place == f"{path}.{(name := place.rpartition('.')[2])}" and name not in value
    }
    found = {key: _defaults_in(item, f"{path}.{key}", by_path) for key, item in value.items()}
    return own | {key: inner for key, inner in found.items() if inner}
