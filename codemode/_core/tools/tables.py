"""The tables of pandas, Polars and Arrow, and the rows of databases, as rows of objects.

None of those is imported here: a value can be one of theirs only if the program has done so.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import repeat
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

from pydantic_core import to_jsonable_python

from codemode._core.tools import amounts
from codemode._core.util.steps import step

_LIBRARIES = "pandas", "polars", "pyarrow", "sqlalchemy", "sqlite3", "numpy.dtypes"
_QUERIES = "polars.LazyFrame pyarrow.RecordBatchReader"
_TABLES = f"pandas.DataFrame polars.DataFrame pyarrow.Table pyarrow.RecordBatch {_QUERIES}"
_ROWS = "sqlalchemy.engine.Row sqlalchemy.engine.RowMapping"
_COLUMNS = "pandas.Series polars.Series pyarrow.ChunkedArray"
_DTYPES = "pandas.api.extensions.ExtensionDtype numpy.dtype polars.DataType pyarrow.DataType"
_LABELS = f"pandas.Period pandas.Interval {_DTYPES}"
_VALUES_IN_A_BATCH = 12_000
_MIN_ROWS_IN_A_BATCH = 100
_WRITTEN_AS_TEXT = date, datetime, time, timedelta, Decimal, UUID


def _classes(names: str) -> tuple[type, ...]:
    places = (name.rpartition(".") for name in names.split())
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(kind for kind in found if isinstance(kind, type))


def _is(value: Any, names: str) -> bool:
    return isinstance(value, _classes(names))


def is_table_class(kind: type) -> bool:
    return issubclass(kind, _classes(_TABLES))


def is_row_class(kind: type) -> bool:
    return issubclass(kind, _classes(_ROWS))


def is_table(value: Any) -> bool:
    # Most values are ruled out by the first tests, which cost little.
    kind = type(value)
    return (hasattr(kind, "columns") or hasattr(kind, "schema")) and is_table_class(kind)


def is_query(table: Any) -> bool:
    """Whether its rows have yet to be computed."""
    return _is(table, _QUERIES)


class Batch(NamedTuple):
    rows: list[dict[str, Any]]
    is_json: bool
    """Whether it has only strings, booleans, nulls and numbers that JavaScript can hold."""


class Table:
    def __init__(self, native: Any, max_computed_rows: int) -> None:
        import narwhals.stable.v2 as narwhals

        if _is(native, "pyarrow.RecordBatchReader"):
            native = _read_batches(native, max_computed_rows)
        if is_query(native):
            native = native.head(max_computed_rows).collect()
        elif _is(native, "pandas.DataFrame"):
            native = _flattened(native)
        elif _is(native, "pyarrow.Table pyarrow.RecordBatch"):
            native = sys.modules["pyarrow"].table(native)
            native = native.rename_columns(_distinct(native.column_names))
        self._frame = narwhals.from_native(native, eager_only=True)

    def __len__(self) -> int:
        return len(self._frame)

    def batches(self) -> Iterator[Batch]:
        """Each is a moment's work, however large the table."""
        names = self._frame.columns
        size = max(_MIN_ROWS_IN_A_BATCH, _VALUES_IN_A_BATCH // max(1, len(names)))
        for start in range(0, len(self), size):
            part = self._frame[start : start + size]
            columns = [_values(part.get_column(name)) for name in names]
            rows = map(dict, map(zip, repeat(names), zip(*columns, strict=True)))
            yield Batch(list(rows), all(map(_is_json, columns)))


def _read_batches(reader: Any, max_rows: int) -> Any:
    batches, count = [], 0
    with reader:
        for batch in reader:
            step()
            batches.append(batch)
            if (count := count + len(batch)) >= max_rows:
                break
        return sys.modules["pyarrow"].Table.from_batches(batches, reader.schema)


def _values(column: Any) -> list[Any]:
    step()
    native = column.to_native()
    if _is(native, "pandas.Series"):
        # Its own `tolist` takes up to ten times as long.
        is_time = _is(native.array, "pandas.arrays.DatetimeArray")
        array = native.array.to_pydatetime() if is_time else native.astype(object).to_numpy()
        values: list[Any] = array.tolist()
    else:
        values = column.to_list()
    if column.null_count():  # In pandas: NaN, NaT and NA.
        gaps = zip(values, column.is_null().to_list(), strict=True)
        values = [None if is_null else value for value, is_null in gaps]
    kinds = set(map(type, values)) - {NoneType}
    if float in kinds:  # In a table, NaN stands for a missing value.
        values = [None if value != value else value for value in values]
    if Decimal in kinds:
        for value in filter(None, values):
            amounts.note(value)
    if kinds and all(issubclass(kind, _WRITTEN_AS_TEXT) for kind in kinds):
        values = to_jsonable_python(values)  # One call is many times as fast as one for each.
    return values


def _is_json(values: list[Any]) -> bool:
    kinds = set(map(type, values)) - {NoneType}
    if kinds == {int}:
        return max(map(abs, filter(None, values)), default=0) < 2**53
    return math.isfinite(sum(filter(None, values))) if kinds == {float} else kinds <= {str, bool}


def _flattened(frame: Any) -> Any:
    """With one distinct name for each column, and the levels of its index that mean something."""
    names = _distinct(map(_label, frame.columns))
    flat = frame.set_axis(names, axis="columns").reset_index(drop=True)
    index = frame.index
    for level in reversed(range(index.nlevels)):
        labels, name = index.get_level_values(level), index.names[level]
        if index.nlevels == 1 and _counts_rows(labels):
            continue
        if name is None:
            name = "index" if index.nlevels == 1 else f"level_{level}"
        name = _label(name)
        if name not in flat.columns or not labels.equals(sys.modules["pandas"].Index(flat[name])):
            flat.insert(0, _distinct([*flat.columns, name])[-1], labels)
    return flat


def _counts_rows(index: Any) -> bool:
    """The numbers that pandas gives, in any order. Others may be labels, such as years or ids."""
    if index.name is not None or not (index.dtype.kind in "iu" or index.empty):
        return False
    return bool(index.empty or (index.min() == 0 and index.max() == index.nunique() - 1))


def _label(name: Any) -> str:
    parts = name if isinstance(name, tuple) else (name,)
    # NaT passes for a datetime, and NA cannot be compared.
    parts = tuple(str(part) if _is_missing(part) else part for part in parts)
    return "_".join(str(to_jsonable_python(part, fallback=str)) for part in parts if part != "")


def _is_missing(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NaT or value is pandas.NA)


def _distinct(names: Iterable[str]) -> list[str]:
    """A name that repeats gets a number, so that no column is lost."""
    given = list(names)
    taken, uses, distinct = set(given), Counter[str](), []
    for name in given:
        uses[name] += 1
        key = name
        while uses[name] > 1 and (key := f"{name}_{uses[name]}") in taken:
            uses[name] += 1
        taken.add(key)
        distinct.append(key)
    return distinct


def is_theirs(value: Any) -> bool:
    """Whether `simpler` may know a value that is no table."""
    return type(value).__module__.startswith(_LIBRARIES)


def simpler(value: Any) -> Any:
    """A built-in form of a row, a column or a scalar. Any other value is given back."""
    is_sqlite = type(value) is getattr(sys.modules.get("sqlite3"), "Row", None)
    if is_sqlite or _is(value, "sqlalchemy.engine.Row"):
        names = value.keys() if is_sqlite else value._fields
        return dict(zip(names if len({*names}) == len(names) else _distinct(names), value))  # noqa: B905
    if _is_missing(value):
        return None
    if _is(value, "pyarrow.Scalar"):
        return value.as_py()
    if _is(value, "pyarrow.Schema"):
        return dict(zip(_distinct(value.names), value.types, strict=True))
    if _is(value, _LABELS):
        return str(value)
    if _is(value, "pandas.Series") and not _counts_rows(index := value.index):
        labels = [] if index.nlevels > 1 else list(map(_label, index))
        # JavaScript would sort keys that are whole numbers.
        if len(set(labels)) == len(value) and not any(map(str.isdecimal, labels)):
            return dict(zip(labels, value.tolist(), strict=True))
        return value.to_frame("value" if value.name is None else value.name)
    if _is(value, _COLUMNS):
        import narwhals.stable.v2 as narwhals

        return _values(narwhals.from_native(value, series_only=True))
    return value
