"""Lays out the text that a page shows: in lines, and for a table in columns."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from selectolax.lexbor import LexborHTMLParser, LexborNode

_BLOCK_TAGS = """address article aside blockquote body caption center dd details dialog div dl dt
    fieldset figcaption figure footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li main menu
    nav ol option p pre section summary table textarea title ul"""
_BLOCK_STYLES = {"block", "flex", "grid"}
_INVISIBLE = {"hidden", "collapse"}
_UNSEEN_TAGS = "datalist head iframe noembed noframes noscript rp script style template title"
_UNSEEN = set(_UNSEEN_TAGS.split())
_VERBATIM = {"pre", "script", "style", "textarea"}
_SET_APART = {"sup", "sub", "del", "s", "strike"}
_EDGES = dict.fromkeys(_BLOCK_TAGS.split(), "block") | {
    tag: tag for tag in ("tr", "br", *_SET_APART)
}
_SPACE = re.compile("[ \t\r\n\f\xa0]+")
_STYLE = re.compile(r"(?:^|;)\s*(display|visibility)\s*:\s*([\w-]+)")
_SIGNED_DIGIT = re.compile(r"[-+\u2212\u2013]?\d")
_LETTER_OF_A_POWER = re.compile(r"(?i)(?!(?:st|nd|rd|th|e|er|re|ème|o|a)\b)[a-z]")
_MAX_COLUMN_SPAN = 1000  # As in browsers.


class Row(NamedTuple):
    node: LexborNode
    group: str | None
    own: dict[int, LexborNode]
    """The cells that start in it, by column."""
    cells: dict[int, LexborNode]
    """What covers each column."""


class Slices(dict[int, tuple[int, int, int]]):
    """For each node: which of the `wholes` holds its text, and from where to where."""

    def __init__(self) -> None:
        self.wholes: list[str] = []

    def add(self, whole: str, edges: Mapping[int, Sequence[int]]) -> None:
        for key, (start, end) in edges.items():
            self[key] = len(self.wholes), start, end
        self.wholes.append(whole)


def js_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16")) // 2 - 1  # Less its mark.


def _style(node: LexborNode) -> dict[str, str]:
    """Give `display` and `visibility`, as far as the element's own markup sets them."""
    attributes = node.attributes
    if (not attributes and node.tag != "dialog") or node.tag in ("html", "body"):
        return {}  # A page that is hidden whole waits for a script to show it.
    is_hidden = attributes.get("hidden", "until-found") != "until-found" or (
        node.tag == "dialog" and "open" not in attributes
    )
    declared = dict(_STYLE.findall((attributes.get("style") or "").lower()))
    return {"display": "none"} | declared if is_hidden else declared


def is_shown(node: LexborNode) -> bool:
    style = _style(node)
    return style.get("display") != "none" and style.get("visibility") not in _INVISIBLE


def _children(node: LexborNode, *tags: str) -> Iterator[LexborNode]:
    return (c for c in node.iter() if c.tag in tags and _style(c).get("display") != "none")


def _span(cell: LexborNode, name: str) -> int:
    number = (text := cell.attributes.get(name)) and re.match(r"\s*\+?([0-9]{1,9})", text)
    return int(number[1]) if number else 1


