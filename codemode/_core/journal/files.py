"""A journal as a file that a person can read: JSON Lines, one entry to a line. A stored format."""

import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from codemode._core.journal import entries
from codemode._core.storage.base import StorageError

# What editors and `jq` put between entries: comments, a Markdown fence, an array's punctuation.
_BETWEEN = re.compile(r"(?:[\s,\[\]]++|(?:#|//|```).*+)*+")
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "a string",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def to_text(journal: Iterable[entries.Entry]) -> str:
    lines = []
    for entry in journal:
        fields = {"entry": type(entry).__name__, **entry._asdict()}
        for name in [name for name, value in fields.items() if isinstance(value, bytes)]:
            if wire := fields.pop(name):  # `undefined` is left out.
                fields[name] = json.loads(wire)
        lines.append(json.dumps(fields, ensure_ascii=False) + "\n")
    return "".join(lines).encode(errors="backslashreplace").decode()


def from_text(text: str, name: str) -> list[entries.Entry]:
    """Entries may be spread over lines, or gathered in an array."""
    journal: list[entries.Entry] = []
    decode, end = json.JSONDecoder(parse_constant=_refuse).raw_decode, 0
    while (gap := _BETWEEN.match(text, end)) and (start := gap.end()) < len(text):
        try:
            fields, end = decode(text, start)
            journal.append(entries.parse_line(_stored_form(fields), name))
        except json.JSONDecodeError as error:
            raise StorageError(f"{name}, line {error.lineno}: bad JSON: {error.msg}.") from error
        except (*entries.MALFORMED, OverflowError) as error:
            line = text.count("\n", 0, start) + 1
            raise StorageError(f"{name}, line {line}: {error}.") from error
    if not journal or not isinstance(journal[0], entries.Begun):
        raise StorageError(f"{name} does not begin a journal. Write it with Session.journal.")
    return journal


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON value")


def _stored_form(fields: Any) -> str:
    given = fields.get("entry") if isinstance(fields, dict) else None
    if not isinstance(given, str) or given not in entries.KINDS:
        raise ValueError(f'"entry" is {given!r:.40}, and must be one of {", ".join(entries.KINDS)}')
    kind, types = entries.KINDS[given]
    values: list[Any] = [given]
    for name, field_type in zip(kind._fields, types, strict=True):
        value = fields.get(name, kind._field_defaults.get(name))
        if name == "version" and isinstance(value, int) and value > entries.VERSION:
            return json.dumps([given, value])  # Its other fields may differ.
        if field_type is bytes:
            value = json.dumps(value) if name in fields else ""
        elif (
            field_type in (int, float)
            and type(value) in (int, float)
            and value == field_type(value)
        ):
            value = field_type(value)
        elif type(value) is not field_type:
            raise ValueError(f'"{name}" must be {_TYPE_NAMES[field_type]}')
        values.append(value)
    return json.dumps(values)
