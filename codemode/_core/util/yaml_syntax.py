"""Parses YAML into rapidyaml's tree, and makes up for what that library gets wrong.

Where it would misread or refuse a text, a stand-in is put in first, and taken out of each scalar
afterwards. No line is added, so line numbers hold.
"""

import re
from bisect import bisect_left
from contextlib import suppress
from functools import reduce
from itertools import pairwise

import ryml

_BYTES_PER_NODE = 32
_ALLOWED = re.compile("[ -~\n\t\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]*")
_MARK, _ESCAPE_MARK = "\U0010fffd\U0010fffc", "\U0010fffd\U0010fffb"  # Private, and so in no text.
# It garbles a quoted text that grows as its escapes are replaced, which only these can cause.
_LONG_ESCAPES = {r"\L": r"\U00002028", r"\P": r"\U00002029"}
# It drops an empty line that follows an escaped line end.
_ESCAPE_BEFORE_GAP = re.compile(r"\\(?=\n[ \t]*\n)")
# It takes only a space after `:` and `-`, where YAML also allows a tab.
_BEFORE_TAB = re.compile(r"(?<=[:-])(?=\t(?![ \t]*-\s))")
_TAB_AS_INDENT = re.compile(r"^[-?]\t|:\t")
# It writes past an array at the third tag, or the third anchor, that awaits one value. No valid
# text has one, so a match is in a scalar or in a text that is at fault. A mark makes it harmless.
_NAME = r"(?:(?<=!)<[^>\n]*+>|[^ \t\n,]*+)"
_THIRD_PROPERTIES = [
    re.compile(rf"{sign}(?<![\w!&].)(?=({_NAME}{gap}{sign}{_NAME}{gap}){sign})")
    for sign, other in ("!&", "&!")
    for gap in [rf"(?:[ \t\n\ufeff]|[#%].*|\.\.\.|---|{other}{_NAME})*+"]
]
_TAG_DIRECTIVE = re.compile(r"(?m)^%TAG .*")
# After a list that is not indented, it refuses a key such as GitLab's `.template`.
_BEFORE_ODD_KEY = re.compile(r"(?m)^ *+(?!---\s|\.\.\.\s)(?=(?:\.|[-:?]\S).*:(?!\S))")

# People leave a closing bracket, or the rest of a quoted text, as far left as its key. YAML 1.2
# forbids that, but Kubernetes, Ansible and PyYAML all read it.
_QUOTED = r""""(?:[^"\\]|\\[\s\S])*+"|'(?:[^']|'')*+'"""
_BRACKETS = reduce(
    lambda inner, _: rf"[\[{{](?:(?<!\w)(?:{_QUOTED})|\s#.*|[^][{{}}]|{inner})*+[]}}]",
    range(9),
    "(?!)",
)
_VALUE = (
    rf"""(?m)^ *+(?:(?:- +)*+(?>(?:{_QUOTED}|[^\s#"']).*?: +)|(?:- +)++)(?:[!&]\S+ +)*+"""
    rf"(?:(?P<flow>{_QUOTED}|{_BRACKETS})(?!:)"
    r"|[|>].*\n(?: *\n)*+(?P<indent> +).*(?:\n(?:(?P=indent).*| *$))*+)"  # A block, to pass over.
)


class InvalidYAML(Exception):
    def __init__(self, line: int, column: int, problem: str) -> None:
        super().__init__(line, column, problem)
        self.line, self.column, self.problem = line, column, problem


