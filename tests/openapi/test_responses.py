"""Results, errors, retries and redirects."""

import gzip
import socket
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from rest_apis import BINARY, HANG_UP, TEXT, Server, content, one, record, reply, session_for

pytestmark = pytest.mark.anyio

MAY_HAVE_RUN = "It may have taken effect"


@pytest.fixture
def waits(monkeypatch):
    async def sleep(seconds):
        seen.append(round(seconds))

    seen = []
    monkeypatch.setattr("codemode.openapi.exchange.anyio", SimpleNamespace(sleep=sleep))
    return seen


async def called(server, spec, *replies, arguments=None, **options):
    server.replies[:], server.requests[:] = replies, []
    async with session_for(spec, server, **options) as session:
        return await session.call("op", arguments or {})


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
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
    ],
)
async def test_a_result(server, declared, answer, result):
    call = await called(server, one(responses={200: declared}), answer)
    assert (call.status, call.output) == ("ok", result)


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


async def test_a_write_that_never_arrived_is_retried(waits):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        call = await called(SimpleNamespace(url=url, replies=[], requests=[]), one("post /x"))
    assert "nothing was sent" in call.output and MAY_HAVE_RUN not in call.output
    assert len(waits) == 2


async def test_redirects_of_a_write(server):
    spec, arguments = one("post /x", requestBody=content({})), {"body": 1}
    moves = reply(status=307, location="/y"), reply(status=303, location="/z")
    call = await called(server, spec, *moves, HANG_UP, HANG_UP, HANG_UP, arguments=arguments)
    seen = [(each.method, each.path, each.body) for each in server.requests]
    assert seen == [("POST", "/x", b"1"), ("POST", "/y", b"1"), *[("GET", "/z", b"")] * 3]
    assert MAY_HAVE_RUN in call.output
    with Server() as other:
        call = await called(
            server, spec, reply(status=307, location=other.url), arguments=arguments
        )
    assert "HTTP 307" in call.output and other.requests == []
    call = await called(server, one(), *[reply(status=302, location="/x")] * 9)
    assert call.output == "GET /x was redirected over 5 times."
