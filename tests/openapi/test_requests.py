"""What goes on the wire, and that an argument stays data."""

import email
import json
from urllib.parse import parse_qsl

import pytest
from rest_apis import (
    BINARY,
    INTEGER,
    TEXT,
    array,
    content,
    one,
    parameter,
    record,
    refusal,
    reply,
    sent,
    session_for,
)

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
SPANNING = ["{p=**}", "{*p}", "{**p}", "{p+}", "{p*}", "{p:path}", "{p:.+}", "<path:p>"]
SINGLE = [":p", ":p(\\d+)", ":p?", "{p:[0-9]+}", "{p:(?:[0-9]{1,3})}", "{p:int}", "{p?}", "<int:p>"]


def swagger(route, *parameters, **operation):
    return {"swagger": "2.0", "paths": one(route, *parameters, **operation)["paths"]}


def parts_of(request):
    head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
    return [
        (
            p.get_param("name", header="content-disposition"),
            p.get_filename(),
            p["content-type"],
            p.get_payload(decode=True),
        )
        for p in email.message_from_bytes(head + request.body).get_payload()
    ]


@pytest.mark.parametrize(
    ("settings", "value", "query"),
    [
        ({}, {"r": 1, "g": "a&b"}, "r=1&g=a%26b"),
        ({}, [True, None, 1.5, 2**70], f"p=true&p=1.5&p={2**70}"),
        ({}, "", "p="),
        ({}, None, ""),
        ({"explode": False}, ["a,b", "c"], "p=a%2Cb,c"),
        ({"explode": False}, {}, ""),
        (
            {"style": "deepObject"},
            {"a": [{"b": False}], "c": None},
            "p%5Ba%5D%5B0%5D%5Bb%5D=false&p%5Bc%5D=",
        ),
        ({"style": "deepObject"}, 5, "p=5"),
        ({"allowReserved": True}, "a&admin=1#", "p=a%26admin%3D1%23"),
    ],
)
async def test_a_query(server, settings, value, query):
    request = await sent(server, one("get /x", parameter("p", schema={}, **settings)), {"p": value})
    assert request.path == f"/x?{query}".rstrip("?")


async def test_swaggers_collections_and_forms(server):
    listed = [
        {"name": name, "in": "query", "collectionFormat": name, **array(TEXT)}
        for name in ("csv", "ssv", "tsv", "pipes", "multi")
    ]
    spec = swagger("post /x", *listed, {"name": "tags", "in": "formData", **array(TEXT)})
    arguments = {each["name"]: ["a", "b"] for each in listed} | {"body": {"tags": ["c", "d"]}}
    request = await sent(server, spec, arguments)
    assert request.path == "/x?csv=a,b&ssv=a%20b&tsv=a%09b&pipes=a%7Cb&multi=a&multi=b"
    assert (request.headers["content-type"], request.body) == (FORM, b"tags=c,d")

    spec = swagger(
        "post /x", {"name": "zip", "in": "formData", "type": "file"}, consumes=[FORM, MULTIPART]
    )
    request = await sent(server, spec, {"body": {"zip": b"\xff"}})
    assert parts_of(request) == [("zip", "zip", "application/octet-stream", b"\xff")]


async def test_one_name_in_two_locations(server):
    listed = [parameter("id", where) for where in ("path", "query", "header", "cookie")]
    spec = one("put /x/{id}", *listed, parameter("body"), requestBody=content(INTEGER))
    arguments = {"path_id": "p", "query_id": "q", "header_id": "h", "cookie_id": "c; admin=1"}
    request = await sent(server, spec, arguments | {"query_body": "b", "body": 0})
    assert (request.path, request.body) == ("/x/p?id=q&body=b", b"0")
    assert (request.headers["id"], request.headers["cookie"]) == ("h", "id=c%3B%20admin%3D1")


async def test_paths_as_authors_write_them(server):
    spec = one(
        "get /{undeclared}.json?Action=List#variant",
        parameter("gone", "path"),
        parameter("o", schema={}),
    )
    request = await sent(server, spec, {"undeclared": "a", "o": {"Action": "Delete", "n": 1}})
    assert request.path == "/a.json?n=1&Action=List"


async def test_a_nested_form(server):
    encoding = {"doc": {"contentType": "application/json"}, "a": {"style": "deepObject"}}
    spec = one("post /x", requestBody=content(record(), FORM, encoding=encoding))
    assert "cannot hold `]`" in await refusal(server, spec, {"body": {"a": {"b][admin": 1}}})
    body = {"a": {"b": [{"c": "x y"}]}, "tags": [1, 2], "doc": [1], "none": None}
    request = await sent(server, spec, {"body": body | {"plain": {"k": []}, "rows": [{}, {}]}})
    assert parse_qsl(request.body.decode()) == [
        ("a[b][0][c]", "x y"),
        ("tags", "1"),
        ("tags", "2"),
        ("doc", "[1]"),
        ("plain", '{"k":[]}'),
        *[("rows", "{}")] * 2,
    ]


