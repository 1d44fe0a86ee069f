"""Values on their way into and out of a cell.

*Plain* data is JSON's, plus `bytes`, integers of any size, NaN and the infinities.
On the wire, what JSON lacks travels as a string that starts with NUL and a letter.
guest/values.js does the same in the cell.
"""

import base64
import dataclasses
import enum
import itertools
import json
import marshal
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any, NoReturn

import anyio
import pydantic_core

from codemode._core.errors import CodemodeError
from codemode._core.sandbox.protocol import has_tag
from codemode._core.tools import amounts, tables
from codemode._core.util import steps
from codemode._core.util.long_json import footprint, read_in_pieces
from codemode._core.util.steps import in_steps, offload, step, stepwise

MAX_DEPTH = 200
MAX_LAZY_ITEMS = 1_000_000
SMALL_VALUES = 5000
SMALL_DEPTH = 16
MAX_SAFE_INTEGER = 2**53 - 1

_MAX_FLAT_FIELDS, _MAX_FLAT_LENGTH = 32, 2000
_MAX_RESULT_AT_ONCE = 2 << 20
_MAX_FOOTPRINT_AT_ONCE = 4 << 20
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * len(str(MAX_SAFE_INTEGER))
_LONG_INTEGERS = [before + _LONG_NUMBER for before in (b":", b",", b"[", b"-")]
_FOR_ORM_OBJECTS = ". The tool needs a return type that is a pydantic model with from_attributes"
_FROM_TAG: dict[str, Callable[[str], Any]] = {
    "b": base64.b64decode,
    "n": partial(int, base=16),
    "f": float,
}
_LEAVES = frozenset({str, int, float, bool, type(None), date, datetime})
_SURROGATE = re.compile("[\ud800-\udfff]")


class Unserialisable(CodemodeError, ValueError):
    pass


class TooLarge(Exception):
    """A value would take more of the host's memory than its cell has left."""


@dataclasses.dataclass(frozen=True, slots=True)
class Encoded:
    """A result that was encoded as it was read."""

    plain: Any
    wire: bytes


def well_formed(text: str) -> str:
    """Replace lone surrogates, which no encoder downstream would accept."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def to_plain(value: Any) -> Any:
    """Copy a handler's result as plain data."""
    return _Copier().copy(value)


async def copied(plain: Any) -> Any:
    size = size_of(plain)
    return await offload(partial(_Copier(has_steps=size > 0).copy, plain), size)


def to_arguments(value: Any, *, has_steps: bool = False) -> tuple[Any, bool, bool, bool]:
    """Copy arguments as plain data, refusing NaN. Also say if they hold bytes, big integers
    and big floats.
    """
    copier = _Copier(refuse_nan=True, has_steps=has_steps)
    return copier.copy(value), copier.saw_bytes, copier.saw_big_integer, copier.saw_big_float


def is_flat(value: Any) -> bool:
    """Whether it is the usual kind of arguments: a few short scalars that need no conversion."""
    if type(value) is not dict or len(value) > _MAX_FLAT_FIELDS:
        return False
    for key, item in value.items():
        kind = type(item)
        if kind is str:
            is_plain = len(item) <= _MAX_FLAT_LENGTH and item.isascii()
        elif kind is int or kind is float:
            is_plain = -MAX_SAFE_INTEGER <= item <= MAX_SAFE_INTEGER
        else:
            is_plain = item is None or kind is bool
        if not (is_plain and type(key) is str and key.isascii()):
            return False
    return True


def is_small(plain: Any) -> bool:
    """Whether linear work on it is brief enough for the event loop. Finding out always is."""
    room, level = SMALL_VALUES, [plain]
    for _ in range(SMALL_DEPTH):
        deeper: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is str or kind is bytes:
                room -= len(value) >> 4
            elif kind is dict or kind is list:
                if (room := room - len(value)) < 0:
                    return False
                deeper += value.values() if kind is dict else value
            elif kind is int:
                room -= value.bit_length() >> 6
        if not deeper:
            return room >= 0
        level = deeper
    return False


def size_of(plain: Any) -> float:
    """For `offload`. It does not go through a large value."""
    return 0 if is_small(plain) else math.inf


def walk(plain: Any) -> Iterator[Any]:
    """A value, and every value in it."""
    pending = [plain]
    while pending:
        yield (value := pending.pop())
        if type(value) in (dict, list):
            pending += stepwise(value.values() if type(value) is dict else value)


