"""Results, errors, retries and redirects."""

import gzip
import json
import socket
import time
from email.utils import formatdate
from types import SimpleNamespace

import anyio
import pytest
from rest_apis import (
    BINARY,
    HANG_UP,
    INTEGER,
    TEXT,
    Server,
    content,
    one,
    parameter,
    record,
    reply,
    session_for,
)

from codemode.openapi import responses

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

MAY_HAVE_RUN = "It may have taken effect"
PDF, HTML = b"%PDF\xe2\x00\xff", b"<!DOCTYPE html><style>p {}</style><h1>Sign in</h1>"
PAGE = reply(HTML, content_type="text/html")
CITY = '<?xml version="1.0" encoding="ISO-8859-1"?><a>Malmö</a>'
OBJECT, CSV = content(record()), content(TEXT, "text/csv")


@pytest.fixture
def waits(monkeypatch):
    async def sleep(seconds):
        seen.append(round(seconds))

    seen = []
    patched = SimpleNamespace(**vars(anyio) | {"sleep": sleep, "CancelScope": anyio.CancelScope})
    monkeypatch.setattr("codemode._core.util.caller.anyio", patched)
    return seen


async def called(server, spec, *replies, arguments=None, **options):
    server.replies[:], server.requests[:] = replies, []
    async with session_for(spec, server, **options) as session:
        return await session.call("op", arguments or {})


@on_asyncio
@pytest.mark.parametrize(
    ("declared", "answer", "result"),
    [
        (content(record()), reply({"n": 2**70}), {"n": 2**70}),
        (content(record()), reply(b'\xef\xbb\xbf{"n": 1}', content_type="text/html"), {"n": 1}),
        (content(record()), reply(status=204), None),
        (content(TEXT), reply(b"12", content_type="text/plain"), "12"),
        (content(TEXT, "text/csv"), reply(b"\xe9", content_type="text/csv; charset=latin-1"), "é"),
        (content(TEXT, "text/plain"), reply(), ""),
        (content(BINARY, "*/*"), reply({"a": 1}), b'{"a": 1}'),
        ({}, reply(b"\xff", content_type="image/png"), b"\xff"),
        ({}, reply([1], content_type="application/hal+json"), [1]),
        ({}, reply(), None),
        # The response's own type decides.
        (content(TEXT, "*/*"), reply(PDF, content_type="application/pdf;charset=latin1"), PDF),
        (content({}), reply(b"[1]", content_type="application/octet-stream"), b"[1]"),
        (content({}), reply(b"1.10", content_type="text/plain"), "1.10"),
        (content(INTEGER), reply(b"12", content_type="text/html"), 12),
        (OBJECT, reply(b"{}", content_type="binary/octet-stream"), {}),
        (CSV, reply({"a": 1}), {"a": 1}),
        ({}, reply(PDF), PDF),
        # A text names its encoding.
        (CSV, reply(CITY.encode("latin-1"), content_type="application/xml"), CITY),
        (CSV, reply(CITY.encode(), content_type="application/xml; charset=utf-8"), CITY),
        (CSV, reply("é,日".encode("utf-16"), content_type="text/csv"), "é,日"),
        (CSV, reply("é,日".encode("utf-32"), content_type="text/csv"), "é,日"),
        (CSV, reply(b"\x82", content_type="text/csv; charset=cp850"), "é"),
        (CSV, reply("é".encode(), content_type="text/csv; charset=binary"), "é"),
        # A page may be what was asked for.
        ({}, PAGE, HTML.decode()),
        (content(TEXT, "text/html"), PAGE, HTML.decode()),
        (content(BINARY, "application/octet-stream"), PAGE, HTML),
        (content({}), reply(HTML, content_disposition="attachment"), HTML.decode()),
        (content(TEXT, "text/xml"), reply(b"<rss/>", content_type="text/html"), "<rss/>"),
    ],
)
async def test_a_result(server, declared, answer, result):
    call = await called(server, one(responses={200: declared}), answer)
    assert (call.status, call.output) == ("ok", result)


