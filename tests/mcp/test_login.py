"""Sign-in with OAuth, against a loopback server."""

import json
import logging
import os
import re
import shlex
import socket
import subprocess
from contextlib import contextmanager

import anyio
import httpx2
import pytest
import warm
from gateways import ask, config, stdio
from mcp import Client
from mcp.client.oauth import InMemoryOAuthStore, OAuthApp, OAuthError
from mcp.shared.auth import OAuthClientInformationFull
from oauth_server import oauth_server

from codemode import Runtime
from codemode.mcp import HttpServer, MCPProvider, OAuth, SseServer
from codemode.mcp.config import read_config

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning"),
]
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

WHOAMI = "tools.crm__whoami()"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def crm():
    with oauth_server() as authority:
        yield authority


async def browse(url):
    async with httpx2.AsyncClient(verify=False, follow_redirects=True, trust_env=False) as http:
        await http.get(url)


def connected(url, auth=None, kind=HttpServer, **options):
    provider = MCPProvider({"crm": kind(url=url, auth=auth or OAuth())})
    return Runtime(providers=[provider], **options)


async def said(runtime):
    return (await runtime.session("s").exec(WHOAMI)).text


def command_in(text):
    return shlex.split(re.search(r"`codemode (login [^`]*)`", text)[1])


