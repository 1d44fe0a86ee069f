"""Which of a cell's strings came from outside as amounts. guest/amounts.js asks."""

import json
import re
from collections.abc import Callable

_MAX_UNREAD_BYTES = 4 << 20
_MAX_AMOUNTS = 200_000
_FIGURE = re.compile(rb'(?:"([^"]{1,100})":)?"(-?(?:0|[1-9]\d{0,49})(\.\d{1,50})?)"(?!:)')


class Amounts:
    """A string of digits is one if it has a decimal point, or its field is declared a decimal."""

    def __init__(self, ask_fields: Callable[[], bytes], *, is_watching: bool) -> None:
        self._ask_fields, self.is_watching = ask_fields, is_watching
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._known: set[bytes] = set()

    def note(self, wire: bytes) -> None:
        """It is read only when that is needed, since most cells never ask."""
        if self.is_watching and len(self._known) <= _MAX_AMOUNTS:
            self._unread.append(wire)
            self._unread_bytes += len(wire)
            if self._unread_bytes > _MAX_UNREAD_BYTES:
                self._read()

    def has(self, text: str) -> bool:
        """Past so many, no more are noted, and any figure is taken for one."""
        if self._unread:
            self._read()
        return text.encode() in self._known or len(self._known) > _MAX_AMOUNTS

    def _read(self) -> None:
        found = {match for wire in self._unread for match in _FIGURE.findall(wire)}
        self._unread, self._unread_bytes = [], 0
        fields = {field.encode() for field in json.loads(self._ask_fields())} if found else set()
        for field, figure, fraction in found:
            if fraction or field in fields or b"*" in fields:
                self._known.add(figure)