@on_asyncio
@pytest.mark.parametrize(
    ("responses", "answers"),
    [
        ({200: OBJECT}, [PAGE]),
        ({200: content({})}, [reply(b"Sign in", content_type="text/html")]),
        ({200: OBJECT}, [reply(HTML)]),
        ({200: CSV}, [PAGE]),
        ({200: content(BINARY, "application/pdf")}, [PAGE]),
        ({204: {}}, [PAGE]),
        ({200: content(BINARY, "*/*")}, [reply(status=302, location="/Login?to=x"), PAGE]),
    ],
)
async def test_a_page_in_place_of_the_answer_is_a_failure(server, responses, answers):
    call = await called(server, one(responses=responses), *answers)
    assert call.status == "failed" and "with a web page" in call.output and "Sign in" in call.output


@on_asyncio
async def test_text_that_cannot_be_decoded_is_not_garbled(server):
    server.replies.append(reply(b"Malm\xf6", content_type="text/csv"))
    async with session_for(one(), server) as session:
        result = await session.exec("await tools.op().catch(e => [e.message, e.data.body[4]])")
    assert "not valid utf-8" in result.value[0] and result.value[1] == 0xF6


@on_asyncio
async def test_numbers_come_back_exactly(server):
    numbers = {
        "9007199254740993": 9007199254740993,
        "9007199254740993.00": 9007199254740993,
        "19.990000000000000000": 19.99,
        "0.10000000000000001": 0.1,
        "1.5E3": 1500,
        "12345678901234567.89": "12345678901234567.89",
        "1.000000000000000001": "1.000000000000000001",
        "1e999": "1e999",
        "1e-999": "1e-999",
    }
    answer = reply(f"[{','.join(numbers)}]".encode(), content_type="application/json")
    assert (await called(server, one(), answer)).output == list(numbers.values())


@on_asyncio
async def test_a_cell_chooses_among_the_types_on_offer(server):
    offer = {200: {"content": CSV["content"] | OBJECT["content"] | {"image/png": {}}}}
    server.replies += [reply({}), reply(b"[1]", content_type="text/csv"), reply(b"x")]
    async with session_for(one(responses=offer), server) as session:
        ways = [{}, {"accept": "text/csv"}, {"accept": "image/png"}, {"accept": "text/xml"}]
        *outputs, refusal = [(await session.call("op", way)).output for way in ways]
    assert outputs == [{}, "[1]", b"x"] and "Invalid arguments" in refusal
    asked = [each.headers["accept"] for each in server.requests]
    assert asked == ["application/json", "text/csv", "image/png"]

    both = {"accept": "yes", "header_accept": "text/csv"}
    await called(server, one("get /x", parameter("accept"), responses=offer), arguments=both)
    (sent,) = server.requests
    assert (sent.path, sent.headers["accept"]) == ("/x?accept=yes", "text/csv")
    await called(server, one())
    assert server.requests[0].headers["accept"] == "application/json, */*;q=0.8"


@on_asyncio
@pytest.mark.parametrize(
    "answer",
    [
        reply({"statusCode": 400, "error": "Bad Request", "message": ["no postcode"]}, 400),
        reply({"message": "Validation Failed", "errors": [{"field": "postcode"}]}, 422),
        reply({"trace": "at x\n" * 999, "error": "Bad Request", "message": "postcode"}, 400),
        reply({"error": {"object": "x" * 9999, "message": "postcode"}}, 402),
        reply({"postcode": "is required"}, 400),
        reply(b"<style>" + b"p {}" * 999 + b"</style><p>postcode", 400, content_type="text/html"),
        reply(status=401, www_authenticate='Bearer scope="postcode"'),
        reply(b"postcode", 400, content_type="application/octet-stream"),
    ],
)
async def test_an_error_keeps_the_apis_reason(server, answer):
    assert "postcode" in (await called(server, one("post /x"), answer)).output


