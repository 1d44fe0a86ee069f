"""`XML.parse`, on expat."""

import json
import pyexpat
import re
from typing import Any, NoReturn

from codemode._core.sandbox.worker.documents import MAX_DEPTH, Malformed

_SPACE = " \t\r\n"
_OTHER_ENTITY = re.compile(r"&(?!#|(?:amp|lt|gt|quot|apos);)")
_DECLARATION = re.compile(r"\A<\?xml\s[^>]*\?>")
_STANDALONE = '<?xml version="1.0" standalone="yes"?>\n'
_FOR_HTML = "For HTML, use HTML.select(html, css)"
_ADVICE = {
    "undefined entity": (
        "XML knows only &amp; &lt; &gt; &quot; &apos; and numbers, and an external DTD is never "
        f"read. {_FOR_HTML}"
    ),
    "mismatched tag": _FOR_HTML,
    "not well-formed (invalid token)": "In text, write & as &amp; and < as &lt;",
    "junk after document element": "Put several elements inside one: `<all>${text}</all>`",
    "no element found": "The text is empty or cut short",
}


def parse(text: str, arrays: list[str]) -> str:
    return json.dumps(_Reader(set(arrays)).read(text))


class _Element:
    def __init__(self, attributes: dict[str, str], text_start: int) -> None:
        self.fields: dict[str, Any] = {f"@{name}": value for name, value in attributes.items()}
        self.text_start = text_start
        self.has_text = False


class _Reader:
    def __init__(self, arrays: set[str]) -> None:
        self._arrays = arrays
        self._open = [_Element({}, 0)]
        self._texts: list[str] = []
        self._lines_skipped = 0
        self._parser = parser = pyexpat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._text
        parser.EntityDeclHandler = self._check_entity

    def read(self, text: str) -> dict[str, Any]:
        # Unless a document stands alone, expat drops an unknown entity from an attribute unsaid.
        body = _DECLARATION.sub(lambda old: re.sub(".", " ", old[0]), text.lstrip(_SPACE), count=1)
        self._lines_skipped = text.count("\n") - body.count("\n") - 1
        try:
            self._parser.Parse(_STANDALONE + body, True)
        except pyexpat.ExpatError as error:
            fault = str(pyexpat.ErrorString(error.code))
            if "amplification" in fault:
                fault = "its entities expand to over 100 times its size"
            self._fail(f"{fault}. {_ADVICE[fault]}" if fault in _ADVICE else fault)
        return self._open[0].fields

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        if len(self._open) > MAX_DEPTH:
            self._fail(f"it is nested over {MAX_DEPTH} deep")
        self._open.append(_Element(attributes, len(self._texts)))

    def _text(self, text: str) -> None:
        self._texts.append(text)
        if text.strip(_SPACE):
            self._open[-1].has_text = True

    def _end(self, name: str) -> None:
        element = self._open.pop()
        is_verbatim = element.fields.get("@xml:space") == "preserve"
        has_text = element.has_text or (is_verbatim and all(f[0] == "@" for f in element.fields))
        text = "".join(self._texts[element.text_start :]) if has_text else ""
        text = text if is_verbatim else text.strip(_SPACE)
        value = (
            element.fields | {"#text": text} if text and element.fields else element.fields or text
        )
        siblings = self._open[-1].fields
        if name not in siblings:
            siblings[name] = [value] if name in self._arrays else value
        elif isinstance(siblings[name], list):
            siblings[name].append(value)
        else:
            siblings[name] = [siblings[name], value]

    def _check_entity(self, name: str, is_parameter: int, value: str | None, *_: object) -> None:
        if value is None:
            self._fail(f"the entity {name} is external, and those are never read")
        if _OTHER_ENTITY.search(value):
            self._fail(f"the entity {name} refers to another, and so could expand without end")

    def _fail(self, message: str) -> NoReturn:
        line = self._parser.CurrentLineNumber + self._lines_skipped
        raise Malformed(f"line {line}, column {self._parser.CurrentColumnNumber + 1}: {message}")