async def test_an_upload(server):
    schema = record(files=array(BINARY), meta=record(), n=INTEGER)
    spec = one("post /x", requestBody=content(schema, MULTIPART))
    named = {"content": b"\0", "filename": 'a"\r\nX: 1.png'}
    body = {
        "files": [named, "é", {"content": b"", "content_type": "a/b"}],
        "meta": {"k": 1},
        "n": 2,
    }
    assert parts_of(await sent(server, spec, {"body": body})) == [
        ("meta", None, "application/json", b'{"k":1}'),
        ("n", None, None, b"2"),
        ("files", "a%22%0D%0AX: 1.png", "image/png", b"\0"),
        ("files", "files", "application/octet-stream", "é".encode()),
        ("files", "files", "a/b", b""),
    ]


@pytest.mark.parametrize(
    ("types", "schema", "arguments", "media_type", "data"),
    [
        (
            ["application/xml", "application/json"],
            {},
            {"body": {"a": None}},
            "application/json",
            b'{"a":null}',
        ),
        (["*/*"], record(), {"body": {"a": b"\xff"}}, "application/json", b'{"a":"/w=="}'),
        (["application/xml"], record(), {"body": "<a/>"}, "application/xml", b"<a/>"),
        (["image/*"], BINARY, {"body": b"\xff", "content_type": "image/png"}, "image/png", b"\xff"),
        (
            ["a/json-patch+json", "a/merge-patch+json"],
            {},
            {"body": {}},
            "a/merge-patch+json",
            b"{}",
        ),
        (["a/b+json", "a/c+json"], {}, {"body": {}, "content_type": "a/c+json"}, "a/c+json", b"{}"),
    ],
)
async def test_the_media_type_of_a_body(server, types, schema, arguments, media_type, data):
    spec = one("patch /x", requestBody={"content": {each: {"schema": schema} for each in types}})
    request = await sent(server, spec, arguments)
    assert (request.headers["content-type"], request.body) == (media_type, data)


@pytest.mark.parametrize(
    ("value", "segment"),
    [
        ("a/b", "a%2Fb"),
        ("a?b#c", "a%3Fb%23c"),
        ("%2e%2e", "%252e%252e"),
        ("{id}", "%7Bid%7D"),
        ("a..b", "a..b"),
    ],
)
async def test_a_value_stays_in_its_segment(server, value, segment):
    assert (await sent(server, one("get /{id}/y"), {"id": value})).path == f"/{segment}/y"


@pytest.mark.parametrize("value", ["", ".", "..", "../admin", "a\\..", "..;", "1/keys"])
async def test_a_value_that_a_server_would_take_for_another_path(server, value):
    spec = one("get /users/{id}")
    spec["paths"]["/users/{id}/keys"] = {"get": {}}
    assert (await refusal(server, spec, {"id": value})).startswith("Invalid arguments for op: ")


@pytest.mark.parametrize(
    ("template", "declared", "value", "path"),
    [
        ("/v1/{+p}:count", {}, "a/b:c", "/v1/a/b%3Ac:count"),
        ("/v1/{p=shelves/*}", {}, "shelves/7", "/v1/shelves/7"),
        ("/v1/{p=shelves/*}", {}, "shelves/7/books/1", None),
        ("/v1/{p}", {"schema": TEXT | {"pattern": "shelves/[^/]+"}}, "shelves/7", "/v1/shelves/7"),
        ("/v1/{p}", {"schema": TEXT | {"pattern": "shelves/[^/]+"}}, "shelves/7/books/1", None),
        ("/v1/{p}", {"schema": TEXT | {"pattern": "^\\w+/\\w+$"}}, "a/b", "/v1/a%2Fb"),
        ("/f/{p}", {"x-ms-skip-url-encoding": True}, "a/b", "/f/a/b"),
        *[(f"/f/{slot}", {}, "a/b c", "/f/a/b%20c") for slot in SPANNING],
        *[(f"/f/{slot}/x", {}, "1/2", "/f/1%2F2/x") for slot in SINGLE],
        ("/f/{+p}", {}, "a/../../admin", None),
        ("/f/{+p}", {}, "a/keys", None),
        ("/f/{+p}", {}, "/", None),
        ("/text/:analyze/{p}", {}, "1", "/text/:analyze/1"),
    ],
)
async def test_the_templates_of_routers(server, template, declared, value, path):
    spec = one(f"get {template}", parameter("p", "path") | declared)
    spec["paths"] |= {"/f/:id/keys": {"get": {}}, "/v1/shelves/{id}:move": {"get": {}}}
    if path:
        assert (await sent(server, spec, {"p": value})).path == path
    else:
        assert "Invalid arguments" in await refusal(server, spec, {"p": value})