def encode(value: Any) -> tuple[Any, bytes]:
    """Give a plain copy of `value`, and its wire form."""
    forms = _as_json(value) if type(value) in (dict, list) else None
    return (forms and _read_back(value, forms[0], _parse)) or _encode_by_copying(value)


def wire_text(value: Any) -> str:
    """Give the wire form as a string, to go inside other JSON."""
    return encode(value)[1].decode()


def wire_of(value: Any) -> bytes:
    """Inside `in_steps`, a large value is written in steps."""
    step()
    return (encode(value) if is_small(value) else _encode_by_copying(value, has_steps=True))[1]


def encode_json(value: Any) -> tuple[Any, bytes]:
    """Like `encode`, for a value that nobody else holds and that has only JSON's types."""
    with suppress(ValueError):  # A lone surrogate.
        if not has_tag(wire := pydantic_core.to_json(value)):
            return value, wire
    return encode(value)


def encode_simple(value: Any) -> tuple[Any, bytes] | None:
    """What `encode` gives for the usual results that need no conversion, else `None`."""
    kind = type(value)
    if kind is int:
        return (value, b"%d" % value) if -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER else None
    if kind is str:
        is_plain = value.isascii() and not value.startswith("\0")
        return (value, pydantic_core.to_json(value)) if is_plain else None
    is_simple = value is None or kind is bool or is_flat(value)
    if not is_simple or has_tag(wire := pydantic_core.to_json(value)):
        return None
    return dict(value) if kind is dict else value, wire


async def encode_result(value: Any) -> tuple[Any, bytes]:
    """Like `encode`, but much JSON data is read back in steps. It is still taken as it is now."""
    if type(value) is Encoded:
        return value.plain, value.wire
    if type(value) not in (dict, list) or not (forms := _as_json(value)):
        return _encode_by_copying(value)
    wire, snapshot = forms
    if len(wire) <= _MAX_RESULT_AT_ONCE:
        return _read_back(value, wire, _parse) or _encode_by_copying(value)
    in_pieces = partial(read_in_pieces, parse=_parse, max_depth=MAX_DEPTH)
    with anyio.CancelScope(shield=True):  # The tool has run, so its result must be recorded.
        return await in_steps(
            lambda: (
                _read_back(value, wire, in_pieces)
                or _encode_by_copying(marshal.loads(snapshot), has_steps=True)
            )
        )
    raise AssertionError("a shield lets no cancellation in")


def _as_json(value: Any) -> tuple[bytes, bytes] | None:
    """The JSON of a dict or list of built-in values, and its `marshal` form."""
    try:
        snapshot = marshal.dumps(value)  # It refuses iterators and models, which are read once.
        return pydantic_core.to_json(value), snapshot
    except ValueError:
        return None


def _read_back(value: Any, wire: bytes, parse: Callable[[bytes], Any]) -> tuple[Any, bytes] | None:
    """Data that comes back from JSON unchanged is copied that way, three times as fast."""
    try:
        plain = parse(wire)
    except ValueError:
        return None
    digits = wire.translate(_DIGITS_AS_ZEROS)
    has_big_integer = digits.find(_LONG_NUMBER) >= 0 and any(n in digits for n in _LONG_INTEGERS)
    step()
    return (plain, wire) if not (has_big_integer or has_tag(wire)) and plain == value else None


def _parse(wire: bytes) -> Any:
    # The parser takes one more level than MAX_DEPTH.
    (plain,) = pydantic_core.from_json(b"[%b]" % wire, allow_inf_nan=False)
    return plain


def _encode_by_copying(value: Any, *, has_steps: bool = False) -> tuple[Any, bytes]:
    copier = _Copier(has_steps=has_steps)
    plain = copier.copy(value)
    if not (copier.saw_bytes or copier.saw_big_integer or copier.saw_big_float):
        wire = pydantic_core.to_json(plain)
        if not has_tag(wire):
            return plain, wire
    return plain, pydantic_core.to_json(map_leaves(plain, _tag))


def decode(wire: bytes) -> Any:
    try:
        value = pydantic_core.from_json(wire, allow_inf_nan=False)
    except ValueError:
        try:
            value = to_plain(json.loads(wire))  # This parser reads lone surrogates.
        except (ValueError, RecursionError) as error:
            raise Unserialisable(f"it is no JSON, or nested over {MAX_DEPTH} deep") from error
    if has_tag(wire) or wire.translate(_DIGITS_AS_ZEROS).find(_LONG_NUMBER) >= 0:
        try:
            return map_leaves(value, _untag)
        except (ValueError, OverflowError) as error:
            raise Unserialisable("it holds a malformed tag or number") from error
    return value


