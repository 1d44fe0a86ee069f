"""Finds the delimiter, the header and the data of a CSV text, or says which option decides.

Quotes that a value does not need mark it as data. `CSV.stringify` relies on that.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice, zip_longest

from codemode._core.sandbox.worker.documents import Malformed

ROWS_SAMPLED = 100

_MAX_TITLE_ROWS = 30
_LINES_SAMPLED = 2000  # A quoted field can take many.
_QUOTED = re.compile(r'(?<![^,;\t|\r\n ])"(?:[^"]|"")*+(?:"(?= *+(?![^,;\t|\r\n]))|\Z)')
_COMMA_AS_DELIMITER = re.compile(r"(?<!\d),(?! )|,(?![ \d])")
_FIGURE = re.compile(r"\s*[-+($€£¥]{0,2}\d[\d.,:/'TZeE+\s-]*[%)€]?\s*")  # An amount or a date.
_PERIOD = re.compile(r"\s*(?:19|20)\d\d(?:[-/]\d\d){0,2}\s*")  # A figure that may name a column.
_MISSING = re.compile(
    r"(?i)\W*(?:n/?a|nan|null|none|nil|unknown|missing|tbd|-?inf\w*)\W*|[-?.*\s]*|#.*"
)
_UNIT_OR_NAME = re.compile(
    r"(?i)\s*(?:[(\[].*[)\]]|[$€£¥%]|°.|USD|EUR|GBP|[kmc]?[gm]|m?s|pcs"
    r"|age|amount|cost|count|date|id|price|qty|quantity|score|sum|total|value|year)\s*"
)
_WORDS = re.compile(r"\w(?:[\w ]*\w)?")
_TOTAL = r"(?:(?:grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計)"
_TOTAL_LABEL = re.compile(rf"(?i)\s*{_TOTAL}(?: ?:| \(.*\))?\s*")
_TOTAL_FIELD = re.compile(rf'[\r\n][ \t,;|"]*+(?i:{_TOTAL})\b')


class Row:
    __slots__ = ("fields", "line", "raw", "width")

    def __init__(self, line: int, fields: list[str], raw: str) -> None:
        self.line, self.fields, self.raw = line, fields, raw
        width = len(fields)
        while width and not fields[width - 1].strip():
            width -= 1
        self.width = width
        """How many fields there are, up to the last that is not blank."""

    def has_text(self) -> bool:
        return self.width > 0 or ('"' in self.raw and any(self.fields))

    def is_quoted(self, field: str) -> bool:
        return '"' + field.replace('"', '""') + '"' in self.raw

    def follows_gap(self, previous: "Row") -> bool:
        return self.line > previous.line + len(previous.raw.splitlines())


def find_delimiter(lines: Iterator[str], quote: bool | None) -> str:
    """Take the one under whose first row the most rows fit."""
    text = "".join(islice(lines, _LINES_SAMPLED))
    bare = re.split("[\r\n]+", text if quote is False else _QUOTED.sub("q", text))
    bare = [line for line in bare if line.strip(" ,;\t|")][:ROWS_SAMPLED]
    bare = [line for line in bare if line[0] != "#"] or bare
    scores = {}
    for delimiter in ",;\t|":
        table = bare[next((n for n, line in enumerate(bare) if delimiter in line), len(bare)) :]
        fitting = sum(delimiter in line for line in table)
        if table and (len(table) == len(bare) or 2 * fitting > max(len(table), 2)):
            scores[delimiter] = fitting
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:  # Each is in every row. Few values hold a tab, and many a comma.
        even = [each for each in best if len({line.count(each) for line in bare}) == 1] or best
        is_comma_text = not _COMMA_AS_DELIMITER.search("\n".join(bare))
        best = (
            ["\t"] if "\t" in even else [d for d in even if d != "," or not is_comma_text] or even
        )
    if len(best) > 1:
        one, other = map(json.dumps, best[:2])
        raise Malformed(
            f"the delimiter could be {one} or {other}. Say which: {{delimiter: {other}}}"
        )
    return best[0] if best else ","


def find_header(sample: list[Row]) -> int:
    """Pass over comments, and over narrower rows that are plainly a title."""
    start = 0
    while start + 1 < len(sample) and _is_comment(sample[start], sample[start + 1 :]):
        start += 1
    at = _first_wide_row(sample, start)
    first = sample[start]
    if at == start or any(_is_marked(f, first, first) for f in first.fields[first.width :]):
        return start
    above, header, below = sample[start:at], sample[at], sample[at + 1 :]
    is_title = all(row.width == 1 for row in above)
    is_apart = header.follows_gap(above[-1])
    is_table = any(_FIGURE.fullmatch(row.fields[0]) for row in above[1:]) or (
        len(above) > 2 and not _has_figures(first) and _words_over_figures(first, above[1:])
    )
    if _has_figures(header) and len(first.fields) >= header.width:
        return start  # Its last columns have no names.
    if not (is_title or is_apart):
        return start  # A row is too long, which is reported when it is read.
    is_named = _words_over_figures(header, below) or any(map(_PERIOD.fullmatch, header.fields[1:]))
    if not _has_figures(header) and not is_table and (is_named or (is_title and is_apart)):
        return at
    fields = "one field" if first.width == 1 else f"{first.width} fields"
    raise Malformed(
        f"line {first.line} has {fields} and line {header.line} has {header.width}. "
        f"If the first is a title, pass {{skipLines: {header.line - 1}}}. "
        f"If it is the header, pass {{skipLines: {first.line - 1}}}. "
        'If it names the only column, pass a delimiter that the text lacks: {delimiter: "\\0"}'
    )


def _first_wide_row(sample: list[Row], start: int) -> int:
    """Find the row from which on most are wider than any before it, or else give `start`."""
    found, widest = start, sample[start].width
    for at, row in enumerate(sample[start + 1 : start + _MAX_TITLE_ROWS], start + 1):
        if row.width > widest and (widest == 1 or row.follows_gap(sample[at - 1])):
            rest = sample[at:]
            if 2 * sum(len(other.fields) > widest for other in rest) > max(len(rest), 2):
                found = at
        widest = max(widest, row.width)
    return found


def _is_comment(row: Row, below: list[Row]) -> bool:
    """A header can start with `#` too, as in "# of items,Region"."""
    if not row.raw.startswith("#"):
        return False
    after = next((other for other in below if not other.raw.startswith("#")), None)
    if after is None:
        return row.width == 1 < below[-1].width
    if _has_figures(after) and len(row.fields) >= after.width:
        return after is not below[0] and row.raw.startswith(("# ", "##"))
    if row.width == 1 < after.width or _words_over_figures(after, below[below.index(after) + 1 :]):
        return True
    is_sentence = re.match(r"#+ (?!of )\S+ ", row.raw)
    if row.width != after.width or (
        is_sentence and (after is not below[0] or ":" in row.fields[0])
    ):
        return bool(is_sentence)
    if is_sentence:
        raise _two_headers(row, after)
    return False


def check_one_header(table: list[Row], is_first_known: bool) -> None:
    """Refuse to read a row of units or names as data. What is above it may be a wide title."""
    first = table[0]
    names = first.fields[: first.width]
    is_odd = not is_first_known and (
        any(name[:1] in ("", " ") or _FIGURE.fullmatch(name) for name in names[1:])
        or ":" in first.fields[0]
    )
    for at, row in enumerate(table[1:_MAX_TITLE_ROWS], 1):
        if at > 1 and not (is_odd and row.follows_gap(table[at - 1])):
            continue
        below = table[at + 1 :]
        words = [
            word for word in _words_over_figures(row, below) if not _is_marked(word, row, first)
        ]
        is_unlike_data = len(words) > 1 or not row.fields[0].strip() or len(below) >= 20
        is_unlike_data |= any(map(_UNIT_OR_NAME.fullmatch, words))
        if words and (is_odd or (is_unlike_data and len(below) > 1)):
            raise _two_headers(first, row)


def _two_headers(first: Row, second: Row) -> Malformed:
    return Malformed(
        f"the header could be line {first.line}, line {second.line} or both. "
        f"If the first is a title or a comment, pass {{skipLines: {second.line - 1}}}. "
        "If the second has units or more names, pass {headerRows: 2}. "
        f"If it is data, pass {{skipLines: {first.line - 1}, headerRows: 1}}"
    )


def _has_figures(row: Row) -> bool:
    return any(
        _FIGURE.fullmatch(field) and not (column and _PERIOD.fullmatch(field))
        for column, field in enumerate(row.fields)
    )


def _words_over_figures(row: Row, below: list[Row]) -> list[str]:
    """Give its words in the columns that hold only figures, unless it has a figure there too."""
    words = []
    for field, *values in zip_longest(row.fields, *(other.fields for other in below), fillvalue=""):
        values = [value for value in values if not _MISSING.fullmatch(value)]
        if values and all(map(_FIGURE.fullmatch, values)):
            if _FIGURE.fullmatch(field):
                return []
            words += [] if _MISSING.fullmatch(field) or re.search(r"\b\d", field) else [field]
    return words


def _is_marked(field: str, row: Row, header: Row) -> bool:
    """It has quotes in a text that does not quote everything."""
    quotes_all = all(map(header.is_quoted, header.fields)) and any(
        map(_WORDS.fullmatch, header.fields)
    )
    return row.is_quoted(field) and not quotes_all


def is_spaced_out(header: Row) -> bool:
    """Spaces around every delimiter of the header are layout, and so are those below them."""
    names = header.fields[1 : header.width]
    return bool(names) and all(
        name != name.strip() and not header.is_quoted(name) for name in names
    )


def names(header: list[Row], sample: list[Row]) -> list[str | None]:
    """Join the names in each column. A column with neither name nor values is left out."""
    used = max(row.width for row in sample)
    columns = zip_longest(*(_names_in(row) for row in header))
    joined = [
        None if set(column) == {None} else " ".join(filter(None, column)) for column in columns
    ]
    while len(joined) > used and joined[-1] is None:
        joined.pop()
    return joined


def _names_in(row: Row) -> list[str | None]:
    return [
        name
        if (row.is_quoted(name) if name else _is_marked("", row, row))
        else name.strip() or None
        for name in row.fields
    ]


def unmerged(rows: Iterator[Row], first: Row, delimiter: str) -> Iterator[Row]:
    """Much tab-separated text has no quoting, and then two stray quotes would swallow rows."""
    count = first.raw.count(delimiter)
    is_in_doubt = count and not first.raw.startswith('"')
    for row in rows:
        lines = row.raw.rstrip("\r\n").split("\n") if is_in_doubt and '"' in row.raw else ()
        if len(lines) > 1 and all(line.count(delimiter) == count for line in lines if line.strip()):
            raise Malformed(
                f"lines {row.line} to {row.line + len(lines) - 1} are one row if quotes enclose a "
                "value, and several if quotes are just text. Pass {quote: true} or {quote: false}"
            )
        yield row


def may_have_totals(text: str) -> bool:
    return bool(_TOTAL_FIELD.search(text))


def without_totals(rows: list[Row], header: Row, drops: bool) -> Iterator[Row]:
    """A row of totals has such a label, and adds up the rows above it or all the others."""
    labelled = {row for row in rows if _is_labelled(row, header)}
    whole = _Sums()
    for row in rows if labelled else ():
        if row not in labelled:
            whole.add(row)
    part = _Sums()
    for row in rows if labelled else ():
        if row not in labelled:
            part.add(row)
        elif not (part.match(row) or whole.match(row)):
            labelled.remove(row)
        elif drops:
            part = _Sums()
        else:
            raise Malformed(
                f"line {row.line} holds totals of other rows, and so would count twice. Pass "
                '{totals: "drop"} to leave such rows out, or {totals: "keep"}'
            )
    return (row for row in rows if row not in labelled)


def _is_labelled(row: Row, header: Row) -> bool:
    label = next(filter(str.strip, row.fields), "")
    return bool(_TOTAL_LABEL.fullmatch(label)) and not _is_marked(label, row, header)


class _Sums:
    """Of each column, both with a decimal point and with a decimal comma."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str], float] = {}

    def add(self, row: Row) -> None:
        for place, number in self._numbers(row):
            self._sums[place] = self._sums.get(place, 0) + number

    def match(self, row: Row) -> bool:
        """The parts may have been rounded."""
        return any(
            number and math.isclose(number, self._sums.get(place, 0), rel_tol=0.002)
            for place, number in self._numbers(row)
        )

    def _numbers(self, row: Row) -> Iterator[tuple[tuple[int, str], float]]:
        for column, field in enumerate(row.fields):
            for point in ".," if _FIGURE.fullmatch(field) else ():
                digits = re.sub(rf"[^-\d{point}]", "", field.replace("(", "-")).replace(",", ".")
                if re.fullmatch(r"-?\d+(?:\.\d*)?", digits):
                    yield (column, point), float(digits)