@contextmanager
def login(*arguments):
    """Give the process, and the address that it prints."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([warm.CODEMODE, *arguments], text=True, **pipes) as process:
        try:
            yield process, next(line for line in process.stderr if line.startswith("http")).strip()
        finally:
            process.kill()


@pytest.mark.parametrize("kind", [HttpServer, SseServer])
async def test_sign_in_refresh_revocation_and_sign_in_again(kind, home, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "mcp.client")
    storage = f"sqlite:///{tmp_path}/cells.db"
    with oauth_server(is_sse=kind is SseServer) as crm:
        async with connected(crm.url, kind=kind, storage=storage) as runtime:
            assert command_in(await said(runtime)) == ["login", crm.url]
            assert not any(home.iterdir())

            await OAuth().login(crm.url, show=browse)
            assert "is up" in (await runtime.run("tools.crm__server_is_down()")).text
            assert "with [redacted]" in await said(runtime)

            crm.access.clear()
            assert "with [redacted]" in await said(runtime) and crm.counts["refresh"] == 1

            crm.revoke_all()
            refusal = await said(runtime)
            assert "was not made" in refusal and command_in(refusal) == ["login", crm.url]
            await OAuth().login(crm.url, show=browse)
            assert "with [redacted]" in await said(runtime) and crm.counts["call"] == 3

            (kept,) = home.glob(".local/state/codemode/logins/*")
            assert not any(path.stat().st_mode & 0o077 for path in (kept, *kept.iterdir()))
            assert await OAuth().logout(crm.url) and not crm.refresh and not kept.exists()
            assert command_in(await said(runtime))
    logged = [r.getMessage() for r in caplog.records if not r.name.startswith("mcp.server")]
    written = b"".join(path.read_bytes() for path in tmp_path.glob("cells.db*") if path.is_file())
    assert b"[redacted]" in written
    assert "[redacted]" in str(logged) or kind is HttpServer  # That one logs no results.
    assert not any(token in f"{logged}{written}" for token in crm.issued)


@on_asyncio
async def test_each_refusal_names_the_option_that_gets_past_it(crm, tmp_path):
    crm.is_like_entra = True
    with pytest.raises(OAuthError, match=r"S256\. If it supports it, use OAuth\(assume_pkce=True"):
        await OAuth().login(crm.url, show=browse)
    with pytest.raises(
        OAuthError, match=r'OAuth\(resource=False\), or "oauth": {"resource": false'
    ):
        await OAuth(assume_pkce=True).login(crm.url, show=browse)
    entry = {"url": crm.url, "oauth": {"assumePkce": True, "resource": False}}
    auth = read_config(config(tmp_path, {"crm": entry})[1])["crm"].auth
    await auth.login(crm.url, show=browse)
    crm.access.clear()
    async with connected(crm.url, auth) as runtime:
        assert "with [redacted]" in await said(runtime) and crm.counts["refresh"] == 1


@on_asyncio
async def test_a_proxy_is_not_used_for_this_machine(crm, monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It refuses every connection.
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        await OAuth().login(crm.url, show=browse)
        async with connected(crm.url) as runtime:
            assert "with [redacted]" in await said(runtime)


@on_asyncio
async def test_an_expired_token_is_refreshed_before_it_is_sent(crm):
    crm.lifetime = 1
    await OAuth().login(crm.url, show=browse)
    crm.lifetime = 3600
    crm.access.clear()
    await anyio.sleep(1)
    async with connected(crm.url) as runtime:
        assert "with [redacted]" in await said(runtime)
    assert (crm.counts["refresh"], crm.counts["refused"]) == (1, 0)


@on_asyncio
async def test_two_processes_spend_one_refresh_token_once(crm, tmp_path):
    await OAuth().login(crm.url, show=browse)
    servers = config(tmp_path, {"crm": {"url": crm.url}})
    async with Client(stdio(*servers)) as first, Client(stdio(*servers)) as second:

        async def call(client):
            assert "with [redacted]" in await ask(client, code=WHOAMI)

        await call(first), await call(second)
        crm.access.clear()
        crm.may_refresh.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, first)
            tasks.start_soon(call, second)
            while crm.counts["refused"] < 2:
                await anyio.sleep(0.02)
            crm.may_refresh.set()
    assert (crm.counts["refresh"], crm.counts["call"]) == (1, 4)


@on_asyncio
async def test_the_gateway_names_the_command_and_picks_the_token_up(crm, tmp_path, command):
    (folder := tmp_path / "my project").mkdir()
    servers = config(folder, {"crm": {"url": crm.url}})
    async with Client(stdio(*servers)) as client:
        arguments = command_in(await ask(client, code=WHOAMI))
        assert arguments == ["login", "crm", *servers]
        with login(*arguments) as (process, address):
            # As from a browser on another machine, which cannot load the last page.
            landing = httpx2.get(address, trust_env=False).headers["location"]
            process.stdin.write("yes\n")
            process.stdin.flush()
            assert any("That is not it" in line for line in process.stderr)
            assert (
                process.communicate(f" {landing}\r\n")[0] == "Signed in to crm, which has 1 tool.\n"
            )
        with anyio.fail_after(20):  # No person is as quick as this test.
            while "needs a sign-in" in (answer := await ask(client, code=WHOAMI)):
                await anyio.sleep(0.05)
        assert "with [redacted]" in answer
    assert command("logout", "crm", *servers).stdout == "Signed out of crm.\n"
    assert not crm.refresh


def test_login_finds_the_config_and_opens_a_browser(crm, tmp_path, command, monkeypatch):
    (tmp_path / ".mcp.json").write_text(
        json.dumps({"mcpServers": {"crm": {"url": crm.url}, "git": {"command": "git"}}})
    )
    browser = (
        "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1])"
    )
    (tmp_path / "browser.py").write_text(browser)
    monkeypatch.setenv("BROWSER", f"{warm.PYTHON} {tmp_path}/browser.py %s")
    crm.declines = True
    declined = command("login", "crm", stdin="")
    assert declined.returncode == 1 and "access_denied" in declined.stderr
    crm.declines = False
    done = command("login", "crm", stdin="")
    assert done.returncode == 0 and not any(t in done.stdout + done.stderr for t in crm.issued)
    assert "These have a URL: crm." in command("login", "crn").stderr
    assert "local program" in command("login", "git").stderr


@on_asyncio
async def test_a_call_that_needs_another_scope_says_how_to_get_it(crm):
    await OAuth().login(crm.url, show=browse)
    async with connected(crm.url) as runtime:
        crm.extra_scope = "write"
        with login(*command_in(await said(runtime))) as (process, address):
            await browse(address)
            assert process.wait() == 0
        assert "with [redacted]" in await said(runtime)


@on_asyncio
async def test_a_registered_app(tmp_path, home, command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("APP_SECRET", secret := os.urandom(12).hex())
    settings = {"clientId": "app", "clientSecret": "${APP_SECRET}", "callbackPort": port}
    with oauth_server(can_register=False) as crm:
        assert '"clientId"' in command("login", crm.url).stderr
        crm.clients["app"] = OAuthClientInformationFull(
            client_id="app",
            client_secret=secret,
            token_endpoint_auth_method="client_secret_post",
            redirect_uris=[f"http://localhost:{port}/callback"],
            scope="read",
        )
        _, path = config(tmp_path, {"crm": {"url": crm.url, "oauth": settings}})
        await read_config(path)["crm"].auth.login(crm.url, show=browse)
        crm.access.clear()
        async with Runtime(providers=[MCPProvider.from_config(path)]) as runtime:
            assert "app with [redacted]" in await said(runtime)
    assert not any(secret.encode() in file.read_bytes() for file in home.rglob("*.sqlite3"))


async def test_tenants_have_their_own_auth_and_never_the_saved_sign_in(crm):
    class Bearer(httpx2.Auth):
        def auth_flow(self, request):
            request.headers["Authorization"] = f"Bearer {crm.issue('ada', ['read']).access_token}"
            yield request

    await OAuth().login(crm.url, show=browse)
    stranger = OAuthApp("shop", store=InMemoryOAuthStore()).auth(crm.url, user_id="bob")
    cases = {Bearer(): "ada with [redacted]", stranger: "must sign in", None: "auth=OAuth()"}
    async with Runtime() as runtime:
        for auth, expected in cases.items():
            provider = MCPProvider({"crm": HttpServer(url=crm.url, auth=auth)})
            async with runtime.session(providers=[provider]) as session:
                assert expected in (await session.exec(WHOAMI)).text


@on_asyncio
async def test_a_damaged_file_is_named_and_logout_clears_it(crm, home):
    await OAuth().login(crm.url, show=browse)
    (file,) = home.rglob("*.sqlite3")
    file.write_text("not a database, by a long way")
    async with connected(crm.url) as runtime:
        assert str(file.parent) in await said(runtime)
    assert not await OAuth().logout(crm.url) and not file.exists()


APP = OAuth(client_id="id", client_secret="s", scopes=["a", "b"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, OAuth()),
        ({"oauth": {"clientId": "id", "clientSecret": "s", "scope": "a b"}}, APP),
        ({"auth": {"CLIENT_ID": "id", "CLIENT_SECRET": "s", "scopes": ["a", "b"]}}, APP),
        ({"scopes": ["a"], "oauth_resource": "urn:x"}, OAuth(scopes=["a"], resource="urn:x")),
        ({"oauth": False}, None),
        ({"oauth": {"enabled": False}}, None),
        ({"headers": {"authorization": "Bearer x"}}, None),
    ],
)
def test_the_clients_ways_to_write_it(tmp_path, fields, expected):
    _, path = config(tmp_path, {"crm": {"url": "http://127.0.0.1:1/mcp", **fields}})
    assert read_config(path)["crm"].auth == expected


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match=r"httpx2\.Auth, not builtins\.str"):
        HttpServer(url="http://127.0.0.1:1", auth="token")
    with pytest.raises(ValueError, match="Authorization"):
        HttpServer(url="http://127.0.0.1:1", headers={"Authorization": "x"}, auth=OAuth())
    with pytest.raises(ValueError, match="localhost"):
        OAuth(redirect_uri="cursor://callback")