class Syntax:
    """The tree of one text. Raises `InvalidYAML`."""

    def __init__(self, text: str) -> None:
        self._text = re.sub("\r\n?", "\n", text) if "\r" in text else text
        self._stand_ins: dict[str, str] = {}  # What was put in the text, and in place of what.
        if (allowed := _ALLOWED.match(self._text)) and (end := allowed.end()) < len(self._text):
            problem = f"YAML does not allow control characters. Remove U+{ord(self._text[end]):04X}"
            raise self._invalid(self._text[:end], problem)
        self._prevent_misreadings()
        with suppress(InvalidYAML):
            self.tree = self._parse()
            return
        self._prevent_refusals()
        self.tree = self._parse()

    def text(self, node: int, view: memoryview | None, is_plain: bool = False) -> str:
        """Decode a scalar, a name or a tag of the node."""
        try:
            text = view.tobytes().decode() if view else ""
        except UnicodeDecodeError:  # JSON escapes an emoji as two halves.
            halves = str(view or b"", "utf-8", "surrogatepass")
            text = halves.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if not self._stand_ins:
            return text
        if is_plain and _TAB_AS_INDENT.search(text):
            raise self.fault(node, "a tab cannot indent. Indent with spaces, not tabs")
        if is_plain and text.startswith((f"{_MARK}!", f"{_MARK}&")):
            raise self.fault(node, "a value has several tags or anchors")
        return self._restored(text)

    def fault(self, node: int, problem: str) -> InvalidYAML:
        """Find the node's place, and spoil the tree in doing so.

        A node has no position, but its text is a view of the buffer. So the view changes when
        the buffer is cleared up to it.
        """
        tree, buffer = self.tree, self._buffer
        views = (
            tree.key(near) if tree.has_key(near) else tree.val(near) if tree.has_val(near) else None
            for near in range(node, tree.size())
        )
        view = next((each for each in views if each), b"\0")

        def is_reached(offset: int) -> bool:
            buffer[:] = bytes(offset + 1).ljust(len(buffer), b"\1")
            return view[0] == 0

        return self._invalid(
            self._before(bisect_left(range(len(buffer)), True, key=is_reached)), problem
        )

    def _prevent_misreadings(self) -> None:
        for third in _THIRD_PROPERTIES:
            searched = self._text
            if "%TAG" in searched:  # Its handle and prefix look like tags.
                searched = _TAG_DIRECTIVE.sub(lambda line: "%" * len(line[0]), searched)
            if ends := sorted({found.end(1) for found in third.finditer(searched)}):
                parts = pairwise([0, *ends, len(self._text)])
                self._text = _MARK.join(self._text[start:end] for start, end in parts)
                self._stand_ins[_MARK] = ""
        if "\t" in self._text:
            self._text = _BEFORE_TAB.sub(self._spaces(), self._text)
        for short, long in _LONG_ESCAPES.items():
            if short in self._text and long not in self._text:
                self._text, self._stand_ins[long] = self._text.replace(short, long), short
        if _ESCAPE_BEFORE_GAP.search(self._text):
            self._text = _ESCAPE_BEFORE_GAP.sub(rf"\\/{_ESCAPE_MARK}", self._text)
            self._stand_ins |= {
                rf"\/{_ESCAPE_MARK}": "\\",
                f"/{_ESCAPE_MARK}": "",
            }  # Double quotes leave the last.

    def _prevent_refusals(self) -> None:
        self._text = _BEFORE_ODD_KEY.sub(rf"\g<0>{_MARK}", self._text)
        self._stand_ins[_MARK] = ""
        line_start = f"\n{self._spaces()}"

        def indented(value: re.Match[str]) -> str:
            return (
                re.sub(r"\n(?!---|\.\.\.|\t)", line_start, value[0]) if value["flow"] else value[0]
            )

        self._text = re.sub(_VALUE, indented, self._text)

    def _spaces(self) -> str:
        """Give a stand-in for nothing: a run of spaces that the text lacks."""
        spaces = " " * 64
        while spaces in self._text and spaces not in self._stand_ins:
            spaces *= 2
        self._stand_ins[spaces] = ""
        return spaces

    def _restored(self, text: str) -> str:
        for stand_in, original in self._stand_ins.items():
            text = text.replace(stand_in, original)
        return text

    def _parse(self) -> ryml.Tree:
        self._buffer = bytearray(self._text.encode() or b"\n")
        tree = ryml.Tree()
        tree.reserve(len(self._buffer) // _BYTES_PER_NODE + 1)  # Growing takes longer than parsing.
        try:
            return ryml.parse_in_place(self._buffer, tree)
        except ryml.ExceptionParse as error:
            before = self._before(error.errdata_parse.ymlloc.offset)
            problem = error.msg.replace("parse error", "this is not expected here")
        except ryml.ExceptionBasic as error:
            if "alloc" in error.msg:
                raise MemoryError from None
            before, problem = "", "a document that follows `...` is malformed"
        if "containers as keys" in problem:
            problem = "a key is a mapping or a list. Quote text such as {{ name }}"
        elif re.match(r'\s*\t *[^\s"{}\]]', self._text[before.rfind("\n") + 1 :]):
            problem += ". Indent with spaces, not tabs"
        raise self._invalid(before, problem)

    def _before(self, offset: int) -> str:
        return self._text.encode()[:offset].decode(errors="ignore")

    def _invalid(self, before: str, problem: str) -> InvalidYAML:
        column = len(self._restored(before.rpartition("\n")[2])) + 1
        return InvalidYAML(before.count("\n") + 1, column, problem)