class Page:
    def __init__(self, tree: LexborHTMLParser) -> None:
        self._tree = tree
        self._rows: dict[int, Row] = {}

    def text(self, node: LexborNode) -> str:
        return self.texts([node]).wholes[0]

    def texts(self, nodes: list[LexborNode]) -> Slices:
        """A node inside another takes its text from the walk of that one."""
        wanted = {node.mem_id for node in nodes}
        slices = Slices()
        for node in nodes:
            if node.mem_id not in slices:
                lines = self._walk(node, wanted)
                slices.add("".join(lines.pieces), lines.edges)
        return slices

    def tables(self) -> Iterator[LexborNode]:
        stack = [self._tree.root] if self._tree.root else []
        while stack:
            if (node := stack.pop()).is_element_node and node.tag not in _UNSEEN and is_shown(node):
                if node.tag == "table":
                    yield node
                stack += reversed(list(node.iter()))

    def rows(self, table: LexborNode) -> list[Row]:
        """Give the rows that are shown, with the head first and the foot last."""
        order = ("thead", "tbody", "tfoot")
        rows: list[Row] = []
        for group in sorted(_children(table, *order), key=lambda group: order.index(group.tag)):
            part = [Row(node, group.tag, {}, {}) for node in _children(group, "tr")]
            for at, row in enumerate(part):
                column = 0
                for cell in _children(row.node, "td", "th"):
                    while column in row.cells:
                        column += 1
                    row.own[column] = cell
                    end = column + min(_span(cell, "colspan") or 1, _MAX_COLUMN_SPAN)
                    for covered in part[at : at + (_span(cell, "rowspan") or len(part))]:
                        covered.cells.update(dict.fromkeys(range(column, end), cell))
            rows += (row for row in part if is_shown(row.node))
        return rows

    def _tabs(self, node: LexborNode) -> dict[int, int]:
        """Give how many tabs come before each cell of a row. A cell that is alone has no entry."""
        if node.mem_id not in self._rows and node.parent and (table := node.parent.parent):
            self._rows |= {row.node.mem_id: row for row in self.rows(table)}
        own = row.own if (row := self._rows.get(node.mem_id)) else {}
        steps = pairwise([0, *own]) if any(own) else ()
        return {own[column].mem_id: column - before for before, column in steps}

    @cached_property
    def _frames(self) -> set[int]:
        """The elements that hold a table or a heading. Such a cell lays out a page, not a value."""
        found: set[int] = set()
        for inner in self._tree.css("table, h1, h2, h3, h4, h5, h6"):
            node = inner.parent
            while node and node.mem_id not in found:
                found.add(node.mem_id)
                node = node.parent
        return found

    def _walk(self, root: LexborNode, wanted: Collection[int]) -> "_Lines":
        lines = _Lines()
        tabs: dict[int, int] = {}
        # Each node is on the stack twice: to be entered, and then to be left with its edge.
        stack: list[tuple[LexborNode, _Context, str | None]] = [(root, _ALONE, None)]
        while stack:
            node, context, edge = stack.pop()
            if edge is not None:
                lines.leave(node.mem_id, edge)
            elif node.is_text_node:
                lines.write(node.text_content or "", context)
            elif node.is_element_node:
                tag, key, style = node.tag or "", node.mem_id, _style(node)
                if node is not root and (tag in _UNSEEN or style.get("display") == "none"):
                    continue
                if tag == "tr":
                    tabs |= self._tabs(node)
                if tabs.get(key):
                    lines.tab(tabs[key])
                if key in tabs and key not in self._frames:
                    context = _Context(context.is_verbatim, True, context.is_invisible)
                if tag in _VERBATIM:
                    context = context._replace(is_verbatim=True)
                if "visibility" in style and node is not root:
                    context = context._replace(is_invisible=style["visibility"] in _INVISIBLE)
                edge = _EDGES.get(tag, "block" if style.get("display") in _BLOCK_STYLES else "")
                if context.is_one_line and edge in ("block", "br"):
                    edge = "space"
                # Such a node has another text when it is read alone, so it is walked again.
                is_as_alone = not (context.is_one_line or context.is_invisible)
                lines.enter(key if key in wanted and is_as_alone else None, edge)
                stack.append((node, context, "" if edge == "br" else edge))
                stack += [(child, context, None) for child in node.iter(include_text=True)][::-1]
        return lines


class _Context(NamedTuple):
    is_verbatim: bool = False
    is_one_line: bool = False
    """Within a cell of a row, where a line end would put the rest under the wrong heading."""
    is_invisible: bool = False


_ALONE = _Context()


class _Lines:
    """Text so far. What parts it from the next text is held back until there is some."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.edges: dict[int, list[int]] = {}
        self._length = 0
        self._unplaced: list[int] = []  # Nodes that were entered, and have no text yet.
        self._gap: set[str] = set()
        self._line_ends = 0

    def enter(self, key: int | None, edge: str) -> None:
        if edge:
            self._gap.add(edge)
            self._line_ends += edge == "br"
        if key is not None:
            self.edges[key] = []
            self._unplaced.append(key)

    def leave(self, key: int, edge: str) -> None:
        if key in self.edges:
            if not self.edges[key]:
                self.edges[self._unplaced.pop()].append(self._length)
            self.edges[key].append(self._length)
        if edge in _SET_APART:
            self._gap.discard(edge)
            self._gap.add("apart")
        elif edge:
            self._gap.add(edge)

    def tab(self, count: int) -> None:
        self._gap &= {"tr"}
        self._put("\t" * count)

    def write(self, text: str, context: _Context) -> None:
        if context.is_invisible:
            self._gap.add("space")
        elif context.is_verbatim and not context.is_one_line:
            self._put(text)
        else:
            text = _SPACE.sub(" ", text)
            if text[:1] == " ":
                self._gap.add("space")
            self._put(text.strip(" "))
            if text[-1:] == " ":
                self._gap.add("space")

    def _put(self, text: str) -> None:
        if not text:
            return
        between = self._between(self.pieces[-1][-1], text) if self._gap and self.pieces else ""
        self._gap.clear()
        self._line_ends = 0
        self._length += len(between)
        while self._unplaced:
            self.edges[self._unplaced.pop()].append(self._length)
        self._length += js_length(text)
        self.pieces.append(between + text)

    def _between(self, last: str, text: str) -> str:
        gap = self._gap
        if last == "\t" and "tr" not in gap:
            return ""
        if "br" in gap:
            return "\n" * self._line_ends
        if "tr" in gap or "block" in gap:
            return "" if last == "\n" else "\n"
        space = " " * ("space" in gap)
        is_number, follows_digit = _SIGNED_DIGIT.match(text), last.isdigit()
        if "sup" in gap and (is_number or (follows_digit and _LETTER_OF_A_POWER.match(text))):
            return f"{space}^"
        if is_number and follows_digit:
            return space or ("_" if "sub" in gap else " ")
        return space
