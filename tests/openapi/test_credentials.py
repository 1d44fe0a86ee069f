import json
import logging

import httpx2
import pytest
from rest_apis import Server, content, one, parameter, refusal, reply, sent, session_for, started

from codemode import Runtime
from codemode.openapi import OpenAPIError, OpenAPIProvider

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

KEY = "sk/live+4f9a2c7e"
SCHEMES = {
    "basic": {"type": "http", "scheme": "basic"},
    "bearer": {"type": "http", "scheme": "Bearer"},
    "oauth": {"type": "oauth2"},
    "token": {"type": "apiKey", "in": "header", "name": "Authorization"},
    **{w: {"type": "apiKey", "in": w, "name": f"{w}-k"} for w in ("header", "query", "cookie")},
}
EVERYWHERE = {name: [] for name in ("bearer", "header", "query", "cookie")}


def secured(security, *parameters):
    root = {"components": {"securitySchemes": SCHEMES}, "security": [{"oauth": []}]}
    return one("get /x", *parameters, security=security, root=root)


def credentials_of(request):
    found = [request.headers[name] for name in ("authorization", "header-k", "cookie")]
    return [each for each in [*found, request.path.partition("?")[2]] if each]


@pytest.mark.parametrize(
    ("security", "auth", "expected"),
    [
        (None, "t", ["Bearer t"]),
        (None, "Bearer t\n", ["Bearer t"]),
        ([], "t", []),
        ([{"basic": []}, {"bearer": []}], "t", ["Bearer t"]),
        ([{"bearer": []}, {"basic": []}], ("u", "p"), ["Basic dTpw"]),
        ([{"basic": []}], "u:p", ["Basic dTpw"]),
        ([{}, {"query": []}], "a&b", ["query-k=a%26b"]),
        (
            [{"header": [], "basic": []}, {"cookie": []}],
            {"header": "h", "cookie": "c"},
            ["cookie-k=c"],
        ),
        (
            [{"header": [], "query": []}],
            {"header": "h", "query": "q", "oauth": "t"},
            ["h", "query-k=q"],
        ),
        ([{"cookie": []}, {"token": []}], "Token t", ["Token t"]),
        ([{"cookie": []}], "t", ["cookie-k=t"]),
        ([{"query": []}, {"header": []}], "t", ["t"]),
        ([{"oauth": []}, {"bearer": []}], "t", ["Bearer t"]),
        ([{"header": []}, {"bearer": []}], "Bearer t", ["Bearer t"]),
        ([{"bearer": []}, {"token": []}], "Token t", ["Token t"]),
        ([{"header": [], "query": []}, {"bearer": []}], "t", ["Bearer t"]),
        (None, httpx2.BasicAuth("u", "p"), ["Basic dTpw"]),
        (None, lambda ctx: {"oauth": ctx.deps}, ["Bearer tenant"]),
    ],
)
async def test_each_goes_where_its_scheme_says(server, security, auth, expected):
    async with session_for(secured(security), server, "tenant", auth=auth) as session:
        assert (await session.call("op", {})).success
    assert credentials_of(server.requests[0]) == expected


@pytest.mark.parametrize(
    "security", [[{"header": []}, {"oauth": []}], [{"header": [], "bearer": []}]]
)
async def test_a_key_that_could_go_to_several_places_goes_to_none(server, security):
    with pytest.raises(OpenAPIError, match="could be for 'header' or "):
        await started(secured(security), auth="t")
    assert "name its scheme" in await refusal(server, secured(security), {}, auth=lambda ctx: "t")
    request = await sent(server, secured(security), {}, auth="t", headers={"Header-K": "h"})
    assert credentials_of(request) == ["Bearer t", "h"]


async def test_a_mask_is_not_written_over_its_secret(server):
    server.replies += [reply({}), reply({"hook": f"/?key={KEY}"})]
    async with session_for(one("put /x", requestBody=content({})), server, auth=KEY) as session:
        assert (await session.call("op", {"body": "[redacted]"})).success
        result = await session.exec("await tools.op({ body: await tools.op() })")
    assert "would overwrite it" in result.error.message and len(server.requests) == 2


async def test_a_mask_from_an_error_is_not_written_either(server):
    server.replies.append(reply({"hook": f"/?key={KEY}"}, 409))
    async with session_for(one("put /x", requestBody=content({})), server, auth=KEY) as session:
        result = await session.exec("await tools.op().catch(e => tools.op({ body: e.data.body }))")
    assert "would overwrite it" in result.error.message and len(server.requests) == 1


async def test_a_mask_is_not_written_after_a_restart(server, tmp_path):
    def runtime():
        spec = one("put /x", requestBody=content({}))
        api = OpenAPIProvider(spec, base_url=server.url, auth=KEY)
        return Runtime(providers=[api], storage=f"sqlite:///{tmp_path}/db")

    server.replies.append(reply({"key": KEY}))
    async with runtime() as first, first.session("s") as session:
        await session.exec("store('hook', await tools.op())")
    async with runtime() as second, second.session("s") as session:
        result = await session.exec("await tools.op({ body: load('hook') })")
    assert "would overwrite it" in result.error.message and len(server.requests) == 1


async def test_a_binary_file_is_not_broken_by_a_mask(server):
    server.replies.append(reply(b"PK\0" + KEY.encode(), content_type="application/zip"))
    async with session_for(one(), server, auth=KEY) as session:
        call = await session.call("op", {})
    assert call.status == "failed" and "withheld" in call.output