async def test_a_session_reads_a_few_large_pages_at_a_time(server, monkeypatch):
    held, most = set(), []

    async def take(turns, call, take=responses.Turns.take):
        await take(turns, call)
        held.add(call)
        call.callback(held.discard, call)
        most.append(len(held))

    monkeypatch.setattr(responses.Turns, "take", take)
    rows = [{"id": 2**60 + n, "text": "x" * 1000} for n in range(300)]
    server.replies += [reply(json.dumps(rows).encode(), content_type="application/json")] * 12
    cell = "await Promise.all(Array.from({length: 12}, async () => `${(await tools.op())[1].id}`))"
    async with session_for(one(), server) as session:
        assert (await session.exec(cell)).value == [str(2**60 + 1)] * 12
    assert len(most) == 12 and max(most) <= responses.MAX_LARGE_BODIES


async def test_the_headers_are_given_on_request(server):
    answer = reply([1], link='</x?page=2>; rel="next"', set_cookie="session=abc")
    output = (await called(server, one(), answer, arguments={"with_headers": True})).output
    assert (output["status"], output["body"]) == (200, [1])
    assert output["headers"]["link"] == '</x?page=2>; rel="next"'
    assert "set-cookie" not in output["headers"]


async def test_an_error_has_its_status_and_body(server):
    server.replies.append(reply({"error": {"message": "No such pet\x1b"}}, 404))
    async with session_for(one(), server) as session:
        result = await session.exec("await tools.op().catch(e => [e.message, e.data])")
    assert result.value == [
        "GET /x answered HTTP 404 Not Found: No such pet\\x1b.",
        {"status": 404, "body": {"error": {"message": "No such pet\x1b"}}},
    ]


async def test_an_answer_that_cannot_be_used_still_tells_of_the_write(server):
    call = await called(server, one("post /x"), reply(b"{", content_type="application/json"))
    assert "HTTP 200 OK, but its JSON is not valid" in call.output and MAY_HAVE_RUN in call.output
    bomb = reply(gzip.compress(b" " * 5_000_000), content_encoding="gzip")
    call = await called(server, one("post /x"), bomb, max_response_bytes=1000)
    assert "over 1,000 bytes. Ask it for less" in call.output and MAY_HAVE_RUN in call.output


async def test_a_read_is_retried_when_the_server_says(server, waits):
    date = formatdate(time.time() + 20, usegmt=True)
    busy = reply(status=429, retry_after="7"), reply(status=503, retry_after=date)
    assert (await called(server, one(), *busy, reply(1))).output == 1
    assert waits[0] == 7 and 10 < waits[1] <= 20

    assert (await called(server, one(), HANG_UP, reply(2))).output == 2
    call = await called(server, one(), *[reply(status=502, retry_after="soon")] * 4)
    assert (call.output, len(server.requests)) == (
        "GET /x answered HTTP 502 Bad Gateway (retry-after: soon).",
        3,
    )
    call = await called(server, one(), reply(status=429, retry_after="3600"))
    assert ("retry-after: 3600" in call.output, len(server.requests)) == (True, 1)


@pytest.mark.parametrize(
    ("answer", "is_in_doubt"),
    [(HANG_UP, True), (reply(status=503, retry_after="0"), True), (reply(status=429), False)],
)
async def test_a_write_that_arrived_is_never_sent_again(server, answer, is_in_doubt):
    call = await called(server, one("put /x"), answer)
    assert (call.status, len(server.requests)) == ("failed", 1)
    assert (MAY_HAVE_RUN in call.output) == is_in_doubt


@on_asyncio
@pytest.mark.parametrize("answer", [HANG_UP, reply(status=502)])
@pytest.mark.parametrize("override", [{"read_only": False}, {"idempotent": False}])
async def test_a_get_that_is_marked_as_a_write_is_never_sent_again(server, answer, override):
    call = await called(server, one(), answer, overrides={"op": override})
    assert len(server.requests) == 1 and MAY_HAVE_RUN in call.output


async def test_a_write_that_never_arrived_is_retried(waits):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        call = await called(SimpleNamespace(url=url, replies=[], requests=[]), one("post /x"))
    assert "nothing was sent" in call.output and MAY_HAVE_RUN not in call.output
    assert len(waits) == 2


