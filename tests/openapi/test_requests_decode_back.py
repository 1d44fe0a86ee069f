"""Generated arguments go to a loopback server, and openapi-core has to read the same ones back."""

import base64
import copy
import json
import os
import random
import re
from collections import Counter
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import pytest
import qs_codec
from openapi_core import Config, OpenAPI
from openapi_core.deserializing.media_types.util import data_form_loads
from openapi_core.testing import MockRequest
from rest_apis import (
    BINARY,
    INTEGER,
    TEXT,
    array,
    content,
    document,
    parameter,
    record,
    session_for,
)

from codemode._core.catalog.names import alias_of
from codemode.openapi.document import parse

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

# openapi-core unescapes a list before it splits it, so the items of one hold no delimiter.
IN_LISTS = "abXY09_-~&?#%+é日"
ANYWHERE = IN_LISTS + " ,;=|\"'<[{"
FORMATS = {"date-time": "2024-02-29T12:00:00Z", "date": "2024-02-29", "byte": "AAEC"}
UNCHECKED = ("email", "uri", "url", "uuid", "token", "unix-time", "decimal", "int-or-string")
SIGNS = {"label": ".", "matrix": ";"}
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
OPERATIONS_OF_EACH = int(os.environ.get("CODEMODE_OPERATIONS", 12))


class Generator:
    """Makes values from a tool's own schema. Optional parts get rarer with depth."""

    def __init__(self, tool, chance):
        self.types, self.chance = tool.input_schema.get("$defs", {}), chance

    def flat(self, schema):
        if "$ref" in schema:
            return self.flat(self.types[schema["$ref"].rpartition("/")[2]])
        merged = dict(schema)
        for part in map(self.flat, [*schema.get("allOf", ()), *schema.get("anyOf", ())[:1]]):
            fields = merged.get("properties", {}) | part.get("properties", {})
            required = merged.get("required", []) + part.get("required", [])
            merged = (
                part | merged | ({"properties": fields, "required": required} if fields else {})
            )
        return merged

    def value(self, schema, letters, depth=0):
        schema, chance = self.flat(schema if isinstance(schema, dict) else {}), self.chance
        if "enum" in schema:
            return chance.choice(
                [each for each in schema["enum"] if each not in (None, "")] or [""]
            )
        if "properties" in schema or schema.get("type") == "object":
            fields = schema.get("properties", {"k": schema.get("additionalProperties")})
            first = next(iter(fields), None) if depth < 3 else None
            return {
                name: self.value(each, letters, depth + 1)
                for name, each in fields.items()
                if name in (first, *schema.get("required", ())) or chance.random() < 0.6 - depth / 5
            }
        if schema.get("type") == "array":
            count = min(
                max(schema.get("minItems", 1), chance.randint(1, 2)), schema.get("maxItems", 9)
            )
            return [self.value(schema.get("items"), letters, depth + 1) for _ in range(count)]
        if schema.get("type") in ("integer", "number"):
            low = int(schema.get("minimum", min(-9, schema.get("maximum", 0))))
            return chance.randint(low, int(schema.get("maximum", low + 999)))
        if schema.get("type") == "boolean":
            return chance.random() < 0.5
        if schema.get("format") == "binary":
            return b"\0\xff" + chance.randbytes(3).hex().encode()
        length = min(
            max(schema.get("minLength", 0), chance.randint(1, 6)), schema.get("maxLength", 99)
        )
        return FORMATS.get(schema.get("format")) or "".join(chance.choices(letters, k=length))


def has_nested_brackets(holder, schema):
    """openapi-core reads no brackets but `name[key]=text`, so qs-codec reads the others."""
    is_flat = schema.get("properties") and all(s == TEXT for s in schema["properties"].values())
    return holder.get("style") == "deepObject" and not is_flat


def as_texts(value):
    """What is left of a value in brackets: no types, and no empty objects."""
    if isinstance(value, dict):
        return {k: text for k, item in value.items() if (text := as_texts(item)) not in ({}, [])}
    if isinstance(value, list):
        return [text for item in value if (text := as_texts(item)) not in ({}, [])]
    return value if isinstance(value, str) else json.dumps(value)


def holds(decoded, sent):
    """openapi-core adds defaults, and makes dates and bytes of strings that have a format."""
    if isinstance(sent, dict):
        return all(name in decoded and holds(decoded[name], item) for name, item in sent.items())
    if isinstance(sent, list):
        return len(decoded) == len(sent) and all(map(holds, decoded, sent))
    if isinstance(sent, bytes) and isinstance(decoded, str):  # It was inside JSON.
        return base64.b64decode(decoded) == sent
    if sent in FORMATS.values():
        return bool(decoded)
    return decoded == sent and isinstance(decoded, bool) == isinstance(sent, bool)