@pytest.mark.parametrize(
    ("where", "value"),
    [
        ({}, []),
        ({}, [None]),
        ({"explode": False}, []),
        ({"style": "deepObject"}, {"kind": "a", "ids": []}),
        ({"in": "header"}, []),
    ],
)
async def test_an_empty_filter_does_not_widen_a_call(server, where, value):
    only = parameter("only", schema={}) | where
    for route in ("delete /x", "get /x"):
        assert "only is empty" in await refusal(server, one(route, only), {"only": value})


async def test_null_does_not_widen_a_change_to_a_collection(server):
    owner, null = parameter("owner", schema={}), {"owner": None}
    for route in "delete /x", "patch /x":
        assert "owner is null" in await refusal(server, one(route, owner), null)
    assert (await sent(server, one("post /x", owner), null)).path == "/x"
    assert (await sent(server, one("delete /x", owner), {})).path == "/x"
    assert (await sent(server, one("delete /x/{id}", owner), null | {"id": "7"})).path == "/x/7"


@pytest.mark.parametrize("name", ["order", "select", "expand"])
async def test_no_name_makes_an_empty_list_harmless(server, name):
    assert "is empty" in await refusal(
        server, one("get /x", parameter(name, schema={})), {name: []}
    )


async def test_what_may_be_empty(server):
    listed = parameter("expand", schema=array(TEXT) | {"default": []}), parameter("only", schema={})
    empty, blank = {"expand": []}, {"only": {"owner": None}}
    assert (await sent(server, one("get /x", *listed), empty | blank)).path == "/x"
    for arguments in empty, blank:
        assert "is empty" in await refusal(server, one("delete /x", *listed), arguments)


async def test_empty_lists_in_bodies(server):
    spec = one("post /x", requestBody=content(record(), FORM))
    told = await refusal(server, spec, {"body": {"ids": []}}, approve_writes=True)
    assert "body.ids is empty" in told  # Nobody is asked to approve it first.
    spec = one("post /x", requestBody=content(record(files=array(BINARY)), MULTIPART))
    assert len(parts_of(await sent(server, spec, {"body": {"files": [], "a": 1}}))) == 1
    spec = one("post /x", {"name": "q", "in": "query", **content({})}, requestBody=content({}))
    request = await sent(server, spec, {"q": [], "body": {"ids": []}})
    assert (request.path, request.body) == ("/x?q=%5B%5D", b'{"ids":[]}')


async def test_a_text_is_sent_in_the_encoding_that_it_declares(server):
    xml = '<?xml version="1.0" encoding="ISO-8859-1"?><a>ö</a>'
    spec = one("put /x", requestBody=content(TEXT, "application/xml"))
    assert (await sent(server, spec, {"body": xml})).body == xml.encode("latin-1")
    assert "has no '日'" in await refusal(server, spec, {"body": xml.replace("ö", "日")})
    request = await sent(
        server, one("put /x", requestBody=content(TEXT, "text/csv")), {"body": "ö"}
    )
    assert (request.headers["content-type"], request.body) == (
        "text/csv; charset=utf-8",
        b"\xc3\xb6",
    )


async def test_a_large_id_goes_back_as_it_came(server):
    listed = parameter("id", "path", INTEGER), parameter("q", schema=INTEGER)
    spec = one("put /{id}", *listed, requestBody=content(record(id=INTEGER)))
    server.replies.append(reply({"id": (id := 2**53 + 1)}))
    async with session_for(spec, server) as session:
        await session.exec("""
            const { id } = await tools.op({ id: 1 });
            await tools.op({ id, q: id, body: { id } });""")
    request = server.requests[1]
    assert (request.path, json.loads(request.body)) == (f"/{id}?q={id}", {"id": id})


async def test_a_value_adds_no_header(server):
    spec = one("get /x", parameter("X-Note", "header"), parameter("Host", "header"))
    assert "control character" in await refusal(server, spec, {"X-Note": "a\r\nX-Admin: 1"})
    assert "Host is not a known field" in await refusal(server, spec, {"Host": "other"})
    assert "URL is too long" in await refusal(server, one("get /{p}"), {"p": "x" * 70_000})


async def test_a_form_cannot_be_far_larger_than_its_arguments(server):
    spec = one("post /x", requestBody=content(record(), FORM))
    assert "over 500 characters" in await refusal(server, spec, {"body": {"k" * 9999: [0] * 9999}})
    assert "at most 20,000 values" in await refusal(server, spec, {"body": {"k": [0] * 20_000}})
    request = await sent(server, one("post /x", requestBody=content({})), {"body": [0] * 20_000})
    assert len(json.loads(request.body)) == 20_000


async def test_what_converters_leave_in_a_document(server):
    spec = one("post /x", parameter(""), requestBody=content(record(a=TEXT), ""))
    assert (await sent(server, spec, {"body": {"a": "b"}})).body == b'{"a":"b"}'
    either = {key: {"schema": BINARY} for key in [MULTIPART, "application/octet-stream"]}
    spec = one("post /x", requestBody={"content": either})
    assert (await sent(server, spec, {"body": b"\xff"})).body == b"\xff"
