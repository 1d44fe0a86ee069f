"""`CSV.parse`. The standard library splits the fields; this finds the table among the lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from codemode.sandbox.worker.documents import Malformed

_DELIMITERS = ",;\t|"
_ROWS_SAMPLED = 100
_MAX_TITLE_ROWS = 10
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
_DECLARED_DELIMITER = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_RULED = re.compile(r"\s*+[^\r\n|]*+\|[^\r\n]*+[\r\n]++((?=[|: ]*+---)[-|+: ]++)(?![^\r\n])")
_OUTER_BAR = re.compile(r"(?m)^ *+\||\| *+(?=\r?$)")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_FIGURE = re.compile(r"\s*[-+$€£]?\d")  # A number, an amount or a date.
_SENTENCE = re.compile(r"#+ (?!of )\S+ ")  # Unlike the names "#", "# items" and "# of items".
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

csv.field_size_limit(1 << 30)


class _Row(NamedTuple):
    line: int
    fields: list[str]
    width: int
    """How many fields there are, up to the last that is not blank."""
    follows_gap: bool

    @property
    def is_comment(self) -> bool:
        """Or else the row of an id such as "#7", which only its width can tell."""
        return self.fields[0].startswith("#")


def parse(
    text: str, delimiter: str | None, header: bool | list[str], skip_lines: int, trim: bool
) -> str:
    if "\0" in text[:4]:
        raise Malformed(
            'the text looks like UTF-16. Read its bytes with new TextDecoder("utf-16le")'
        )
    if declared := _DECLARED_DELIMITER.match(text):  # Excel's way to name it.
        delimiter, skip_lines = delimiter or declared[1], max(skip_lines, 1)
    if ruled := delimiter in (None, "|") and _RULED.match(text):  # As Markdown and psql write.
        text = text[: ruled.start(1)] + text[ruled.end(1) :]
        if ruled[0].lstrip().startswith("|"):
            text = _OUTER_BAR.sub("", text)
        delimiter, trim = "|", True
    is_given = delimiter is not None
    delimiter = delimiter or _find_delimiter(text, skip_lines)
    sample = _sample(text, delimiter, skip_lines)
    if header is True and sample:
        start = _find_header(sample)
        if start and not is_given and not _is_table(sample[start:]):
            start = 0
        if start and not skip_lines:
            _check_title(sample[start - 1], sample[start])
        if not (skip_lines or ruled):
            _check_wide_title(sample[start:])
        skip_lines = sample[start].line - 1
        # Spaces around every delimiter of the header are layout, and so are those below them.
        names = sample[start].fields[1 : sample[start].width]
        trim = trim or (bool(names) and all(name != name.strip() for name in names))
    rows = _rows(text, delimiter, skip_lines, trim=trim)
    if header is False:
        return _as_json(row.fields for row in rows)
    if header is True:
        first = next(rows, None)
        header = first.fields[: first.width] if first else []
    return _as_json(_records(rows, _keys(header), skip_lines))


def _rows(
    text: str, delimiter: str, skip_lines: int, *, trim: bool = False, strict: bool = True
) -> Iterator[_Row]:
    """Those that are not empty."""
    lines = islice((match[0] for match in _LINE.finditer(text)), skip_lines, None)
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=trim and delimiter != " ", strict=strict
    )
    line, follows_gap = skip_lines + 1, False
    try:
        for fields in reader:
            width = len(fields)
            while width and not fields[width - 1].strip():
                width -= 1
            if width:
                yield _Row(
                    line, [f.strip() for f in fields] if trim else fields, width, follows_gap
                )
            line, follows_gap = skip_lines + reader.line_num + 1, not width
    except csv.Error as error:
        is_open = "end of data" in str(error)
        fault = "a quote that is never closed" if is_open else "text after a closing quote"
        raise Malformed(
            f"the row on line {line} has {fault}. "
            'Inside a quoted field, a quote is written twice: "5"" disk"'
        ) from error


def _sample(text: str, delimiter: str, skip_lines: int) -> list[_Row]:
    return list(islice(_rows(text, delimiter, skip_lines, strict=False), _ROWS_SAMPLED))


def _find_delimiter(text: str, skip_lines: int) -> str:
    """The one that gives the most rows that fit under a header, and then the most columns."""
    scores = {}
    for delimiter in _DELIMITERS:
        if delimiter in text and (sample := _sample(text, delimiter, skip_lines)):
            table = sample[_find_header(sample) :]
            if _is_table(table) or (len(sample) == len(table) and table[0].width > 1):
                columns = table[0].width
                fitting = sum(len(row.fields) > 1 and row.width <= columns for row in table)
                scores[delimiter] = fitting, columns
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        one, other = map(json.dumps, best[:2])
        raise Malformed(
            f"the delimiter could be {one} or {other}. Say which: {{delimiter: {other}}}"
        )
    return best[0] if best else ","


def _is_table(rows: list[_Row]) -> bool:
    """As against one column, in which a value here and there holds the delimiter."""
    return len(rows) > 1 and 2 * sum(len(row.fields) > 1 for row in rows) > len(rows)


def _find_header(sample: list[_Row]) -> int:
    """Above it may be lone titles, comments, and narrower rows that an empty one sets apart."""
    start, widest = 0, 0
    for position, row in enumerate(sample[:-1]):
        if row.follows_gap and row.width > widest > 1 and not _NUMBER.fullmatch(row.fields[0]):
            below = sample[position + 1 :]
            if 2 * sum(len(other.fields) > widest for other in below) > len(below):
                start = position
        widest = max(widest, row.width)
    columns = next((row.width for row in sample[start:] if not row.is_comment), 0)
    for position, row in enumerate(sample[start:], start):
        is_remark = row.is_comment and (row.width < columns or _SENTENCE.match(row.fields[0]))
        if row.width > 1 and not is_remark:
            return position
    return 0


def _check_title(title: _Row, header: _Row) -> None:
    """A title over a table can look just like the name of one column, over unquoted values."""
    if header.follows_gap or title.is_comment or len(title.fields) > 1:
        return
    is_one_word = len(title.fields[0].split()) == 1
    if _NUMBER.fullmatch(header.fields[0]) or (
        header.width == 2 and (is_one_word or header.fields[1].startswith(" "))
    ):
        raise Malformed(
            f"line {title.line} has one field and line {header.line} has {header.width}. "
            f"If the first is a title, pass {{skipLines: {header.line - 1}}}. If it names the only "
            'column, pass a delimiter that the text lacks: {delimiter: "\\0"}'
        )


def _check_wide_title(table: list[_Row]) -> None:
    """A title that holds the delimiter can be as wide as the header below it."""
    first = table[0]
    is_prose = any(name.startswith(" ") for name in first.fields[1 : first.width])
    if not (is_prose or any(map(_FIGURE.match, first.fields)) or ":" in first.fields[0]):
        return
    at = next((n for n, row in enumerate(table[1:_MAX_TITLE_ROWS], 1) if row.follows_gap), is_prose)
    if not at or len(table) < at + 2:
        return
    header, below = table[at], table[at + 1 :]
    names = header.fields[: header.width]
    is_header = len(names) > 1 and not any(n[:1] == " " or _FIGURE.match(n) for n in names)
    columns = zip(*(row.fields for row in below), strict=False)
    if is_header and not below[0].follows_gap and any(all(map(_FIGURE.match, c)) for c in columns):
        raise Malformed(
            f"the header could be line {first.line} or line {header.line}. If the first is a "
            f"title, pass {{skipLines: {header.line - 1}}}. If not, give its names: "
            f"{{header: [...], skipLines: {first.line}}}"
        )


def _keys(header: list[str]) -> list[str]:
    """No column is lost for want of a name of its own."""
    names = [name.strip() or f"column_{n}" for n, name in enumerate(header, 1)]
    taken, repeats, keys = set(names), dict[str, int](), []
    for name in names:
        key = name
        while name in repeats and key in taken:
            repeats[name] += 1
            key = f"{name}_{repeats[name]}"
        repeats.setdefault(name, 1)
        taken.add(key)
        keys.append(key)
    return keys


def _records(rows: Iterable[_Row], keys: list[str], skip_lines: int) -> Iterator[dict[str, str]]:
    columns = len(keys)
    for row in rows:
        if columns > 1 and len(row.fields) == 1 and row.fields[0].startswith("# "):
            continue
        if row.width > columns:
            raise Malformed(
                f"line {row.line} has {row.width} fields, but the header has {columns} "
                f"({', '.join(keys)[:100]}). A value that holds the delimiter needs quotes. "
                f"Pass {{skipLines: {skip_lines + 1}}} if that header is a title, {{delimiter}} "
                "to name the delimiter, or {header: false} for each row as an array"
            )
        yield dict(zip_longest(keys, row.fields[:columns], fillvalue=""))


def _as_json(items: Iterator[object]) -> str:
    """In batches, since as Python objects a table takes many times the room of its text."""
    batches = iter(lambda: list(islice(items, 1000)), [])
    return f"[{','.join(_dumps(batch)[1:-1] for batch in batches)}]"