@on_asyncio
@pytest.mark.parametrize(
    ("method", "status", "location", "then"),
    [
        ("DELETE", 308, "/v2/x?id=1", "DELETE"),
        ("POST", 303, "/x", "GET"),
        ("POST", 302, "/x/7", "GET"),
        ("PUT", 303, "/x", "GET"),
        ("GET", 302, "/v2/x", "GET"),
        ("POST", 302, "/x/a-slug", "GET"),
        ("POST", 302, "/jobs/a/result?page=1", "GET"),  # The document has a read there.
        ("DELETE", 303, "/jobs/7/result", "GET"),
        ("DELETE", 302, "/jobs/7/result", None),
        ("POST", 303, "/all", None),  # That read is of no one record.
        ("POST", 302, "/notices/7", None),
        ("POST", 303, "/status?id=7", None),
        ("POST", 303, "/x?quota=spent", None),
        ("POST", 303, "/x/", None),
        ("POST", 302, "/x", None),
        ("POST", 302, "/", None),
        ("POST", 303, "/x/error", None),
        ("PATCH", 301, "/v2/x?id=1", None),
        ("PUT", 303, "/v2/x?id=1", None),
        ("POST", 302, "/v2/x/?id=1", None),
        ("DELETE", 307, "/v2/x", None),  # It has lost its filter.
        ("POST", 303, "/users/sign_in", None),
        ("POST", 307, "/login?id=1", None),
    ],
)
async def test_a_redirected_write_is_ok_only_if_it_was_made(server, method, status, location, then):
    spec, moved = one(f"{method} /x", parameter("id")), reply(status=status, location=location)
    spec["paths"] |= {"/jobs/{id}/result": {"get": {}}, "/all": {"get": {}}}
    call = await called(server, spec, moved, arguments={"id": "1"})
    onward = [(each.method, each.path) for each in server.requests[1:]]
    assert (call.success, onward) == ((True, [(then, location)]) if then else (False, []))
    assert then or f"(location: {location})" in call.output


@on_asyncio
@pytest.mark.parametrize("status", [302, 303])
async def test_a_redirect_that_the_operation_declares_leads_to_its_result(server, status):
    spec = one("post /x", responses={status: {}})
    with Server() as other:
        other.replies.append(reply({"id": 7}))
        done = await called(server, spec, reply(status=status, location=f"{other.url}/receipt"))
    refused = await called(server, spec, reply(status=status, location="/receipt?error=quota"))
    assert (done.output, refused.status) == ({"id": 7}, "failed") and MAY_HAVE_RUN in refused.output


@on_asyncio
async def test_a_sign_in_form_is_no_answer_where_no_type_is_declared(server):
    form = reply(b"<html><form><input name=p type='password'>", content_type="text/html")
    assert "lapsed sign-in" in (await called(server, one("post /x"), form)).output
    saved = reply(b"<html>Saved", content_type="text/html")
    assert (await called(server, one("post /x"), saved)).success


@on_asyncio
@pytest.mark.parametrize("status", [303, 307])
async def test_a_write_that_leads_to_a_page_is_in_doubt(server, status):
    call = await called(server, one("post /x"), reply(status=status, location="/x/7"), PAGE)
    assert "with a web page" in call.output and MAY_HAVE_RUN in call.output


async def test_redirects_of_a_write(server):
    spec, arguments = one("post /x", requestBody=content({})), {"body": 1}
    moves = reply(status=307, location="/y"), reply(status=303, location="/y/z")
    call = await called(server, spec, *moves, HANG_UP, HANG_UP, HANG_UP, arguments=arguments)
    seen = [(each.method, each.path, each.body) for each in server.requests]
    assert seen == [("POST", "/x", b"1"), ("POST", "/y", b"1"), *[("GET", "/y/z", b"")] * 3]
    assert MAY_HAVE_RUN in call.output
    with Server() as other:
        call = await called(
            server, spec, reply(status=307, location=other.url), arguments=arguments
        )
    assert "HTTP 307" in call.output and other.requests == []
    call = await called(server, one(), *[reply(status=302, location="/x")] * 9)
    assert call.output == "GET /x was redirected over 5 times."
