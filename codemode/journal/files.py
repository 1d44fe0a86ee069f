"""A journal as a file that a person can read: JSON Lines, one entry to a line. A stored format."""

import json
from collections.abc import Iterable
from typing import Any

from codemode.journal import entries
from codemode.storage.base import StorageError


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
    """Blank lines and comments are passed over."""
    journal: list[entries.Entry] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                journal.append(entries.parse_line(_stored_form(json.loads(line)), name))
            except entries.MALFORMED as error:
                raise StorageError(f"{name}, line {number}: that is no journal entry.") from error
    return journal


def _stored_form(fields: dict[str, Any]) -> str:
    kind, types = entries.KINDS[fields["entry"]]
    values = [kind.__name__]
    for name, field_type in zip(kind._fields, types, strict=True):
        if field_type is bytes:
            values.append(json.dumps(fields[name]) if name in fields else "")
        else:
            values.append(float(fields[name]) if field_type is float else fields[name])
    return json.dumps(values)
