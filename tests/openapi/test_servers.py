"""A request and its key go to the server that the user meant."""

import httpx2
import pytest
from rest_apis import one

from codemode import Runtime
from codemode.openapi import OpenAPIError, OpenAPIProvider

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

HOME, LIVE = "https://staging.test", "https://live.test"


async def destination(address, listed, own=()):
    """Where a call goes. The client has no network: it gives the document for any GET."""
    root = {"servers": [{"url": url} for url in listed]}
    spec = one("post /x", root=root, servers=[{"url": url} for url in own])

    def answer(request):
        if request.url.path == "/moved":
            return httpx2.Response(302, headers={"location": "https://files.test/api.json"})
        return httpx2.Response(200, json=spec if request.method == "GET" else str(request.url))

    async with httpx2.AsyncClient(transport=httpx2.MockTransport(answer)) as client:
        provider = OpenAPIProvider(address, client=client, auth="key")
        async with Runtime(providers=[provider]) as runtime:
            return (await runtime.run("await tools.op()")).value or provider.skipped["op"]


@pytest.mark.parametrize(
    ("address", "listed", "own", "base"),
    [
        (f"{HOME}/api", [LIVE, f"{HOME}/v1"], [], f"{HOME}/v1"),
        (f"{HOME}/api", [LIVE, "/v1"], [], f"{HOME}/v1"),
        (f"{HOME}/test/api", ["/", "/live", "/test"], [], f"{HOME}/test"),
        (f"{HOME}/api", ["http://staging.test:80/v1"], [], f"{HOME}/v1"),
        ("http://staging.test/api", [HOME], [], HOME),
        ("http://127.0.0.1:81/api", ["http://localhost:81"], [], "http://127.0.0.1:81"),
        (f"{HOME}/api", [HOME], ["https://uploads.test"], "https://uploads.test"),
        (f"{HOME}/api", [LIVE, HOME], [f"{LIVE}/up", f"{HOME}/up"], f"{HOME}/up"),
    ],
)
async def test_a_fetched_document_means_the_server_that_it_came_from(address, listed, own, base):
    assert await destination(address, listed, own) == f"{base}/x"


@pytest.mark.parametrize(
    ("path", "listed"), [("/api", [LIVE]), ("/api", [f"{HOME}:8443"]), ("/moved", ["/"])]
)
async def test_where_the_two_disagree_the_start_asks(path, listed):
    with pytest.raises(OpenAPIError, match=r"came from staging\.test, but names .*base_url"):
        await destination(HOME + path, listed)


@pytest.mark.parametrize("listed", [[LIVE, HOME], []])
async def test_an_operation_that_may_belong_to_another_deployment_is_left_out(listed):
    assert "base_url" in await destination(f"{HOME}/api", listed, [LIVE])
