"""Parses TypeScript with tree-sitter. Offsets in the tree count characters."""

import re
from collections.abc import Iterator

from tree_sitter import Language, Node, Parser

from codemode.sandbox.loading import bare_extension
from codemode.sandbox.source.draft import Draft, Edit
from codemode.sandbox.source.outline import outline

_NOT_ASCII = re.compile(r"[^\x01-\x7f]")
_TEXT = {"string_fragment", "comment", "regex_pattern", "template_string", "string"}

# Types that the grammar lacks, or that models get slightly wrong.
_STUMBLING_BLOCKS = re.compile(
    r"\bfor\s*(?:await\s*)?\(\s*(?:const|let|var)\s+(?:[\w$]+|\[[^\]\n]*\]|\{[^}\n]*\})"
    r"(\s*:[^=\n]{1,200}?)\s(?:of|in)\s"
    r"|[:<|&,]\s*(import\([\"'][^\"'\n]*[\"']\)\.)(?=[A-Z])"
    r"|[<,]\s*((?:in\s+out|in|out)\s+)(?=[A-Z]\w*\s*(?:[,>=]|extends\b))"
    r"|\b(accessor[ \t]+)(?=[\w$#]+\s*[:=;])(?!(?:in|of|as|instanceof)\b)"
    r"|:\s*(?:string|number|boolean)(?:\[\])?(\?)(?=\s*[=,;)])"
    r"|(\bexport\s+type\s*\*.*?from\s*[\"'][^\"'\n]*[\"'])"
)
# This reads an outline.
_TYPE_WITH_BRACES = re.compile(
    r"(?<![\w$.])(?:export\s+)?(?:(?:declare\s+)?interface[ \t]+[\w$]+[\w$\s<>,.=]*+\{_*+\}"
    r"|(?:type[ \t]+[\w$]+\s*=|declare\s+(?:const|let|var)\s+[\w$]+\s*:)\s*\{_*+\}"
    r"(?=[ \t]*(?:;|\Z|\n(?!\s*[|&]))))"
)

_GRAMMAR = Language(bare_extension("tree_sitter_typescript", "_binding").language_typescript())


def parse(draft: Draft) -> tuple[Draft, Node]:
    """Give the tree, and the draft that it is of: types that derail the parser are left out."""
    root = _parse(draft.text)
    for repair in (_stumbling_blocks, _types_with_braces):
        if root.has_error and (edits := repair(draft.text, root)):
            draft = draft.edited(edits)
            root = _parse(draft.text)
    return draft, root


def descendants(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.named_children)


def text_of(node: Node | None, source: str) -> str:
    return source[node.start_byte : node.end_byte] if node else ""


def _parse(source: str) -> Node:
    narrow = _NOT_ASCII.sub(lambda match: " " if match[0].isspace() else "_", source)
    return Parser(_GRAMMAR).parse(narrow.encode()).root_node


def _stumbling_blocks(source: str, root: Node) -> list[Edit]:
    spans = (match.span(match.lastindex or 0) for match in _STUMBLING_BLOCKS.finditer(source))
    return [
        (start, end, "")
        for start, end in spans
        if (node := root.descendant_for_byte_range(start, start + 1)) and node.type not in _TEXT
    ]


def _types_with_braces(source: str, _: Node) -> list[Edit]:
    return [(*match.span(), ";") for match in _TYPE_WITH_BRACES.finditer(outline(source))]
