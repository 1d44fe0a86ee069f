"""`CSV.parse`. The standard library splits the fields, and csv_layout finds the table."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import Any

from codemode._core.sandbox.worker.documents import Malformed, column_keys
from codemode._core.sandbox.worker.documents import csv_layout as layout
from codemode._core.sandbox.worker.documents.csv_layout import ROWS_SAMPLED, Row

_LINE = re.compile(r"[^\r\n]*+(?:\r{0,2}\n|\r)|[^\r\n]+")
_DECLARED_DELIMITER = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_RULED = re.compile(
    r'\s*+(?!")[^\r\n|]*+\|[^\r\n]*+[\r\n]++((?=[|: ]*+--|[ :-]*+\|[ :]*+-)[-|+: ]++)(?![^\r\n])'
)
_OUTER_BAR = re.compile(r"(?m)^ *+\||(?<!\\)\| *+(?=\r?$)")
_ROW_COUNT = re.compile(r"(?m)^\(\d+ rows?\)\s*\Z")
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

csv.field_size_limit(1 << 30)


class _Text:
    """A text and how to read it. What is None has not been said."""

    def __init__(self, text: str, options: dict[str, Any]) -> None:
        self.text = text
        self.delimiter: str | None = options.get("delimiter")
        self.quote: bool | None = options.get("quote")
        self.skip_lines: int | None = options.get("skipLines")
        self.trim: bool = options.get("trim", False)
        self.is_ruled = False

    def lines(self) -> Iterator[str]:
        return islice((match[0] for match in _LINE.finditer(self.text)), self.skip_lines, None)

    def rows(self, *, strict: bool = True) -> Iterator[Row]:
        taken: list[str] = []
        number = (self.skip_lines or 0) + 1
        try:
            for fields in self._split(self._noting(taken), strict):
                yield Row(
                    number, [f.strip() for f in fields] if self.trim else fields, "".join(taken)
                )
                number += len(taken)
                taken.clear()
        except csv.Error as error:
            is_open = "end of data" in str(error)
            fault = "a quote that is never closed" if is_open else "text after a closing quote"
            raise Malformed(
                f"the row on line {number} has {fault}. Inside a quoted field, a quote is written "
                'twice: "5"" disk". If quotes are just text here, pass {quote: false}'
            ) from error

    def _noting(self, taken: list[str]) -> Iterator[str]:
        for line in self.lines():
            taken.append(line)
            yield line

    def _split(self, lines: Iterator[str], strict: bool) -> Iterator[list[str]]:
        if self.is_ruled:
            return ([f.replace("\\|", "|") for f in re.split(r"(?<!\\)\|", line)] for line in lines)
        return csv.reader(
            lines,
            delimiter=self.delimiter or ",",
            quoting=csv.QUOTE_NONE if self.quote is False else csv.QUOTE_MINIMAL,
            skipinitialspace=self.trim and self.delimiter != " ",
            strict=strict,
        )


def parse(text: str, options: dict[str, Any]) -> str:
    source = _dialect(text, options)
    header = options.get("header", True)
    # A title may hold a stray quote, so faults wait until the header is known.
    sample = list(islice(filter(Row.has_text, source.rows(strict=False)), ROWS_SAMPLED))
    if not sample:
        return "[]"
    if header is True:
        if options.get("skipLines") is None and not source.is_ruled:
            sample = sample[layout.find_header(sample) :]
        source.skip_lines = sample[0].line - 1
        source.trim = source.trim or layout.is_spaced_out(sample[0])
    rows = source.rows()
    if source.quote is None and source.delimiter in ("\t", "|"):
        rows = layout.unmerged(rows, sample[0], source.delimiter)
    is_one_column = all(row.width <= 1 for row in sample)
    rows = _without_gaps(rows, is_one_column, options.get("skipEmptyLines"))
    if header is False:
        return _as_json(row.fields or [""] for row in rows)
    if header is True:
        if "headerRows" not in options:
            layout.check_one_header(sample, "skipLines" in options)
        header = layout.names(list(islice(rows, options.get("headerRows", 1))), sample)
    if options.get("totals") != "keep" and layout.may_have_totals(source.text):
        rows = layout.without_totals(list(rows), sample[0], options.get("totals") == "drop")
    return _as_json(_records(rows, column_keys(header), sample[0].line))


def _dialect(text: str, options: dict[str, Any]) -> _Text:
    if re.match(r"(?s).{0,3}\0[^\0]\0", text):
        raise Malformed(
            'the text looks like UTF-16. Read its bytes with new TextDecoder("utf-16le")'
        )
    source = _Text(text, options)
    if declared := _DECLARED_DELIMITER.match(text):  # Excel's way to name it.
        source.delimiter, source.skip_lines = (
            source.delimiter or declared[1],
            source.skip_lines or 1,
        )
    if ruled := source.delimiter in (None, "|") and _RULED.match(text):  # From Markdown or psql.
        source.text = text[: ruled.start(1)] + _ROW_COUNT.sub("", text[ruled.end(1) :])
        if ruled[0].lstrip().startswith("|"):
            source.text = _OUTER_BAR.sub("", source.text)
        source.delimiter, source.quote, source.trim, source.is_ruled = "|", False, True, True
    source.delimiter = source.delimiter or layout.find_delimiter(source.lines(), source.quote)
    return source


def _without_gaps(rows: Iterator[Row], is_one_column: bool, skips: bool | None) -> Iterator[Row]:
    """Those before the first row and after the last always go."""
    gap: list[Row] = []
    has_begun = False
    for row in rows:
        if not (row.width or '"' in row.raw):
            gap += [row] * (has_begun and not skips)
            continue
        if gap and skips is False:
            yield from gap
        elif is_one_column and (empty := [each.line for each in gap if not each.fields]):
            raise Malformed(
                f"line {empty[0]} is empty, and in a table of one column that could be a value. "
                "Pass {skipEmptyLines: false} to keep it, or true to leave it out. "
                f"If a title is above it, pass {{skipLines: {row.line - 1}}}"
            )
        gap, has_begun = [], True
        yield row


def _records(rows: Iterable[Row], keys: list[str], header_line: int) -> Iterator[dict[str, str]]:
    columns = len(keys)
    for row in rows:
        if columns > 1 and len(row.fields) == 1 and row.raw.startswith("# "):
            continue
        if row.width > columns:
            raise Malformed(
                f"line {row.line} has {row.width} fields, but the header has {columns} "
                f"({', '.join(keys)[:100]}). A value that holds the delimiter needs quotes. "
                f"Pass {{skipLines: {header_line}}} if that header is a title, {{delimiter}} "
                'to name the delimiter ("\\0" for none), or {header: false} for arrays'
            )
        yield dict(zip_longest(keys, row.fields[:columns], fillvalue=""))


def _as_json(items: Iterator[object]) -> str:
    """In batches, since as Python objects a table takes many times the room of its text."""
    batches = iter(lambda: list(islice(items, 1000)), [])
    return f"[{','.join(_dumps(batch)[1:-1] for batch in batches)}]"