def is_plain_json(wire: bytes) -> bool:
    """Whether it surely holds no tag, and no number past 2^53."""
    digits = wire.translate(_DIGITS_AS_ZEROS)
    return not has_tag(wire) and digits.find(_LONG_NUMBER) < 0 and digits.find(b"0e+") < 0


def is_small_json(wire: bytes) -> bool:
    """Whether it surely `is_small`, which is much slower to ask."""
    return len(wire) <= SMALL_VALUES and wire.count(b"{") + wire.count(b"[") < SMALL_DEPTH


def copy_of(wire: bytes) -> Any:
    """Decode plain JSON that was decoded before. Much of it must be inside `in_steps`."""
    if len(wire) <= _MAX_RESULT_AT_ONCE:
        return decode(wire)
    return read_in_pieces(wire, decode, MAX_DEPTH)


async def decode_within(wire: bytes, room: int) -> tuple[Any, int]:
    """Decode what a cell has sent, unless its footprint is over `room`. Also give the footprint."""
    if len(wire) < steps.LARGE_BYTES:
        return decode_at_once(wire, room)
    with anyio.CancelScope(shield=True):  # The cell's later messages make no sense without it.
        return await in_steps(lambda: decode_at_once(wire, room))
    raise AssertionError("a shield lets no cancellation in")


def decode_at_once(wire: bytes, room: int) -> tuple[Any, int]:
    if (size := footprint(wire)) > room:
        raise TooLarge
    if size - len(wire) <= _MAX_FOOTPRINT_AT_ONCE:
        return decode(wire), size
    try:
        return read_in_pieces(wire, decode, MAX_DEPTH), size
    except ValueError as error:
        raise Unserialisable(f"it is no JSON, or nested over {MAX_DEPTH} deep") from error


def to_json_data(plain: Any) -> Any:
    """For readers that have only JSON: bytes as base64, and NaN or an infinity as its name."""
    return map_leaves(plain, _as_json_leaf)


def _as_json_leaf(leaf: Any) -> Any:
    if type(leaf) is float and not math.isfinite(leaf):
        return json.dumps(leaf)
    return _base64(leaf) if type(leaf) is bytes else leaf


def map_bytes(plain: Any, change: Callable[[bytes], Any]) -> Any:
    return map_leaves(plain, lambda leaf: change(leaf) if type(leaf) is bytes else leaf)


def map_leaves(plain: Any, change: Callable[[Any], Any]) -> Any:
    if type(plain) is dict:
        return {key: map_leaves(item, change) for key, item in stepwise(plain.items())}
    if type(plain) is list:
        return [map_leaves(item, change) for item in stepwise(plain)]
    return change(plain)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _tag(leaf: Any) -> Any:
    if type(leaf) is bytes:
        return "\0b" + _base64(leaf)
    if type(leaf) is int and abs(leaf) > MAX_SAFE_INTEGER:
        return f"\0n{leaf:x}"
    if type(leaf) is float and not math.isfinite(leaf):
        return "\0f" + json.dumps(leaf)
    return "\0s" + leaf if type(leaf) is str and leaf.startswith("\0") else leaf


def _untag(leaf: Any) -> Any:
    if type(leaf) is int and abs(leaf) > MAX_SAFE_INTEGER:
        return float(leaf)  # An exact one would have come as a BigInt.
    if type(leaf) is not str or not leaf.startswith("\0"):
        return leaf
    letter, text = leaf[1:2], leaf[2:]
    return _FROM_TAG.get(letter, str)(text)


