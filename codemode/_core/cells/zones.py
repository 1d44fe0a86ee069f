"""Time zone data for workers, which cannot read files."""

import json
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from typing import Any

_DAY = 86_400
_YEARS = range(2, 9999)  # What `datetime` can hold, with a margin for offsets.


def time_zone(name: str) -> bytes:
    """Describe a zone such as `asia/tokyo`, or give its offsets for a year: `Asia/Tokyo@2024`.

    The answer is JSON text, and `null` for a zone or a year that is not known.
    """
    zone, has_year, year = name.partition("@")
    # The name is the cell's, so it is only ever a key, never a path.
    key = _keys().get(zone.lower()) if zone.isascii() else None
    answer: object = None
    if key and not has_year:
        answer = _describe(key)
    elif key and len(year) <= 4 and year.isdecimal() and int(year) in _YEARS:
        answer = _offsets(_rules(key), int(year))
    return json.dumps(answer).encode()


def _describe(key: str) -> dict[str, Any]:
    table = _table()
    identifier, since, offsets = table["zones"][key]
    names = {offset: table["names"][index].split("|") for offset, index in offsets.items()}
    return {"id": identifier, "since": since, "locales": table["locales"], "names": names}


def _offsets(rules: tzinfo, year: int) -> list[tuple[int, int]]:
    """List each offset of a UTC year with the time at which it starts, both in seconds."""

    def offset_at(time: int) -> int:
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=time)
        return int((moment.astimezone(rules).utcoffset() or timedelta()).total_seconds())

    start = int(datetime(year, 1, 1, tzinfo=UTC).timestamp())
    offsets = [(start, offset_at(start))]
    for day in range(start, start + 366 * _DAY, _DAY):
        before, after, old = day, day + _DAY, offsets[-1][1]
        if offset_at(after) != old:
            while after - before > 1:
                middle = (before + after) // 2
                before, after = (middle, after) if offset_at(middle) == old else (before, middle)
            offsets.append((after, offset_at(after)))
    return offsets


@cache
def _rules(key: str) -> tzinfo:
    """Read from `tzdata`, not the system, so that every machine gives one answer."""
    from importlib.resources import files  # Slow to load, and few cells name a zone.
    from zoneinfo import ZoneInfo

    with files("tzdata").joinpath(f"zoneinfo/{key}").open("rb") as file:
        return ZoneInfo.from_file(file)


@cache
def _table() -> Any:
    from importlib.resources import files

    return json.loads(files(__package__).joinpath("zone_names.json").read_bytes())


@cache
def _keys() -> dict[str, str]:
    return {key.lower(): key for key in _table()["zones"]}
