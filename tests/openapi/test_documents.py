"""From a document, as people save it, to tools."""

import json
import re
import sys
from contextlib import suppress

import httpx2
import pytest
import yaml
from rest_apis import (
    INTEGER,
    TEXT,
    Server,
    array,
    content,
    document,
    one,
    parameter,
    record,
    ref,
    reply,
    session_for,
    started,
)

from codemode import Runtime
from codemode._core.schema.typescript.declare import declare
from codemode.openapi import OpenAPIError, OpenAPIProvider

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

TYPED = """\
# Our API
---
openapi: 3.0
info: {title: T, version: 2024-01-01}
x-shared: &query {in: query, name: replaced}
paths:
  /x:
    get:
      operationId: op
      parameters:
        - name: when
          <<: *query
          schema: {type: string, enum: [2024-01-01, NO, on, =, 007, 1:30, 1, true]}

      responses:
        200:
          content:
            application/json:
              schema:
                properties: {on: {type: boolean}, 404: {type: integer}, null: {type: string}}
                type: object
"""
DECLARED = """\
/** GET /x */
declare const tools: { op(args?: {
  when?: "2024-01-01" | "NO" | "on" | "=" | "007" | "1:30" | "1" | "true";
  /** Gives `{status, headers, body}` instead. */
  with_headers?: boolean;
}): Promise<{ on?: boolean; "404"?: number; null?: string; }>; };
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "data",
    [
        TYPED.encode(),
        TYPED.replace("\n", "\r\n").encode("utf-8-sig"),
        TYPED.replace("\n", "\r").encode("utf-16"),
        (TYPED + "\n---\n\n").encode(),
    ],
    ids=range(4),
)
async def test_yaml_as_people_save_it(tmp_path, data):
    (path := tmp_path / "api.txt").write_bytes(data)
    assert declare((await started(path)).tools) == DECLARED


async def test_a_mapping_from_a_yaml_1_1_parser():
    text = (
        TYPED.replace("NO, on, =, 007, 1:30, ", "")
        .replace("on: ", "one: ")
        .replace("versione", "version")
    )
    declared = declare((await started(yaml.safe_load(text))).tools)
    assert '"2024-01-01" | "1" | "true"' in declared and '"404"?: number' in declared


TRAILING_COMMA = (
    "line 2, column 13: not valid JSON: Illegal trailing comma"
    if sys.version_info >= (3, 13)
    else "line 3, column 1: not valid JSON.*no comma"
)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('{"openapi": "3.0.0",\n "paths": {},\n}', TRAILING_COMMA),
        ("openapi: 3.0.0\npaths:\n\t/x: {}", "line 3, column 1: .*spaces, not tabs"),
        ("openapi: 3.0.0\ninfo: é\x85\x9d", "line 2, column 9: .*U.009D"),
        ("My API\nopenapi: 3.0.0\n", "line 2, column 8"),
        ("<!doctype html><title>Swagger UI</title>", "no OpenAPI document.*/openapi.json"),
        ("\n<html><script>\nui({\n  url: 'a',\n  b: 1})", "no OpenAPI document.*/openapi.json"),
        ("// Ours\n{}", "line 1, column 1: not valid JSON.*no comments"),
        ("```yaml\nopenapi: 3.0.0\n```", "line 2, .*Markdown fence"),
        ("openapi:\xa03.0.0\ninfo: {}", "line 2, .*no-break spaces"),
        ("", "no OpenAPI document"),
        ("openapi: 4.0.0", "version '4.0.0'"),
        ("openapi: 3.0.0\npaths: []", "`paths` must be an object"),
        ("openapi: 3.1.0\nwebhooks: {}", "no operations"),
        ("a: 1\n---\nb: 2", "several documents"),
        ("a: &a [*a]", "line 1, column 8: .*contains itself"),
        (BOMB, "line 18, .*aliases stand for over 1,000,000 values"),
        ("[" * 300 + "]" * 300, "nested over 200 deep"),
        ('{"a":' * 100_000, "nested too deep"),
    ],
    ids=lambda text: text[:20],
)
async def test_a_bad_document_names_the_place(tmp_path, text, told):
    (path := tmp_path / "api").write_text(text)
    with pytest.raises(OpenAPIError, match=f"^{path}.*{told}"):
        await started(path)


async def test_a_bad_operation_costs_no_other(caplog):
    bad = {
        "dangling": {"requestBody": content(ref("Gone"))},
        "nameless": {"parameters": [{"in": "query"}]},
        "misshapen": {"parameters": "id"},
        "circular": {"parameters": [{"$ref": "#/components/schemas/Loop"}]},
        "header": {"parameters": [parameter("a\nb", "header")]},
    }
    paths = {f"/{name}": {"post": {"operationId": name, **spec}} for name, spec in bad.items()}
    paths |= {
        "/empty": {"get": None},
        "/fine": {"get": {"responses": {"200": content(ref("Shared"))}}},
    }
    types = {"Loop": ref("Loop"), "Shared": record(part=ref("Broken")), "Broken": ref("Gone")}
    provider = await started(document(paths | {"x-note": 1}, components={"schemas": types}))
    assert (list(provider.tools), set(provider.skipped)) == (["get_fine"], {*bad, "GET /empty"})
    assert (
        provider.skipped["dangling"]
        == "POST /dangling: the $ref '#/components/schemas/Gone' points at nothing"
    )
    assert (
        "skipped 6 of its operations" in caplog.text and "the type Broken is unknown" in caplog.text
    )


def mutations(node):
    for key in (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    ):
        kept = node[key]
        for node[key] in (None, 1, "x", [[]], {"$ref": 1}, {1: []}):
            yield key
        node[key] = kept
        yield from mutations(kept)


@pytest.mark.parametrize("version", [{"openapi": "3.0.0"}, {"swagger": "2.0"}])
async def test_no_misshapen_part_raises_anything_else(version):
    schema = record(a=array(ref("A")), f=TEXT | {"format": "binary", "enum": ["a"]}) | {
        "required": ["a"]
    }
    form = content(
        schema, "multipart/form-data", encoding={"a": {"style": "form", "contentType": "a/b"}}
    )
    listed = (
        parameter("p", style="form"),
        {"name": "c", "in": "query", **content({})},
        parameter("b", "body"),
    )
    root = {
        "servers": [{"url": "{v}", "variables": {"v": {"default": "/"}}}],
        "components": {
            "schemas": {"A": {"allOf": [{}]}},
            "securitySchemes": {"k": {"type": "http", "scheme": "a"}},
        },
        "security": [{"k": []}],
        "consumes": ["a/b"],
        "schemes": ["http"],
    }
    spec = one(
        "post /x",
        *listed,
        requestBody=form,
        responses={"200": content({}) | {"schema": TEXT}},
        root=root,
    )
    del spec["openapi"]
    spec = json.loads(json.dumps(spec | version))
    assert list((await started(spec)).tools) == ["op"]
    async with httpx2.AsyncClient() as client:
        for _ in mutations(spec):
            with suppress(OpenAPIError):
                declare((await started(spec, client=client, base_url=None)).tools)


async def test_references_to_files(tmp_path, server):
    folder = tmp_path / "api"
    (folder / "parts").mkdir(parents=True)
    (tmp_path / "secret.json").write_text('{"description": "secret"}')
    (folder / "link.json").symlink_to(tmp_path / "secret.json")
    (folder / "parts/path.yaml").write_text(
        "get: {responses: {200: {content: {a/json: {schema: {$ref: pet.yaml}}}}}}"
    )
    (folder / "parts/pet.yaml").write_text(
        "{type: object, properties: {mother: {$ref: '#'}, n: {$ref: '../api.json#/x-n'}}}"
    )
    outside = ["../secret.json", str(tmp_path / "secret.json"), "link.json", "%2e%2e/secret.json"]
    outside += [(tmp_path / "secret.json").as_uri(), f"{server.url}/a.json", "a\0"]
    paths = {
        f"/{n}": {"post": {"requestBody": content({"$ref": each})}}
        for n, each in enumerate(outside)
    }
    spec = document(paths | {"/pets": {"$ref": "parts/path.yaml"}}, **{"x-n": INTEGER})
    (folder / "api.json").write_text(json.dumps(spec))
    provider = await started(folder / "api.json")
    assert "type Pet = { mother?: Pet; n?: XN; };" in declare(provider.tools)
    assert (len(provider.skipped), server.requests) == (len(outside), [])
    assert "given by its path" in (await started(spec)).skipped["/pets"]


async def test_names_and_options(caplog):
    paths = {
        "/pets/{id}": {
            "get": {},
            "put": {"operationId": "save"},
            "delete": {"operationId": "pets/drop"},
        },
        "/b": {"put": {"operationId": "save"}, "post": {"operationId": "save_2"}, "head": {}},
    }
    overrides = {"s__pets_drop": {"approval": False}, "s__typo": {"approval": True}}
    provider = await started(
        document(paths), name="s", exclude=["HEAD *"], overrides=overrides, approve_writes=True
    )
    found = {
        n: (t.concurrency, t.idempotent, t.destructive, t.approval)
        for n, t in provider.tools.items()
    }
    assert found == {
        "s__get_pets_by_id": ("parallel", True, False, False),
        "s__pets/drop": ("cell", False, True, False),
        **dict.fromkeys(["s__save", "s__save_3", "s__save_2"], ("cell", False, True, True)),
    }
    assert "no operation matches ['s__typo']" in caplog.text
    assert list((await started(document(paths), include=["*_2"])).tools) == ["save_2"]


async def test_a_safe_method_is_read_only_unless_the_host_knows_better():
    paths = {"/a": {"get": {}, "head": {}, "put": {}, "post": {}}, "/send": {"get": {}}}
    overrides = {"GET /send": {"read_only": False}, "POST *": {"read_only": True}}
    tools = (await started(document(paths), overrides=overrides)).tools
    assert [name for name, tool in tools.items() if tool.read_only] == ["get_a", "head_a", "post_a"]


async def test_each_direction_has_its_own_fields():
    user = record(
        id=INTEGER | {"readOnly": True}, password=TEXT | {"writeOnly": True}, boss=ref("User")
    )
    root = {"components": {"schemas": {"User": user | {"required": ["id", "password"]}}}}
    responses = {"201": content(ref("User")), "204": {}, "404": content(TEXT)}
    declared = declare(
        (
            await started(
                one("post /x", requestBody=content(ref("User")), responses=responses, root=root)
            )
        ).tools
    )
    assert "type User = { password: string; boss?: User; };" in declared
    assert "type User_2 = { id: number; boss?: User_2; };" in declared
    assert "Promise<User_2 | null>" in declared


async def test_where_requests_go(server):
    port = {"port": {"default": server.server_port}}
    by_servers = one(root={"servers": [{"url": "http://127.0.0.1:{port}/v1/", "variables": port}]})
    by_host = {"swagger": 2.0, "host": server.url[7:], "schemes": ["http"], "basePath": "/v2"}
    server.replies.append(reply(one(root={"servers": [{"url": "../v3"}]})))
    for spec in (
        f"{server.url}/docs/a/api.json",
        by_servers,
        by_host | {"paths": one()["paths"]},
        one(),
    ):
        async with (
            Runtime(providers=[OpenAPIProvider(spec)]) as runtime,
            runtime.session() as session,
        ):
            call = await session.call("op", {})
    assert [each.path for each in server.requests] == [
        "/docs/a/api.json",
        "/docs/v3/x",
        "/v1/x",
        "/v2/x",
    ]
    assert "was not sent" in call.output and "base_url" in call.output


async def test_a_document_gets_the_headers_only_on_the_apis_origin(server):
    with Server() as other:
        for holder in (server, other):
            holder.replies.append(reply(one()))
            await started(f"{holder.url}/api?v=1", base_url=server.url, headers={"x-key": "k"})
    seen = [(each.path, each.headers["x-key"]) for each in server.requests + other.requests]
    assert seen == [("/api?v=1", "k"), ("/api?v=1", None)]
    assert other.requests[0].headers["user-agent"] == "codemode"
    server.replies.append(reply(status=404))
    with pytest.raises(OpenAPIError, match="/api answered HTTP 404"):
        await started(f"{server.url}/api?key=hidden")


async def test_every_operation_of_a_large_api_is_named(server):
    async with session_for(
        document({f"/{n}": {"get": {}} for n in range(2000)}), server
    ) as session:
        assert len(set(re.findall(r"\bget_\d+", session.description))) == 2000


async def test_swagger_with_a_host_and_no_scheme_takes_that_of_its_url(server):
    server.replies.append(
        reply({"swagger": "2.0", "host": server.url[7:], "paths": one()["paths"]})
    )
    provider = OpenAPIProvider(f"{server.url}/api")
    async with Runtime(providers=[provider]) as runtime:
        assert (await runtime.run("await tools.op()")).value == {}


async def test_numbers_and_flags_in_quotes():
    limit = parameter("n", schema=INTEGER | {"maximum": "10", "minimum": "n/a"}, required="true")
    schema = (await started(one("get /x", limit))).tools["op"].input_schema
    assert (schema["properties"]["n"], schema["required"]) == (INTEGER | {"maximum": 10}, ["n"])
