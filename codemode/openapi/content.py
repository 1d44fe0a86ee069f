"""The media types that an operation takes and gives, and the type of its result."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, get_args

from codemode.openapi.composition import Composition
from codemode.openapi.document import OBJECT, Document, OpenAPIError, member
from codemode.openapi.media import Kind, kind_of
from codemode.openapi.routes import Route
from codemode.openapi.schemas import BINARY, Converted, Schemas

_EASIEST_FIRST = get_args(Kind)
_RESULT_TYPES = {None: True, "text": {"type": "string"}, "bytes": BINARY}


class Choice(NamedTuple):
    kind: Kind
    media_type: str
    media: Mapping[str, Any]


def media_types(document: Document, spec: Mapping[str, Any], key: str) -> list[str]:
    """Read Swagger 2.0's `consumes` or `produces`."""
    listed = spec.get(key) or document.root.get(key) or []
    return list(map(str, listed if isinstance(listed, list) else [listed]))


def choices_in(content: Mapping[Any, Any], schemas: Schemas) -> list[Choice]:
    """List the media types of a body, from the easiest for a cell to the hardest."""
    composition, choices = schemas.composition, []
    for media_type, each in content.items():
        media_type = str(media_type) or "*/*"
        if not (media_type.isascii() and media_type.isprintable()):
            raise OpenAPIError(f"{media_type!r:.60} is no media type")
        media = schemas.document.resolved(each or {}, "a media type")
        kind, schema = kind_of(media_type), media.get("schema")
        if kind in ("json", "bytes") and composition.is_binary(schema):
            kind = "bytes"
        elif "*" in media_type and kind in ("json", "bytes") and schema:
            kind = "json"
        elif kind == "multipart" and len(content) > 1 and composition.is_binary(schema):
            continue  # It has no field to put the file in.
        choices.append(Choice(kind, media_type, media))

    def rank(choice: Choice) -> tuple[bool, int, bool, bool]:
        kind, media_type, media = choice
        has_files = kind == "multipart" and bool(files_in(media, composition))
        is_plain = media_type.startswith("application/json") and "patch" not in media_type
        return not has_files, _EASIEST_FIRST.index(kind), not is_plain, "json-patch" in media_type

    return sorted(choices, key=rank)


def files_in(media: Mapping[str, Any], composition: Composition) -> list[str]:
    fields = composition.properties(media.get("schema")).items()
    return [name for name, each in fields if composition.is_binary(each, or_items=True)]


class Results:
    def __init__(self, route: Route, schemas: Schemas) -> None:
        self._route, self._schemas = route, schemas
        self.statuses = {str(code): each for code, each in member(route.spec, "responses").items()}
        self.offered: dict[str, Kind | None] = {}
        """The media types on offer, each with the kind of result that it declares."""
        self.usual: dict[str, Kind | None] = {}
        """Those to ask for unless a call chooses."""
        codes = sorted(code for code in self.statuses if code.startswith("2"))
        parts = list(map(self._read, codes or self.statuses.keys() & {"default"}))
        if not self.usual and (not codes or set(codes) - {"204", "205"}):
            self.usual["*/*"] = None
        self.schema = schemas.complete(_any_of(part.schema for part in parts), parts)
        # Servers that also serve browsers answer a bare `*/*` with a page or a redirect.
        is_open = self.usual in ({}, {"*/*": None}, {"*/*": "json"})
        self.accept = "application/json, */*;q=0.8" if is_open else ", ".join(self.usual)

    def _read(self, code: str) -> Converted:
        route, document = self._route, self._schemas.document
        response = document.resolved(self.statuses[code] or {}, f"the response {code}")
        content = member(response, "content")
        if response.get("schema"):
            produces = media_types(document, route.spec, "produces")
            content = dict.fromkeys(produces or ["*/*"], response)
        if code in ("204", "205") or route.method == "HEAD":
            return Converted({"type": "null"})
        if not (choices := choices_in(content, self._schemas)):
            return Converted()
        self.offered |= {choice.media_type: self._declared_kind(*choice) for choice in choices}
        kind, media_type, media = choices[0]
        self.usual[media_type] = declared = self.offered[media_type]
        node = media.get("schema")
        if "*" in media_type and isinstance(node, OBJECT) and node.get("format") == "byte":
            # Java's byte[], whose response may well be a file.
            return Converted({"anyOf": [BINARY, {"type": "string"}]})
        if kind == "json":
            return self._schemas.convert(node, "result")
        return Converted(_RESULT_TYPES[declared])

    def _declared_kind(self, kind: Kind, media_type: str, media: Mapping[str, Any]) -> Kind | None:
        node, composition = media.get("schema"), self._schemas.composition
        if kind == "json":  # The text `12` must not become a number.
            return "text" if composition.is_text(node) else kind if node else None
        if media_type == "*/*" and not node:
            return None
        return "bytes" if kind == "bytes" or composition.is_binary(node) else "text"


def _any_of(schemas: Iterable[Any]) -> dict[str, Any]:
    """Unite the responses' schemas. One with no schema beside one that has is taken as empty."""
    listed = list(schemas)
    typed = [each for each in listed if isinstance(each, dict)]
    if typed and len(typed) < len(listed):
        typed.append({"type": "null"})
    distinct = [each for at, each in enumerate(typed) if each not in typed[:at]]
    return {"anyOf": distinct} if len(distinct) > 1 else next(iter(distinct), {})
