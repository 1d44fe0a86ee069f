"""One operation of a document, in the same terms for Swagger 2.0 and OpenAPI 3."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from codemode._core.util.text import shorten
from codemode.openapi.content import Results, choices_in, files_in, media_types
from codemode.openapi.document import OpenAPIError, is_true, member
from codemode.openapi.media import Kind, kind_of
from codemode.openapi.paths import SLOT, read_template
from codemode.openapi.routes import Route
from codemode.openapi.schemas import BINARY, Converted, Schemas, Use

Place: TypeAlias = tuple[str, str]
"""A parameter's location and name. A header's name is in lower case."""

SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY")
BODY, CONTENT_TYPE, WITH_HEADERS = "body", "content_type", "with_headers"
TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
MAX_DESCRIPTION_LENGTH = 2000

_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "tabDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
_COLLECTIONS = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}
_NOT_FOR_THE_MODEL = re.compile(
    "accept(-encoding)?|(proxy-)?authorization|connection|content-(length|type)|cookie|host"
    "|transfer-encoding|upgrade|x-(http-)?method(-override)?"
)
_MERGE_PATCH = re.compile(r"(?i)merge-patch\+json")
_RESOURCE_NAME = re.compile(r"\^?(\w+/.*\[\^/\].*?)\$?")  # As in `^shelves/[^/]+$`.
_SPANNING_FLAGS = ("allowReserved", "x-ms-skip-url-encoding", "x-multi-segment")
_WITH_HEADERS = {"type": "boolean", "description": "Gives `{status, headers, body}` instead."}


class Parameter(NamedTuple):
    """A parameter, or a field of a form."""

    name: str
    location: str = "query"
    style: str = "form"
    explode: bool = True
    media_type: str | None = None
    """With one, the value is written as that type, and not by its style. Empty: as it suits."""
    is_file: bool = False
    has_segments: bool = False
    """Whether its slashes are those of the path."""
    is_empty_by_default: bool = False


_ACCEPT = Parameter("accept", "header", "simple")


@dataclass(frozen=True, slots=True, kw_only=True)
class Body:
    kind: Kind
    media_type: str
    has_choice: bool
    """Whether an argument may name another media type."""
    fields: Mapping[str, Parameter]


def place_of(location: str, name: str) -> Place:
    return location, name.lower() if location == "header" else name


class Operation:
    """What the model is shown of an operation, and how its arguments become a request.

    Args:
        templates: The paths of all the document's operations, by method.
        hosts_own: The parameters that the host fills in, which the model never sees.
        headers_are_optional: Whether the host may fill in any header.
    """

    def __init__(
        self,
        route: Route,
        schemas: Schemas,
        *,
        templates: Mapping[str, list[str]],
        hosts_own: Collection[Place],
        headers_are_optional: bool,
    ) -> None:
        self._schemas, self._spec, self.templates = schemas, route.spec, templates
        self._document, self._composition = schemas.document, schemas.composition
        self.method, self.is_safe = route.method, route.method in SAFE_METHODS
        listed = self._listed_parameters()
        in_path = {name: each for (location, name), each in listed.items() if location == "path"}
        self.path, self.query, self._spanning = read_template(route.path, in_path)
        # The template has the last word, since documents often disagree with their own.
        slots = SLOT.findall(self.path + self.query)
        listed = {("path", name): in_path.get(name, {"name": name}) for name in slots} | {
            place: each for place, each in listed.items() if place[0] != "path"
        }
        self.is_path_pinned = False
        """Whether a pattern says which segments the path has, so that it can be no other's."""
        self.description = self._description()
        self.parameters: dict[str, Parameter] = {}
        """By the name of the argument."""
        self.body: Body | None = None
        self._arguments: dict[str, Any] = {}
        self._required: list[str] = []
        self._parts: list[Converted] = []
        self.results = Results(route, schemas)
        self.places = frozenset(listed)
        own_names = self._read_body(listed) | {WITH_HEADERS: _WITH_HEADERS}
        offered = {
            place: parameter
            for place, parameter in listed.items()
            if place[0] not in ("body", "formData")
            and (place not in hosts_own or place[0] == "path")
            and not (place[0] == "header" and _NOT_FOR_THE_MODEL.fullmatch(place[1]))
        }
        uses = Counter([*own_names, *(str(each["name"]) for each in offered.values())])
        for (location, _), parameter in offered.items():
            name = str(parameter["name"])
            argument = name if uses[name] == 1 else f"{location}_{name}"
            while argument != name and argument in uses:
                argument += "_"
            is_optional = location == "header" and headers_are_optional
            self._add_parameter(argument, location, parameter, is_optional=is_optional)
        if len(self.results.offered) > 1 and ("header", "accept") not in hosts_own:
            self._add_accept("header_accept" if "accept" in uses else "accept")
        arguments = {"type": "object", "properties": self._arguments | own_names}
        closed = {"required": self._required, "additionalProperties": False}
        self.schema = schemas.complete(arguments | closed, self._parts)

    def expected(self, arguments: Mapping[str, Any]) -> dict[str, Kind | None]:
        """Give the media types that a call asks for, each with its declared kind of result."""
        chosen = (arguments.get(name) for name, each in self.parameters.items() if each is _ACCEPT)
        if media_type := next(chosen, None):
            return {media_type: self.results.offered.get(media_type)}
        return self.results.usual

    def _add_accept(self, argument: str) -> None:
        self.parameters[argument] = _ACCEPT
        note = "Another type of result: text, or else bytes."
        if "*" in (listed := ", ".join(self.results.offered)):
            self._arguments[argument] = {"type": "string", "description": f"{note} {listed}"}
        else:
            self._arguments[argument] = {"enum": [*self.results.offered], "description": note}

    def _description(self) -> str:
        summary, more = (str(self._spec.get(k) or "").strip() for k in ("summary", "description"))
        lines = ["Deprecated." if self._spec.get("deprecated") is True else ""]
        lines += [more] if more.startswith(summary) else [summary, more]
        prose = shorten("\n".join(filter(None, lines)), MAX_DESCRIPTION_LENGTH)
        return f"{prose}\n{self.method} {self.path}".lstrip()

    def _listed_parameters(self) -> dict[Place, Mapping[str, Any]]:
        listed: dict[Place, Mapping[str, Any]] = {}
        shared = member(self._spec, "path_parameters", list)
        for each in [*shared, *member(self._spec, "parameters", list)]:
            parameter = self._document.resolved(each, "a parameter")
            location, name = str(parameter.get("in")), parameter.get("name")
            location = "formData" if location.lower() == "formdata" else location.lower()
            if name == "" and location in _STYLES:  # An empty row, as Postman exports it.
                continue
            if location not in (*_STYLES, "body", "formData") or (
                name in (None, "") and location != "body"
            ):
                raise OpenAPIError(f"the parameter {name!r:.60} needs a `name` and a known `in`")
            if location == "header" and not TOKEN.fullmatch(str(name)):
                raise OpenAPIError(f"{name!r:.60} is no name for a header")
            listed[place_of(location, str(name))] = parameter
        return listed

    def _add_parameter(
        self, argument: str, location: str, spec: Mapping[str, Any], *, is_optional: bool
    ) -> None:
        media_type, content = next(iter(member(spec, "content").items()), (None, None))
        holder = spec if media_type is None else self._document.resolved(content or {}, "content")
        # In Swagger 2.0, a parameter is its own schema.
        self._arguments[argument] = self._described(holder.get("schema", spec), "request", spec)
        if location == "path" or (is_true(spec.get("required")) and not is_optional):
            self._required.append(argument)
        parameter = self._parameter(str(spec["name"]), location, spec, media_type)
        if location == "path":
            parameter = parameter._replace(has_segments=self._read_segments(argument, spec))
        if self._arguments[argument].get("default") == []:
            parameter = parameter._replace(is_empty_by_default=True)
        self.parameters[argument] = parameter

    def _read_segments(self, argument: str, spec: Mapping[str, Any]) -> bool:
        """Say whether a path parameter spans segments, and hold it to those that it should have."""
        name, schema = str(spec["name"]), self._arguments[argument]
        own = _RESOURCE_NAME.fullmatch(schema.get("pattern", ""))
        if pattern := f"^(?:{own[1]})$" if own else self._spanning.get(name):
            self._arguments[argument], self.is_path_pinned = schema | {"pattern": pattern}, True
        is_flagged = any(is_true(spec.get(flag)) for flag in _SPANNING_FLAGS)
        return bool(pattern) or name in self._spanning or is_flagged

    def _parameter(
        self, name: str, location: str, spec: Mapping[str, Any], media_type: Any, **more: Any
    ) -> Parameter:
        styles = _STYLES[location]
        if self._document.is_swagger:
            collection = str(spec.get("collectionFormat"))
            style, explode = _COLLECTIONS.get(collection, styles[0]), collection == "multi"
        else:
            style = spec["style"] if spec.get("style") in styles else styles[0]
            explode = is_true(spec.get("explode", style == "form"))
        written_as = None if media_type is None else str(media_type)
        return Parameter(name, location, style, explode, written_as, **more)

    def _described(self, node: Any, use: Use, holder: Mapping[str, Any]) -> dict[str, Any]:
        self._parts.append(made := self._schemas.convert(node, use))
        schema = made.schema if isinstance(made.schema, dict) else {}
        prose = holder.get("description")
        is_new = isinstance(prose, str) and prose and prose is not schema.get("description")
        return schema | {"description": prose} if is_new else schema

    def _request_body(self, listed: Mapping[Place, Mapping[str, Any]]) -> Mapping[str, Any]:
        """Give the request's body as OpenAPI 3 would describe it."""
        consumes = media_types(self._document, self._spec, "consumes")
        if form := {name: each for (where, name), each in listed.items() if where == "formData"}:
            required = [name for name, each in form.items() if is_true(each.get("required"))]
            schema = {"type": "object", "properties": form, "required": required}
            forms = [each for each in consumes if kind_of(each) in ("form", "multipart")]
            forms = forms or ["application/x-www-form-urlencoded", "multipart/form-data"]
            content: dict[str, Any] = {each: {"schema": schema, "encoding": form} for each in forms}
            return {"required": bool(required), "content": content}
        if body := next((each for (where, _), each in listed.items() if where == "body"), None):
            content = {each: {"schema": body.get("schema")} for each in consumes or ["*/*"]}
            return {**body, "content": content}
        return self._document.resolved(self._spec.get("requestBody") or {}, "the requestBody")

    def _read_body(self, listed: Mapping[Place, Mapping[str, Any]]) -> dict[str, Any]:
        """Give the arguments that the body takes."""
        spec = self._request_body(listed)
        if not (choices := choices_in(member(spec, "content"), self._schemas)):
            return {}
        kind, media_type, media = choices[0]
        node = media.get("schema")
        if kind in ("text", "bytes"):
            if kind == "bytes" or not self._composition.is_text(node):
                node = BINARY if kind == "bytes" else {"type": "string"}
            spec = {"description": media_type, **spec}
        alike = [
            name for k, name, m in choices if (k, m.get("schema")) == (kind, media.get("schema"))
        ]
        is_patch = any(map(_MERGE_PATCH.search, alike))
        use: Use = "multipart" if kind == "multipart" else "patch" if is_patch else "request"
        schema = self._described(node, use, spec)
        if is_true(spec.get("required")):
            self._required.append(BODY)
        elif schema.get("properties") == {} and schema.get("additionalProperties") is False:
            return {}
        arguments = {BODY: schema}
        has_choice = len(alike) > 1 and (is_patch or media_type != "application/json")
        if kind in ("text", "bytes") and any("*" in name for name in alike):
            arguments[CONTENT_TYPE] = {"type": "string", "description": ", ".join(alike)}
        elif has_choice and kind_of(media_type) == kind:
            arguments[CONTENT_TYPE] = {"enum": alike, "default": media_type}
        if "*" in media_type:
            usual = {"json": "application/json", "text": "text/plain"}
            media_type = usual.get(kind, "application/octet-stream")
        fields = self._form_fields(media) if kind in ("form", "multipart") else {}
        self.body = Body(
            kind=kind, media_type=media_type, has_choice=CONTENT_TYPE in arguments, fields=fields
        )
        return arguments

    def _form_fields(self, media: Mapping[str, Any]) -> dict[str, Parameter]:
        encodings, files, fields = member(media, "encoding"), files_in(media, self._composition), {}
        for name in dict.fromkeys([*files, *encodings]):
            encoding = member(encodings, name)
            has_style = self._document.is_swagger or {"style", "explode"} & encoding.keys()
            media_type = None if has_style else encoding.get("contentType", "")
            fields[name] = self._parameter(
                name, "query", encoding, media_type, is_file=name in files
            )
        return fields