def resolved(spec, node):
    while "$ref" in node:
        steps, node = node["$ref"].split("/")[1:], spec
        for step in steps:
            node = node[step]
    return node


def alone(spec, path, method):
    """The operation as a document for openapi-core, which reads no Swagger 2.0."""
    listed = [
        *spec["paths"][path].get("parameters", ()),
        *spec["paths"][path][method].get("parameters", ()),
    ]
    listed = list(
        {(p["in"], p["name"]): p for p in (resolved(spec, each) for each in listed)}.values()
    )
    body = copy.deepcopy(spec["paths"][path][method].get("requestBody"))
    if "swagger" in spec:
        for each in listed:
            if each["in"] == "body":
                is_binary = each["schema"].get("format") == "binary"
                body = content(each["schema"], "*/*" if is_binary else "application/json")
        listed = [
            parameter(p["name"], p["in"], {k: p[k] for k in ("type", "items") if k in p})
            | {"explode": p.get("collectionFormat") == "multi", "required": p["in"] == "path"}
            for p in listed
            if p["in"] not in ("body", "formData")
        ]
    operation = {"parameters": listed, "responses": {}} | ({"requestBody": body} if body else {})
    shared = {key: spec[key] for key in ("openapi", "components", "definitions") if key in spec}
    return document({path.partition("#")[0]: {method: operation}}, **shared)


async def round_trip(session, server, spec, path, method, chance):
    """Give what became of one generated call."""
    single = alone(spec, path, method)
    ((template, item),) = single["paths"].items()
    tool = session.tools()[alias_of(spec["paths"][path][method]["operationId"])]
    generator, fields = Generator(tool, chance), tool.input_schema["properties"]
    operation, expected, arguments = item[method], {}, {}
    in_query, in_form = {}, {}
    for each in list(operation["parameters"]):
        name, location = each["name"], each["in"]
        argument = name if f"{location}_{name}" not in fields else f"{location}_{name}"
        if is_nested := has_nested_brackets(each, each.get("schema", {})):
            operation["parameters"].remove(each)
        if argument in tool.input_schema["required"] or (
            argument in fields and chance.random() < 0.7
        ):
            is_plain = (
                generator.flat(fields[argument]).get("type") == "string"
                and each.get("style") != "label"
            )
            letters = "abXY09_-" if location == "header" else ANYWHERE if is_plain else IN_LISTS
            arguments[argument] = value = generator.value(fields[argument], letters)
            (in_query if is_nested else expected.setdefault(location, {}))[name] = value
    declared = resolved(spec, operation.get("requestBody", {})).get("content", {})
    if "body" in fields and declared:
        arguments["body"] = generator.value(fields["body"], ANYWHERE)
    body = copy.copy(arguments.get("body"))
    for media in declared.values():
        for name, encoding in media.get("encoding", {}).items():
            if has_nested_brackets(encoding, media["schema"]["properties"][name]):
                del media["schema"]["properties"][name]
                media["schema"].pop("required", None)
                in_form |= {name: body.pop(name)} if name in body else {}

    call = await session.call(tool.name, arguments)
    if not call.success:
        assert re.search("does not match|is missing|expected", call.output), call.output
        return "refused by the schema"
    sent = server.requests.pop()
    url, cookies = urlsplit(sent.path), sent.headers.get("cookie", "")
    slots = re.fullmatch(re.sub(r"\\\{.*?\}", "([^/]+)", re.escape(template)), url.path).groups()
    media_type = sent.headers.get("content-type", "")
    # openapi-core wants the names as RFC 6570 writes them, and splits at a literal "%20".
    styles, names = {}, []
    for each in operation["parameters"]:
        sign = SIGNS.get(each.get("style"), "")
        styles[each["name"]] = each.get("style")
        names.append((each["name"], sign + each["name"] + "*" * bool(sign and each["explode"])))
    names = [dict(names)[name] for name in re.findall(r"\{(.*?)\}", template)]
    query = url.query.replace("%20", "%2520") if "spaceDelimited" in styles.values() else url.query
    request = MockRequest(
        server.url,
        sent.method,
        template,
        path_pattern=template,
        view_args=dict(zip(names, map(unquote, slots), strict=True)),
        args=parse_qsl(query, keep_blank_values=True),
        headers=list(sent.headers.items()),
        cookies=parse_qsl(cookies, separator="; "),
        data=sent.body,
        content_type=re.sub(r"/[\w-]+\+json", "/json", media_type)
        if "swagger" in spec
        else media_type,
    )
    decoded = read_back(single, request)
    assert sent.method == method.upper() and not decoded.errors, (
        arguments,
        decoded.errors[0].__cause__,
    )
    assert holds(vars(decoded.parameters), expected), sent.path
    assert not body or holds(decoded.body, body), (decoded.body, body)
    form = sent.body.decode("latin-1")
    if in_form and media_type.startswith(MULTIPART):
        form = urlencode(
            list(data_form_loads(sent.body, boundary=media_type.partition("=")[2]).items())
        )
    for text, nested in ((url.query, in_query), (form, in_form)):
        assert not nested or holds(
            qs_codec.decode(text, qs_codec.DecodeOptions(depth=20)), as_texts(nested)
        )
    return "decoded"


