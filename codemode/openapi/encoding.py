"""Writes a call's arguments as an HTTP request, in which they stay data."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeAlias
from urllib.parse import quote

from codemode._core.tools.tool import InvalidArguments
from codemode._core.tools.values import to_json_data, walk
from codemode._core.util.steps import step
from codemode.openapi.media import encoding_of, kind_of
from codemode.openapi.operations import BODY, CONTENT_TYPE, Body, Operation, Parameter
from codemode.openapi.paths import SLOT, check_path

Pair: TypeAlias = tuple[str, str]
Part: TypeAlias = tuple[str, tuple[str | None, bytes, str | None]]

# Each value repeats the keys above it, so a form could be far larger than its arguments.
MAX_FIELDS = 20_000
MAX_KEY_LENGTH = 500

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


@dataclass(slots=True)
class Message:
    """A request, less its server and credentials. Paths, queries and cookies are escaped."""

    path: str = ""
    query: list[Pair] = field(default_factory=list)
    cookies: list[Pair] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    content: bytes | None = None
    parts: list[Part] | None = None


def escape(text: str) -> str:
    step()
    return quote(text, safe="")


def encode(operation: Operation, arguments: Mapping[str, Any]) -> Message:
    is_whole = operation.body and operation.body.kind not in ("form", "multipart")
    spelt_out = [value for name, value in arguments.items() if not (is_whole and name == BODY)]
    if any(islice(enumerate(walk(spelt_out)), MAX_FIELDS, None)):
        raise InvalidArguments(f"a URL and a form hold at most {MAX_FIELDS:,} values")
    _refuse_lost_filters(operation, arguments)
    message, slots = Message(headers={"accept": operation.results.accept}), {}
    for argument, parameter in operation.parameters.items():
        value = arguments.get(argument)
        if parameter.location == "path":
            slots[parameter.name] = _in_path(argument, parameter, value)
        elif value is None:
            continue
        elif parameter.location == "header":
            text = _joined(parameter, value, str)
            message.headers[parameter.name.lower()] = _in_header(argument, text)
        else:
            pairs = message.query if parameter.location == "query" else message.cookies
            pairs += _pairs(parameter, value, escape)
    fill = partial(SLOT.sub, lambda match: slots[match[1]])
    message.path = fill(operation.path)
    others = () if operation.is_path_pinned else operation.templates[operation.method]
    check_path(message.path, operation.path, others)
    if operation.query:
        fixed = [each.partition("=")[::2] for each in fill(operation.query).split("&")]
        message.query = overlaid(message.query, fixed)
    if operation.body and BODY in arguments:
        _add_body(message, operation.body, arguments)
    return message


def _refuse_lost_filters(operation: Operation, arguments: Mapping[str, Any]) -> None:
    """Refuse what only JSON can carry. Its field would be missing, which may well mean "all"."""
    fields = [(k, each, arguments[k]) for k, each in operation.parameters.items() if k in arguments]
    body, form = operation.body, arguments.get(BODY)
    if body and body.kind in ("form", "multipart") and isinstance(form, dict):
        fields += [(f"{BODY}.{name}", _form_field(body, name), form[name]) for name in form]
    is_of_one = operation.path.rstrip("/").endswith("}")
    changes_many = operation.method in ("DELETE", "PATCH", "PUT") and not is_of_one
    for name, parameter, value in fields:
        is_write_parameter = not operation.is_safe and name in operation.parameters
        if value is None:  # Mostly it means "not given", but in a filter it may mean "has none".
            is_lost = is_write_parameter and changes_many and parameter.location == "query"
        elif parameter.is_file or kind_of(parameter.media_type or "") == "json":
            is_lost = False
        elif operation.is_safe and parameter.is_empty_by_default and value == []:
            is_lost = False  # The document says that the two are the same.
        else:
            parts = [value] if parameter.media_type is not None else walk(value)
            is_lost = any(isinstance(part, list) and not _items(part) for part in parts)
            # For a read, `{}` is the usual way to ask for no filter.
            is_lost |= is_write_parameter and not _pairs(parameter, value, str)
        if is_lost:
            what = "null" if value is None else "empty or holds an empty list"
            raise InvalidArguments(
                f"{name} is {what}, which this request cannot carry: the server would act as if "
                "it were not given. Skip the call, or leave that out"
            )


def overlaid(pairs: list[Pair], winners: list[Pair]) -> list[Pair]:
    """Add `winners` to the pairs, and drop those that a server could take for one of them."""
    taken = {name.lower() for name, _ in winners}
    return [p for p in pairs if p[0].lower().partition("%5b")[0] not in taken] + winners


def joined(pairs: Iterable[Pair], separator: str = "&") -> str:
    return separator.join(f"{name}={value}" for name, value in pairs)


def _text(value: Any) -> str:
    value = to_json_data(value)
    return value if isinstance(value, str) else "" if value is None else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=to_json_data)


def _joined(parameter: Parameter, value: Any, escape: Callable[[str], str], by: str = ",") -> str:
    """Write a whole value as one text."""
    if parameter.media_type:
        return escape(_json(value) if kind_of(parameter.media_type) == "json" else _text(value))
    if parameter.style in _DELIMITERS:
        by = escape(_DELIMITERS[parameter.style])
    if isinstance(value, dict):
        between = "=" if parameter.explode else by
        return by.join(escape(key) + between + escape(_text(item)) for key, item in value.items())
    return by.join(escape(_text(item)) for item in (value if isinstance(value, list) else [value]))


def _pairs(parameter: Parameter, value: Any, escape: Callable[[str], str]) -> list[Pair]:
    name = parameter.name
    if parameter.media_type:
        return [(escape(name), _joined(parameter, value, escape))]
    if parameter.style == "deepObject":
        pairs = list(_bracketed(name, value))
    elif not parameter.explode:
        return [] if value in ([], {}) else [(escape(name), _joined(parameter, value, escape))]
    elif isinstance(value, dict):
        pairs = [(_key(key), _text(each)) for key in value for each in _items(value[key])]
    else:
        pairs = [(name, _text(item)) for item in _items(value)]
    return [(escape(key), escape(text)) for key, text in pairs]


def _key(name: str) -> str:
    if len(name) > MAX_KEY_LENGTH:
        raise InvalidArguments(f"the field {name!r:.60}… has over {MAX_KEY_LENGTH} characters")
    return name


def _items(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _bracketed(name: str, value: Any) -> Iterator[Pair]:
    if not isinstance(value, dict | list):
        yield name, _text(value)
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if "]" in str(key):  # Nothing escapes it, so the server would read another field.
            raise InvalidArguments(f"{name}: a key here cannot hold `]`, as {key!r:.60} does")
        yield from _bracketed(_key(f"{name}[{key}]"), item)


def _in_path(argument: str, parameter: Parameter, value: Any) -> str:
    if parameter.style == "matrix":
        text = "".join(f";{k}={v}" if v else f";{k}" for k, v in _pairs(parameter, value, escape))
    elif parameter.style == "label":
        text = "." + _joined(parameter, value, escape, "." if parameter.explode else ",")
    else:
        text = _joined(parameter, value, escape)
    if not text.replace("%2F", ""):
        raise InvalidArguments(f"{argument} is part of the path, and cannot be empty")
    return text.replace("%2F", "/") if parameter.has_segments else text


def _in_header(argument: str, text: str) -> str:
    if _CONTROL.search(text):
        raise InvalidArguments(f"{argument} is a header, and cannot hold a control character")
    return text.strip(" \t")


def _add_body(message: Message, body: Body, arguments: Mapping[str, Any]) -> None:
    value = arguments[BODY]
    if body.kind in ("form", "multipart") and not isinstance(value, dict):
        if value is None:
            return
        if body.kind == "multipart" or not isinstance(value, str):
            raise InvalidArguments(f"{BODY} is a form, and must be an object")
    if body.kind == "multipart":
        parts = [part for name, item in value.items() for part in _parts(body, _key(name), item)]
        # Servers that stream an upload need its fields first.
        message.parts = sorted(parts, key=lambda part: part[1][0] is not None)
        return
    chosen = arguments.get(CONTENT_TYPE) if body.has_choice else None
    media_type = _in_header(CONTENT_TYPE, chosen or body.media_type)
    if body.kind == "json":
        value = _json(value)
    elif isinstance(value, dict):
        value = joined(
            p for name, item in value.items() for p in _field(body, _key(name), item, escape)
        )
    elif isinstance(value, str) and not value.isascii():
        value, media_type = _as_declared(value, media_type)
    message.content, message.headers["content-type"] = _bytes(value), media_type


def _as_declared(text: str, media_type: str) -> tuple[bytes, str]:
    """Encode a text as its media type or its own markup says, and name the encoding if need be."""
    encoding = encoding_of(text.removeprefix("\ufeff").encode(), media_type)
    if media_type.startswith("text/") and "charset" not in media_type and encoding == "utf-8":
        media_type += "; charset=utf-8"
    try:
        return text.encode(encoding), media_type
    except UnicodeEncodeError as error:
        raise InvalidArguments(
            f"{BODY} is declared as {encoding}, which has no {text[error.start]!r}"
        ) from None


def _bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else _text(value).encode()


def _form_field(body: Body, name: str) -> Parameter:
    return body.fields.get(name) or Parameter(name=name, media_type="")


def _field(body: Body, name: str, value: Any, escape: Callable[[str], str]) -> list[Pair]:
    """Write a form's field. By default, a list repeats its field, and an object is JSON."""
    if value is not None and (known := _form_field(body, name)).media_type != "":
        return _pairs(known, value, escape)
    return [(escape(name), escape(_text(item))) for item in _items(value)]


def _parts(body: Body, name: str, value: Any) -> Iterator[Part]:
    known = _form_field(body, name)
    media_type = (known.media_type or "").partition(",")[0].strip()
    media_type = "" if "*" in media_type else _in_header(name, media_type)
    if known.is_file or any(isinstance(item, bytes) for item in _items(value)):
        for item in _items(value):
            file = item if isinstance(item, dict) and "content" in item else {"content": item}
            chosen = _in_header(f"{name}.content_type", _text(file.get("content_type")))
            filename = _text(file.get("filename")) or name
            yield name, (filename, _bytes(file["content"]), chosen or media_type or None)
        return
    if known.media_type == "" and any(isinstance(item, dict) for item in _items(value)):
        media_type = "application/json"
    for key, text in _field(body, name, value, str):
        yield key, (None, text.encode(), media_type or None)
