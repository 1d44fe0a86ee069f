"""`HTML`. Lexbor builds the tree as a browser would, and html_text reads what it shows."""

import json
import re
from collections import defaultdict
from functools import lru_cache

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from codemode._core.sandbox.worker.documents import Malformed, column_keys
from codemode._core.sandbox.worker.documents.html_text import Page, Row, Slices, is_shown, js_length

_TABLE_PART = re.compile(r"\s*<(?:t[rdh]|thead|tbody|tfoot|caption|colgroup)[\s>]", re.IGNORECASE)
_NTH = re.compile(
    r"""(?i)"[^"]*"|'[^']*'|\\.|:nth-(last-)?(child|of-type)\(\s*"""
    r"(odd|even|[-+]?\d{1,9}|[-+]?\d{0,9}n(?:\s*[-+]\s*\d{1,9})?)\s*\)"
)
_EDGE = "\U0010fffd\U0010fffc"  # For private use, and so in no page.


def text(html: str) -> str:
    tree = _parse(html)
    return json.dumps(Page(tree).text(tree.root) if tree.root else "")


def select(html: str, css: str) -> str:
    """A match inside another is given as a slice of it, or else nesting would be quadratic."""
    tree = _parse(html)
    nodes = _matches(tree, css)
    texts = Page(tree).texts(nodes)
    markup = _markup(nodes)
    matches = [
        ({name: value or "" for name, value in node.attributes.items()}, texts[key], markup[key])
        for node in nodes
        for key in [node.mem_id]
    ]
    return json.dumps([matches, texts.wholes, markup.wholes])


def tables(html: str) -> str:
    tree = _parse(html)
    page = Page(tree)
    return json.dumps([_records(page, page.rows(table)) for table in page.tables()])


@lru_cache(maxsize=1)  # A cell often puts several questions to one page.
def _parse(html: str) -> LexborHTMLParser:
    """Outside a table, the tags of rows and cells would be dropped."""
    return LexborHTMLParser(f"<table>{html}" if _TABLE_PART.match(html) else html)


def _matches(tree: LexborHTMLParser, css: str) -> list[LexborNode]:
    """Lexbor would count each element's siblings anew, so :nth-child() becomes an attribute."""
    marked: list[tuple[LexborNode, str]] = []

    def as_attribute(nth: re.Match[str]) -> str:
        if not nth[2]:
            return nth[0]
        name = f"codemode-nth-{nth.start()}"
        for node in _nth(tree, nth[3].lower(), bool(nth[1]), nth[2].lower() == "of-type"):
            node.attrs[name] = ""
            marked.append((node, name))
        return f"[{name}]"

    try:
        # A node that matches several selectors of a list is one match.
        return list({node.mem_id: node for node in tree.css(_NTH.sub(as_attribute, css))}.values())
    except SelectolaxError as error:
        raise Malformed(
            f"{json.dumps(css[:200])} is no CSS selector. In place of :contains(), :eq() or "
            ":first, filter the matches in JavaScript"
        ) from error
    finally:
        for node, name in marked:
            del node.attrs[name]


def _nth(tree: LexborHTMLParser, formula: str, from_end: bool, by_type: bool) -> list[LexborNode]:
    formula = {"odd": "2n+1", "even": "2n"}.get(formula) or "".join(formula.split())
    factor, n, offset = formula.rpartition("n")
    step = int(factor if factor.strip("+-") else factor + "1") if n else 0
    first = int(offset or 0)
    counts: dict[object, int] = defaultdict(int)
    found = []
    for node in tree.css("*")[:: -1 if from_end else 1]:
        siblings = (parent := node.parent) and parent.mem_id, by_type and node.tag
        counts[siblings] += 1
        distance = counts[siblings] - first
        if distance == 0 or (distance * step > 0 and distance % step == 0):
            found.append(node)
    return found


def _markup(nodes: list[LexborNode]) -> Slices:
    """Serialise the outermost matches, with a mark at each edge of those inside them."""
    is_within = {node.mem_id: True for node in nodes}  # Is it a match, or inside one?
    outermost = []
    for number, node in enumerate(nodes):
        path, above = [], node.parent
        while above and above.mem_id not in is_within:
            path.append(above.mem_id)
            above = above.parent
        is_inner = bool(above and is_within[above.mem_id])
        is_within |= dict.fromkeys(path, is_inner)
        if is_inner:
            _parse.cache_clear()
            node.insert_before(f"{_EDGE}{number}{_EDGE}")
            node.insert_after(f"{_EDGE}{number}{_EDGE}")
        else:
            outermost.append(node)
    slices = Slices()
    for node in outermost:
        parts = (node.html or "").split(_EDGE)
        edges, length = {node.mem_id: [0]}, js_length(parts[0])
        for mark, after in zip(parts[1::2], parts[2::2], strict=True):
            edges.setdefault(nodes[int(mark)].mem_id, []).append(length)
            length += js_length(after)
        edges[node.mem_id].append(length)
        slices.add("".join(parts[::2]), edges)
    return slices


def _records(page: Page, rows: list[Row]) -> list[dict[str, str]]:
    """The header is the <thead>, or else the first rows that have nothing but <th>."""
    rows = [row for row in rows if row.cells]
    texts = {
        cell.mem_id: page.text(cell) if is_shown(cell) else ""
        for row in rows
        for cell in row.own.values()
    }
    width = max((column + 1 for row in rows for column in row.own), default=0)

    def is_heading(row: Row) -> bool:
        tags = {cell.tag for cell in row.cells.values() if cell.tag == "th" or texts[cell.mem_id]}
        return tags == {"th"}

    height = sum(row.group == "thead" for row in rows) or next(
        (n for n, row in enumerate(rows) if not is_heading(row)), 1
    )
    header, body = rows[:height], rows[height:]
    # A heading across the whole table is its title.
    header = [
        row
        for row in header
        if len({c.mem_id for c in row.cells.values()}) > 1 or len(row.cells) == 1
    ] or header[-1:]
    above = ({row.cells[n].mem_id: None for row in header if n in row.cells} for n in range(width))
    keys = column_keys(
        [" ".join(" ".join(texts[key] for key in cells).split()) or None for cells in above]
    )
    return [
        {key: texts[row.cells[n].mem_id] if n in row.cells else "" for n, key in enumerate(keys)}
        for row in body
    ]
