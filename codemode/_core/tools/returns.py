"""Return types whose values are not JSON as they stand: iterators, tables and ORM objects."""

import operator
import typing
from collections import abc
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from pathlib import PurePath
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any
from uuid import UUID

from pydantic import TypeAdapter, ValidationError

from codemode._core.tools.tables import is_row_class, is_table_class
from codemode._core.tools.values import MAX_DEPTH, Unserialisable

_ITERATORS = (
    *(abc.Iterable, abc.Iterator, abc.Generator),
    *(abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator),
)
_CONTAINERS = list, tuple, dict, abc.Sequence, abc.Mapping
_SCALARS = NoneType, str, int, float, bytes, date, time, timedelta, Decimal, UUID, Enum, PurePath


def as_collected(annotation: Any) -> Any:
    """The type of a result once its iterators and tables have been read into lists."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if (origin or annotation) in _ITERATORS:
        return GenericAlias(list, as_collected(arguments[0]) if arguments else Any)
    if isinstance(kind := origin or annotation, type) and is_table_class(kind):
        return list[dict[str, Any]]
    if isinstance(kind, type) and is_row_class(kind):
        return dict[str, Any]
    if origin is Annotated:
        collected = (as_collected(arguments[0]), *arguments[1:])
        return annotation if collected[0] is arguments[0] else Annotated[collected]
    if origin in (typing.Union, UnionType, *_CONTAINERS):
        collected = tuple(map(as_collected, arguments))
        if any(map(operator.is_not, collected, arguments)):
            is_union = origin not in _CONTAINERS
            return reduce(operator.or_, collected) if is_union else GenericAlias(origin, collected)
    return annotation


def holds_other_objects(value: Any, models: tuple[type, ...], depth: int = 0) -> bool:
    """Anything but plain data and these models. A result that has none is not checked."""
    if depth > MAX_DEPTH:
        return True
    if isinstance(value, dict | list | tuple | set):
        items = value.values() if isinstance(value, dict) else value
        return any(holds_other_objects(item, models, depth + 1) for item in items)
    # Mappings, database rows and arrays are plain data in all but their type.
    is_data = hasattr(type(value), "keys") or hasattr(type(value), "tolist")
    return not (is_data or isinstance(value, _SCALARS + models))


def read_attributes(adapter: TypeAdapter[Any], result: Any) -> Any:
    try:
        return adapter.validate_python(result, by_name=True)
    except ValidationError as error:
        # Its message could quote a column that the return type is there to hide.
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the top"
        raise Unserialisable(
            f"it does not fit the return type at {place} ({fault['type'].replace('_', ' ')})"
        ) from error
