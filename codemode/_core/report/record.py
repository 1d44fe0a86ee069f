"""What later cells can `recall()` of a cell: its value, output and calls, before any cut."""

from collections.abc import Sequence
from typing import NamedTuple

from codemode._core.limits import Limits
from codemode._core.tools import values
from codemode._core.tools.call import ToolCall

_CALL_BYTES = 256  # What Python spends on a call's record, beside its text.


class RecordedCall(NamedTuple):
    """The input and the result are in their wire form, or `None` if they were not kept."""

    name: str
    status: str
    input: bytes | None
    result: bytes | None


class CellRecord(NamedTuple):
    value: bytes | None
    """In its wire form, so it is empty for `undefined`."""
    output: bytes | None
    """UTF-8."""
    calls: Sequence[RecordedCall]

    @property
    def size(self) -> int:
        calls = (
            _CALL_BYTES + len(call.name) + len(call.input or b"") + len(call.result or b"")
            for call in self.calls
        )
        return len(self.value or b"") + len(self.output or b"") + sum(calls)


class Recording:
    """The record of a cell that is running. A part that does not fit is left out whole."""

    def __init__(self, limits: Limits) -> None:
        self._room, self._max_output_bytes = limits.max_recall_bytes, limits.max_value_bytes
        self._value: bytes | None = b""
        self._output: bytearray | None = bytearray()
        self._inputs: list[bytes | None] = []
        self._results: dict[int, bytes | None] = {}

    @property
    def has_output(self) -> bool:
        return self._output is not None

    def has_result(self, number: int) -> bool:
        return self._results.get(number) is not None

    def add_line(self, line: str) -> None:
        if self._output is None:
            return
        data = line.encode()
        if len(data) < min(self._room, self._max_output_bytes - len(self._output)):
            self._room -= len(data) + 1
            self._output += data + b"\n"
        else:
            self._room += len(self._output)
            self._output = None

    def add_value(self, wire: bytes) -> None:
        self._value = self._fitted(wire)

    def add_call(self, call: ToolCall, input: bytes) -> None:
        self._room -= _CALL_BYTES + len(call.name)
        self._inputs.append(self._fitted(input or b"{}"))

    def replace_input(self, number: int, input: bytes) -> None:
        self._inputs[number - 1] = self._fitted(input)

    def add_result(self, number: int, call: ToolCall, reply: bytes) -> None:
        self._results[number] = self._fitted(reply if call.success else _message_of(call))

    def finished(self, calls: Sequence[ToolCall], *, has_value: bool) -> CellRecord:
        recorded = [
            RecordedCall(call.name, call.status, input, self._results.get(number))
            for number, (call, input) in enumerate(zip(calls, self._inputs, strict=True), start=1)
        ]
        output = None if self._output is None else bytes(memoryview(self._output)[:-1])
        return CellRecord(self._value if has_value else b"", output, recorded)

    def release(self) -> None:
        """Remember only which parts were kept, since an unread result may be held for long."""
        self._value, self._inputs = b"", []
        self._output = self._output and bytearray()
        self._results = {number: wire and b"" for number, wire in self._results.items()}

    def _fitted(self, wire: bytes) -> bytes | None:
        if wire and len(wire) > self._room:
            return None
        self._room -= len(wire)
        return wire


def _message_of(call: ToolCall) -> bytes:
    return values.encode(str(call.output))[1]
