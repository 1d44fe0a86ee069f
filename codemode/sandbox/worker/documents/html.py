"""`HTML`. Lexbor builds the tree as a browser would, and this lays its text out in lines."""

import json
import re
from collections.abc import Collection
from functools import lru_cache

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from codemode.sandbox.worker.documents import Malformed

# Marks in the text while its white space is collapsed. No parsed text has a lone surrogate.
_BLOCK, _ROW, _SPACE, _LINE_END, _TAB = "\ud800", "\ud801", "\ud802", "\ud803", "\ud804"
_PROTECT = str.maketrans({" ": _SPACE, "\n": _LINE_END, "\t": _TAB})
_RESTORE = str.maketrans({_SPACE: " ", _LINE_END: "\n", _TAB: "\t"})
_GAP = re.compile(f"[ \t\r\n\f\xa0{_BLOCK}]+")
_AROUND_TAB = re.compile(f"[ {_BLOCK}]?{_TAB}[ {_BLOCK}]?")
_BREAKS = re.compile(f"[ {_BLOCK}{_ROW}{_LINE_END}]{{2,}}|[{_BLOCK}{_ROW}]")

_BLOCKS = """address article aside blockquote body caption center dd details dialog div dl dt
    fieldset figcaption figure footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li main menu
    nav ol option p pre section summary table textarea title ul"""
_EDGES = dict.fromkeys(_BLOCKS.split(), _BLOCK) | {"tr": _ROW}
_UNSEEN = {"head", "iframe", "noembed", "noframes", "noscript", "script", "style", "template"}
_VERBATIM = {"pre", "script", "style", "textarea"}
_TABLE_PART = re.compile(r"\s*<(?:t[rdh]|thead|tbody|tfoot|caption|colgroup)[\s>]", re.IGNORECASE)


def text(html: str) -> str:
    root = _parse(html).root
    return json.dumps(_texts([root])[0] if root else "")


def select(html: str, css: str) -> str:
    try:
        # A node that matches several selectors of a list is one match.
        nodes = list({node.mem_id: node for node in _parse(html).css(css)}.values())
    except SelectolaxError as error:
        raise Malformed(
            f"{json.dumps(css[:200])} is no CSS selector. In place of :contains(), :eq() or "
            ":first, filter the matches in JavaScript"
        ) from error
    return json.dumps(
        [
            (text, {name: value or "" for name, value in node.attributes.items()}, node.html)
            for node, text in zip(nodes, _texts(nodes), strict=True)
        ]
    )


@lru_cache(maxsize=1)  # A cell often puts several questions to one page.
def _parse(html: str) -> LexborHTMLParser:
    """Outside a table, the tags of rows and cells would be dropped."""
    return LexborHTMLParser(f"<table>{html}" if _TABLE_PART.match(html) else html)


def _texts(nodes: list[LexborNode]) -> list[str]:
    """A node inside another takes its text from the walk of that one."""
    wanted = {node.mem_id for node in nodes}
    found: dict[int, str] = {}
    for node in nodes:
        if node.mem_id not in found:
            found |= _walk(node, wanted)
    return [found[node.mem_id] for node in nodes]


def _walk(root: LexborNode, wanted: Collection[int]) -> dict[int, str]:
    pieces: list[str] = []
    found: dict[int, str] = {}
    # Each node is on the stack twice: to be entered, and then with where its text starts.
    stack: list[tuple[LexborNode, bool, int | None]] = [(root, False, None)]
    while stack:
        node, is_verbatim, start = stack.pop()
        tag = node.tag or ""
        if start is not None:
            if node.mem_id in wanted:
                found[node.mem_id] = _laid_out("".join(pieces[start:]))
            pieces.append(_EDGES.get(tag, ""))
        elif node.is_text_node:
            content = node.text_content or ""
            pieces.append(content.translate(_PROTECT) if is_verbatim else content)
        elif node.is_element_node and (node is root or tag not in _UNSEEN):
            if tag == "br":
                pieces.append(_LINE_END)
            elif tag in ("td", "th") and _follows_a_cell(node):
                pieces.append(_TAB)
            pieces.append(_EDGES.get(tag, ""))
            stack.append((node, is_verbatim, len(pieces)))
            is_verbatim = is_verbatim or tag in _VERBATIM
            children = list(node.iter(include_text=True))
            stack += [(child, is_verbatim, None) for child in reversed(children)]
    return found


def _follows_a_cell(cell: LexborNode) -> bool:
    before = cell.prev
    while before and before.tag not in ("td", "th"):
        before = before.prev
    return before is not None


def _laid_out(marked: str) -> str:
    marked = _GAP.sub(lambda gap: _BLOCK if _BLOCK in gap[0] else " ", marked)
    marked = _AROUND_TAB.sub(_TAB, marked).strip(f" {_BLOCK}{_ROW}{_LINE_END}")
    marked = _BREAKS.sub(lambda run: "\n" * max(1, run[0].count(_LINE_END)), marked)
    return marked.translate(_RESTORE)