def read_back(spec, request):
    config = Config(
        spec_validator_cls=None,
        extra_media_type_deserializers={"application/json-patch+json": json.loads},
        extra_format_validators=dict.fromkeys(UNCHECKED, lambda value: True),
        extra_format_unmarshallers=dict.fromkeys(UNCHECKED, lambda value: value),
    )
    return OpenAPI.from_dict(spec, config=config).unmarshal_request(request)


def every_style():
    shapes = {
        "text": TEXT,
        "number": INTEGER,
        "list": array(TEXT),
        "object": record(r=TEXT, g=TEXT),
    }
    styles = [("path", "simple"), ("path", "label"), ("path", "matrix"), ("query", "form")]
    styles += [("header", "simple"), ("cookie", "form")]
    cases = [
        (*each, explode, shape) for each in styles for explode in (True, False) for shape in shapes
    ]
    cases += [
        ("query", style, False, shape)
        for style in ("spaceDelimited", "pipeDelimited")
        for shape in ("list", "object")
    ]
    # It cannot read these. test_requests.py has their text.
    cases = [case for case in cases if case[1:] != ("form", True, "object")]
    operations = [
        {
            "parameters": [
                parameter("p", place, shapes[shape], style=style, explode=explode, required=True)
            ]
        }
        for place, style, explode, shape in [*cases, ("query", "deepObject", True, "object")]
    ]
    nested = record(a=array(record(b=TEXT, c={"type": "boolean"})), n=INTEGER)
    form = record(s=TEXT, n=INTEGER, l=array(TEXT), o=record(k=TEXT))
    operations += [
        {"parameters": [{"name": "p", "in": "query", "required": True, **content(nested)}]},
        {"requestBody": content(nested)},
        {
            "requestBody": content(
                form, FORM, encoding={"o": {"style": "deepObject", "explode": True}}
            )
        },
        {"requestBody": content(record(f=BINARY, fs=array(BINARY), o=nested, s=TEXT), MULTIPART)},
        {"requestBody": content(BINARY, "application/octet-stream")},
        {"requestBody": content(TEXT, "text/plain")},
    ]
    paths = {}
    for number, operation in enumerate(operations):
        slot = "/{p}" if any(p["in"] == "path" for p in operation.get("parameters", ())) else ""
        paths[f"/{number}{slot}"] = {"post": {"operationId": f"op{number}", **operation}}
    return document(paths)


async def outcomes(server, spec, *, operations, rounds):
    chance = random.Random(0)
    routes = [(p, m) for p, item in spec["paths"].items() for m in item if "operationId" in item[m]]
    routes = chance.sample(routes, min(operations, len(routes)))
    names = [spec["paths"][path][method]["operationId"] for path, method in routes]
    found = Counter()
    async with session_for(spec, server, include=names) as session:
        for route in routes * rounds:
            found[await round_trip(session, server, spec, *route, chance)] += 1
    return found


async def test_every_style_and_body_decodes_back(server):
    spec = every_style()
    found = await outcomes(server, spec, operations=len(spec["paths"]), rounds=3)
    assert found == {"decoded": 3 * len(spec["paths"])}


@pytest.mark.parametrize(
    "name",
    [
        "adyen-checkout.yaml",
        "box.json",
        "kubernetes.json",
        "netlify.yaml",
        "petstore.yaml",
        "stripe.yaml",
    ],
)
async def test_real_operations_decode_back(server, corpus, name):
    spec = parse(str(corpus / "openapi" / name))
    found = await outcomes(server, spec, operations=OPERATIONS_OF_EACH, rounds=1)
    print(name, dict(found))
    assert found["decoded"] >= 0.7 * found.total()
