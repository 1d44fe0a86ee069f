"""Reads what a handler returned, while its call still has its thread, its timeout and its lock."""

import inspect
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import aclosing, closing, nullcontext
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from codemode._core.tools import tables, values
from codemode._core.tools.tool import Tool, ToolError
from codemode._core.tools.values import MAX_LAZY_ITEMS, Encoded, Unserialisable
from codemode._core.util.steps import in_steps, run_in_steps, step

_BUILT_IN = frozenset({str, int, float, bool, type(None), bytes, list, dict})
_MAX_FIELDS_SEARCHED = 32
_TIME_SLICE = 0.003
_MAX_ARGUMENTS_NAMED = 8
_NARROWING = re.compile("limit|page|offset|cursor|max|top|count|size|field|column", re.IGNORECASE)


class ResultTooLarge(ToolError):
    def __init__(self, name: str, tool: Tool | None, limit: int, size: str, fits: str = "") -> None:
        super().__init__(
            f"{name} ran, but its result{size} is over max_value_bytes ({limit:,}).{fits} "
            + _how_to_ask_for_less(tool),
            fatal=True,
        )

    @staticmethod
    def of(name: str, tool: Tool | None, limit: int, plain: Any, size: int) -> "ResultTooLarge":
        fits = _what_fits(len(plain) * limit // size, len(plain)) if type(plain) is list else ""
        return ResultTooLarge(name, tool, limit, f" of {size:,} bytes", fits)


def _what_fits(count: int, total: int | None) -> str:
    return f" About {count:,} {f'of its {total:,} ' if total else ''}items would fit."


def _how_to_ask_for_less(tool: Tool | None) -> str:
    schema = tool.input_schema if tool else None
    fields = schema.get("properties") if isinstance(schema, Mapping) else None
    if not isinstance(fields, Mapping):
        return "Ask it for less."
    if not fields:
        return "It has no argument with which to ask for less, so look for a narrower tool."
    names = sorted(map(str, fields), key=lambda name: not _NARROWING.search(name))
    listed = ", ".join(name[:64] for name in names[:_MAX_ARGUMENTS_NAMED])
    return f"Ask it for less at a time, by its arguments: {listed}."


def cannot_be_serialised(name: str, error: Unserialisable) -> ToolError:
    return ToolError(f"{name} ran, but its result cannot be serialised: {error}")


class ResultReader:
    """Collects a table or an iterator, whether it is the result or a field of it."""

    def __init__(self, tool: Tool, limit: int) -> None:
        self._tool, self._limit = tool, limit
        self._is_abandoned = False

    def abandon(self) -> None:
        """A thread that is still reading stops at the next item, and so gives up its lock."""
        self._is_abandoned = True

    def read_in_thread(self, output: Any) -> Any:
        """What only the event loop can read is left for `read`, as `is_for_loop` tells."""
        if is_for_loop(output):
            return output
        try:
            return run_in_steps(partial(self._read, output), lambda: self._is_abandoned)
        except Unserialisable as error:
            raise cannot_be_serialised(self._tool.name, error) from error

    async def read(self, output: Any) -> Any:
        if _is_iterator(output, AsyncIterator | Iterator):
            return await self._collect_on_loop(output)
        if found := list(filter(tables.is_table, _lazy_parts(output))):
            # The tool has run, so its result must be recorded, unless the work is yet to come.
            with anyio.CancelScope(shield=not any(map(tables.is_query, found))):
                return await in_steps(partial(self._read, output))
        return self._read(output)

    def _read(self, output: Any) -> Any:
        if _is_lazy(output):
            return self._collect(output, self._tool._as_declared)
        output = self._tool._as_declared(output)
        return self._collect_fields(output) if _lazy_parts(output) else output

    def _collect_fields(self, output: dict[Any, Any]) -> Encoded:
        plain: dict[str, Any] = {}
        wires = []
        for key, value in output.items():
            field, wire = values.encode({key: None if _is_lazy(value) else value})
            if _is_lazy(value):
                array = self._collect(value, lambda items: items)
                field = dict.fromkeys(field, array.plain)
                wire = b"%b%b}" % (wire.removesuffix(b"null}"), array.wire)
            plain |= field
            wires.append(wire[1:-1])
        if len(plain) < len(output):
            values.refuse_colliding_keys(output)
        return Encoded(plain, b"{%b}" % b",".join(wires))

    def _collect(self, source: Any, as_declared: Callable[[list[Any]], Any]) -> Encoded:
        if _is_iterator(source, Iterator):
            array = _Array(self._tool, self._limit)
            with closing(source) if isinstance(source, Generator) else nullcontext():
                for item in source:
                    array.extend(as_declared([item]))
                    step()
            return array.encoded()
        table = values.as_table(source)
        array = _Array(self._tool, self._limit, len(table))
        for rows, is_json in table.batches():
            step()
            declared = as_declared(rows)
            array.extend(declared, is_json=is_json and declared is rows)
            step()
        return array.encoded()

    async def _collect_on_loop(self, source: AsyncIterator[Any] | Iterator[Any]) -> Encoded:
        array, slice_end = _Array(self._tool, self._limit), time.perf_counter() + _TIME_SLICE
        items = source if isinstance(source, AsyncIterator) else _one_by_one(source)
        async with aclosing(items) if isinstance(items, AsyncGenerator) else nullcontext():
            async for item in items:
                array.extend(self._tool._as_declared([item]))
                if time.perf_counter() > slice_end:  # A generator may never await.
                    await anyio.lowlevel.checkpoint()
                    slice_end = time.perf_counter() + _TIME_SLICE
        return array.encoded()


class _Array:
    """Items are encoded as they come, since a generator may change one after yielding it."""

    def __init__(self, tool: Tool, limit: int, length: int | None = None) -> None:
        self._tool, self._limit, self._length = tool, limit, length
        self._plain: list[Any] = []
        self._wire = bytearray(b"[")

    def extend(self, items: list[Any], *, is_json: bool = False) -> None:
        plain, wire = values.encode_json(items) if is_json else values.encode(items)
        self._plain += plain
        self._wire += wire[1:-1] + b"," if plain else b""
        if len(self._wire) > self._limit:
            fits = _what_fits(len(self._plain) * self._limit // len(self._wire), self._length)
            raise ResultTooLarge(self._tool.name, self._tool, self._limit, "", fits)
        if self._length is None and len(self._plain) > MAX_LAZY_ITEMS:
            raise Unserialisable(f"an iterator has over {MAX_LAZY_ITEMS:,} items")

    def encoded(self) -> Encoded:
        self._wire[-1:] = b"]" if self._plain else b"[]"
        return Encoded(self._plain, bytes(self._wire))


async def _one_by_one(source: Iterator[Any]) -> AsyncGenerator[Any]:
    with closing(source) if isinstance(source, Generator) else nullcontext():
        for item in source:
            yield item


def is_ready(output: Any) -> bool:
    """Whether it has nothing to collect."""
    return type(output) in _BUILT_IN and not (type(output) is dict and _lazy_parts(output))


def is_for_loop(output: Any) -> bool:
    return type(output) not in _BUILT_IN and (
        inspect.isawaitable(output) or isinstance(output, AsyncIterator)
    )


def _is_iterator(value: Any, kind: Any) -> bool:
    """Arrow's reader is a table, though it iterates over batches."""
    return type(value) not in _BUILT_IN and isinstance(value, kind) and not tables.is_table(value)


def _is_lazy(value: Any) -> bool:
    return type(value) not in _BUILT_IN and (isinstance(value, Iterator) or tables.is_table(value))


def _lazy_parts(output: Any) -> list[Any]:
    if type(output) is dict and len(output) <= _MAX_FIELDS_SEARCHED:
        is_plain = _BUILT_IN.issuperset(map(type, output.values()))
        return [] if is_plain else list(filter(_is_lazy, output.values()))
    return [output] if _is_lazy(output) else []