async def test_the_host_wins(server):
    listed = [parameter(name, "header", required=True) for name in ("X-Tenant", "X-Note")]
    spec = secured([{"query": []}], *listed, parameter("query-k"), parameter("o", schema={}))
    fixed = (await started(spec, headers={"x-tenant": "a"})).tools["op"].input_schema
    assert ([*fixed["properties"]], fixed["required"]) == (
        ["X-Note", "o", "with_headers"],
        ["X-Note"],
    )

    async def headers(ctx):
        return {"X-TENANT": ctx.deps}

    async with session_for(spec, server, "a", headers=headers, auth="k") as session:
        await session.call("op", {})
        await session.call("op", {"X-Tenant": "b", "o": {"query-k": "mine"}})
    seen = [(each.headers.get_all("x-tenant"), each.path) for each in server.requests]
    assert seen == [(["a"], "/x?query-k=k")] * 2


async def test_a_secret_that_the_server_echoes_is_shown_nowhere(server, caplog):
    caplog.set_level(logging.DEBUG)
    echo = {"key": KEY, "other": "zz-91827364"}
    server.replies += [reply(echo, link="/x?query-k=sk%2Flive%2B4f9a2c7e"), reply(echo, 401)]
    server.replies.append(reply(KEY.encode(), content_type="application/octet-stream"))
    options = {"auth": dict.fromkeys(EVERYWHERE, KEY), "headers": {"X-Token": echo["other"]}}
    async with session_for(secured([EVERYWHERE]), server, **options) as session:
        result = await session.exec("""
            text(await tools.op({with_headers: true}));
            await tools.op().catch(e => text([e.message, e.data]));
            text(new TextDecoder().decode(await tools.op()));""")
        shown = result.text + json.dumps(result.to_dict()) + session.description + caplog.text
    assert len(credentials_of(server.requests[0])) == 4 and result.output.count("[redacted]") == 8
    assert "4f9a2c7e" not in shown and "91827364" not in shown


@pytest.mark.parametrize(("password", "role"), [("admin", "admin"), ("orchid", "[redacted]")])
async def test_a_password_that_is_a_word_leaves_data_whole(server, password, role):
    data = {f"is_{password}": True, "team": f"{password}s"}
    server.replies.append(reply(data | {"role": password, "password": password}))
    async with session_for(one(), server, auth=("ada", password)) as session:
        output = (await session.call("op", {})).output
    assert output == data | {"role": role, "password": "[redacted]"}


class InQuery(httpx2.Auth):
    def auth_flow(self, request):
        request.url = request.url.copy_add_param("api_key", KEY)
        yield request


class FromAFile(httpx2.Auth):
    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer {KEY}\n"  # The error quotes it.
        yield request


@pytest.mark.parametrize("auth", [InQuery(), FromAFile()])
async def test_what_an_auth_object_adds_is_shown_nowhere(server, caplog, auth):
    caplog.set_level(logging.DEBUG)
    server.replies.append(reply({"next": f"/x?api_key={KEY}"}))
    async with session_for(one("post /x"), server, auth=auth) as session:
        result = await session.exec("return await tools.op()")
    assert "[redacted]" in result.text and "4f9a2c7e" not in result.text + caplog.text


async def test_the_models_own_arguments_are_no_secret(server):
    server.replies.append(reply({"page": "second-page"}))
    spec = one("get /x", parameter("page_token"), parameter("X-Page-Token", "header"))
    async with session_for(spec, server, auth=InQuery()) as session:
        arguments = dict.fromkeys(["page_token", "X-Page-Token"], "second-page")
        assert (await session.call("op", arguments)).output == {"page": "second-page"}


async def test_a_secret_is_masked_in_json_that_is_inside_json(server):
    server.replies.append(reply({"request": json.dumps({"key": KEY}).replace("/", "\\/")}))
    async with session_for(one(), server, auth=KEY) as session:
        assert (await session.call("op", {})).output == {"request": '{"key": "[redacted]"}'}


async def test_a_redirect_takes_credentials_to_no_other_origin(server):
    with Server() as other:
        server.replies += [
            reply(status=302, location=f"{to}/y?a=1&query-k=k") for to in ("", other.url)
        ]
        other.replies.append(reply(status=302, location=f"{server.url}/back"))
        async with httpx2.AsyncClient(
            headers={"x-own": "1"}, params={"own": "1"}, follow_redirects=True
        ) as client:
            options = {"auth": dict.fromkeys(EVERYWHERE, "k"), "headers": {"x-tenant": "a"}}
            async with session_for(
                secured([EVERYWHERE]), server, client=client, **options
            ) as session:
                assert (await session.call("op", {})).success
    _, same_origin, back = server.requests
    assert credentials_of(same_origin) == ["Bearer k", "k", "cookie-k=k", "a=1&own=1&query-k=k"]
    assert (other.requests[0].path, sorted(other.requests[0].headers)) == (
        "/y?a=1",
        ["Host", "accept", "user-agent"],
    )
    assert credentials_of(back) == []


async def test_no_cookie_passes_from_one_call_to_the_next(server):
    async with httpx2.AsyncClient() as own:
        for client in (None, own):
            server.replies.append(reply({}, set_cookie="session=first-tenant"))
            async with session_for(one(), server, client=client) as session:
                await session.exec("await tools.op(); await tools.op()")
        assert not own.is_closed
    assert [each.headers["cookie"] for each in server.requests] == [None] * 4


async def test_bad_credentials_are_refused_and_not_quoted():
    for options in (
        {"auth": [KEY]},
        {"headers": {"a": f"{KEY}\nb"}},
        {"base_url": f"http://u:{KEY}@localhost"},
    ):
        with pytest.raises((TypeError, ValueError)) as caught:
            OpenAPIProvider({}, **options)
        assert "4f9a2c7e" not in str(caught.value)
    with pytest.raises(OpenAPIError, match="the scheme 'baerer', but the document has 'basic', "):
        await started(secured(None), auth={"baerer": KEY})