class _Copier:
    def __init__(self, *, refuse_nan: bool = False, has_steps: bool = False) -> None:
        self._refuse_nan, self._has_steps = refuse_nan, has_steps
        self.saw_bytes = self.saw_big_integer = self.saw_big_float = False

    def copy(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else well_formed(value)
        if kind is int:
            if not -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER:
                self.saw_big_integer = True
            return value
        if kind is float:
            return value if -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER else self._big(value)
        if value is None or kind is bool:
            return value
        if kind is bytes:
            self.saw_bytes = True
            return value
        if depth >= MAX_DEPTH:
            raise Unserialisable(f"it contains itself, or is nested over {MAX_DEPTH} deep")
        copy, deeper = self.copy, depth + 1
        if kind is dict:
            items = stepwise(value.items()) if self._has_steps and len(value) > 8 else value.items()
            fields = {
                key if type(key) is str and key.isascii() else _key(key): copy(item, deeper)
                for key, item in items
            }
            return fields if len(fields) == len(value) else refuse_colliding_keys(value)
        if kind is list:
            return [copy(item, deeper) for item in (stepwise(value) if self._has_steps else value)]
        if isinstance(value, Iterator | range) and not tables.is_table(value):
            # Each is copied as it comes, since a generator may change an item after yielding it.
            lazy = [copy(item, deeper) for item in itertools.islice(value, MAX_LAZY_ITEMS + 1)]
            if len(lazy) > MAX_LAZY_ITEMS:
                raise Unserialisable(f"an iterator or range has over {MAX_LAZY_ITEMS:,} items")
            return lazy
        return copy(simpler(value), depth)

    def _big(self, number: float) -> float:
        if self._refuse_nan and not math.isfinite(number):
            raise Unserialisable(f"{json.dumps(number)} is no JSON value")
        self.saw_big_float = True
        return number


def refuse_colliding_keys(keys: Iterable[Any]) -> NoReturn:
    ((text, _),) = Counter(map(_key, keys)).most_common(1)
    raise Unserialisable(f"two keys of a dict would both be {text[:100]!r}")


def _key(key: Any) -> str:
    plain = to_plain(key)
    if isinstance(plain, dict | list | bytes):
        raise Unserialisable(f"a key of type {type(key).__name__} has no JSON form")
    return plain if isinstance(plain, str) else json.dumps(plain)


def simpler(value: Any) -> Any:
    """Take one step from a rich Python value toward plain data."""
    if type(value) is tuple:
        return list(value)
    if type(value) is Decimal:
        amounts.note(value)
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if hasattr(type(value), "__pydantic_serializer__"):
        return dump_with(value.__pydantic_serializer__, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if tables.is_table(value):
        return [row for batch in as_table(value).batches() for row in batch.rows]
    if tables.is_theirs(value) and (built_in := tables.simpler(value)) is not value:
        return built_in
    if isinstance(value, Mapping) or _has_methods(value, "keys", "__getitem__"):  # Database rows.
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView):
        return list(value)
    if _has_methods(value, "tolist"):  # Arrays, and NumPy's scalars.
        if type(value).__module__ == "numpy" and value.dtype.str.endswith("[ns]"):
            value = value.astype(f"{value.dtype.kind}8[us]")  # Or times would be bare integers.
        return value.tolist()
    try:
        return pydantic_core.to_jsonable_python(value)  # Dates, decimals, paths, UUIDs...
    except pydantic_core.PydanticSerializationError as error:
        advice = _FOR_ORM_OBJECTS if hasattr(value, "__mapper__") else ""
        raise Unserialisable(
            f"a value of type {type(value).__name__} has no JSON form{advice}"
        ) from error


def as_table(value: Any) -> tables.Table:
    table = tables.Table(value, max_computed_rows=MAX_LAZY_ITEMS + 1)
    if tables.is_query(value) and len(table) > MAX_LAZY_ITEMS:
        raise Unserialisable(f"a lazy table has over {MAX_LAZY_ITEMS:,} rows")
    return table


def _has_methods(value: Any, *names: str) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in names)


def dump_with(serialiser: pydantic_core.SchemaSerializer, model: Any) -> Any:
    """JSON mode runs all the serialisers, but turns bytes into text, and fails on a table."""
    dump = serialiser.to_python
    try:
        fields = dump(model, by_alias=True, warnings=False)
        if _holds_bytes_or_table(fields):
            return fields
        return dump(model, mode="json", by_alias=True, warnings=False)
    except ValueError as error:
        raise Unserialisable(f"a field of {type(model).__name__} has no JSON form") from error


def _holds_bytes_or_table(value: Any) -> bool:
    if type(value) is Decimal:
        amounts.note(value)
        return False
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple, set, frozenset)):
        return isinstance(value, (bytes, bytearray)) or tables.is_table(value)
    for item in value:  # noqa: SIM110  (a generator for each row would double the cost)
        if type(item) not in _LEAVES and _holds_bytes_or_table(item):
            return True
    return False
