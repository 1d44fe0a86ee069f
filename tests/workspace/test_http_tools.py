"""`web__run` and `image_gen__imagegen`, against a scripted server on 127.0.0.1."""

import base64
import gzip
import json
import logging
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from codemode import Runtime
from codemode.workspace import Endpoint, Workspace, images, web

pytestmark = pytest.mark.anyio

KEY = "sk-test/0123456789"
PNG, JPEG = b"\x89PNG\r\n\x1a\nmade", b"\xff\xd8\xff\xe0seen"
SEARCH, DRAW = {"search_query": [{"q": "tea"}]}, {"prompt": "A cat"}
HANG_UP, SILENCE = object(), object()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(
            SimpleNamespace(path=self.path, headers=self.headers, body=body)
        )
        step = self.server.steps.pop(0)
        if step is SILENCE:
            self.server.is_over.wait()
        elif step is not HANG_UP:
            with suppress(ConnectionError):
                self.answer(*step)

    def answer(self, status, content, headers=None):
        self.send_response(status, self.headers["Authorization"])
        for name, value in {"X-Echo": self.headers["Authorization"], **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.steps, server.requests, server.is_over = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        yield server
        server.is_over.set()
        server.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("codemode._core.util.caller._BACKOFF_SECONDS", 0)


def runtime_for(root, url, **options):
    endpoint = Endpoint(url, key=KEY, **options)
    return Runtime(Workspace(root, web=endpoint, image_gen=endpoint).tools())


@pytest.fixture
async def session(tmp_path, server):
    async with (
        runtime_for(tmp_path, server.url + "/v1/") as runtime,
        runtime.session("s") as session,
    ):
        yield session


def made(data=PNG):
    return 200, {"data": [{"b64_json": base64.b64encode(data).decode()}]}


def sent_images(request):
    return [base64.b64decode(each["image_url"].split(",")[1]) for each in request.body["images"]]


async def failure(session, name, arguments):
    call = await session.call(name, arguments)
    assert call.status == "failed", call.output
    return call.output


async def test_each_tool_is_there_only_with_its_endpoint(tmp_path, server):
    endpoint = Endpoint(server.url, key=KEY)
    for option, name in {"web": "web__run", "image_gen": "image_gen__imagegen"}.items():
        async with Runtime(Workspace(tmp_path, **{option: endpoint}).tools()) as runtime:
            text = runtime.description
            assert [n for n in ("web__run", "image_gen__imagegen") if n in text] == [name]
            assert runtime.supports_parallel(name) == (option == "web")
            assert KEY not in text


def test_only_an_endpoint_needs_the_extra(tmp_path):
    code = """if True:
        import sys
        sys.modules["httpx2"] = None
        from codemode.workspace import Endpoint, Workspace
        print(len(Workspace(".").tools()))
        Workspace(".", web=Endpoint("http://127.0.0.1", key="key"))
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"5\n"
    assert done.stderr.endswith(b'pip install ".[web]"\n')


async def test_a_search(tmp_path, server):
    server.steps = [(200, {"output": "Tea is a drink.", "encrypted_output": "x", "error": None})]
    runtime = runtime_for(tmp_path, server.url + "/v1?version=2", model="finder")
    async with runtime, runtime.session("chat") as session:
        assert (await session.exec(f"tools.web__run({SEARCH})")).value == "Tea is a drink."
    [request] = server.requests
    assert request.path == "/v1/alpha/search?version=2"
    assert request.headers["Authorization"] == f"Bearer {KEY}"
    assert request.body == {
        "id": "chat",
        "model": "finder",
        "commands": SEARCH,
        "settings": {"allowed_callers": ["direct"], "external_web_access": True},
        "max_output_tokens": 10_000,
    }


async def test_sports_go_one_to_a_request(session, server):
    server.steps = [(200, {"output": "first"}), (200, {"output": "second"})]
    nba, nfl = ({"fn": "standings", "league": league} for league in ("nba", "nfl"))
    length = {"response_length": "long"}
    call = await session.call("web__run", {**SEARCH, **length, "sports": [nba, nfl], "open": []})
    assert call.output == "first\nsecond"
    assert [request.body["commands"] for request in server.requests] == [
        {**SEARCH, **length, "sports": [{**nba, "tool": "sports"}]},
        {**length, "sports": [{**nfl, "tool": "sports"}]},
    ]


async def test_bad_arguments_send_nothing(session, server):
    both = {"referenced_image_paths": ["a"], "num_last_images_to_include": 1}
    for name, arguments, fault in [
        ("web__run", {"open": []}, "at least one entry"),
        ("web__run", {"search_query": [{"q": "a"}] * 4}, '"medium" or "long"'),
        ("web__run", {"search_query": [{"q": "a"}] * 5}, "more than 4 items"),
        ("web__run", {"search": [{"q": "a"}]}, "search is not a known field"),
        ("image_gen__imagegen", {"prompt": " "}, "prompt is blank"),
        ("image_gen__imagegen", DRAW | both, "not both"),
        ("image_gen__imagegen", DRAW | {"referenced_image_paths": ["a"] * 6}, "more than 5"),
        ("image_gen__imagegen", DRAW | {"referenced_image_paths": ["../a"]}, "outside the"),
        ("image_gen__imagegen", DRAW | {"num_last_images_to_include": 1}, "but 0 are known"),
    ]:
        assert fault in await failure(session, name, arguments)
    assert server.requests == []


async def test_a_search_is_tried_once_more_after_a_fault_that_may_pass(session, server):
    for fault in [(503, b""), HANG_UP, (200, b"{", {"Content-Length": "99"})]:
        server.steps = [fault, (200, {"output": "found"})]
        assert (await session.call("web__run", SEARCH)).output == "found"
    server.steps = [(500, b""), (502, b"<p>Down</p>"), (200, {"output": "too late"})]
    result = await session.exec(f"tools.web__run({SEARCH}).catch(e => [e.message, e.data])")
    said = "The web service answered HTTP 502 Bad Gateway: <p>Down</p>."
    assert result.value == [said, {"status": 502}]


async def test_other_failures_give_the_status_at_once(session, server):
    bomb = gzip.compress(b" " * (8 << 20))
    for step, said in [
        ((429, {"error": {"message": "Slow down."}}), "HTTP 429 Too Many Requests: Slow down."),
        ((404, b"\x1b" * 200_000), "HTTP 404 Not Found: \\x1b"),
        ((307, b"", {"Location": server.url + "/other"}), "HTTP 307 Temporary Redirect. Redirects"),
        ((200, {"error": "No quota", "output": ""}), "but with an error: No quota"),
        ((200, {"output": "Error parsing function call: q"}), "but with an error: Error parsing"),
        ((200, {"output": None}), "no `output` text"),
        ((200, b"<html>Sign in"), "no JSON object: <html>Sign in"),
        ((200, b"[" * 100_000), "no JSON object"),
        ((200, {"output": "x" * (1 << 20)}), "over 1,048,576 bytes"),
        ((200, bomb, {"Content-Encoding": "gzip"}), "over 1,048,576 bytes"),
    ]:
        server.steps, server.requests = [step], []
        output = await failure(session, "web__run", SEARCH)
        assert said in output
        assert len(output) < 2200
        assert len(server.requests) == 1


async def test_a_reply_of_too_many_values_is_not_parsed(session, server, monkeypatch):
    monkeypatch.setattr("codemode._core.util.parsing.MAX_VALUES", 1000)
    server.steps = [(200, {"output": "a, b" * 2000}), (200, {"output": "", "x": [0] * 2000})]
    assert (await session.call("web__run", SEARCH)).success
    assert "over 1,000 JSON values" in await failure(session, "web__run", SEARCH)


async def test_output_that_begins_like_a_failure_is_kept_whole(session, server):
    output = "Internal Error ()\n" + "A page that did open. " * 100
    server.steps = [(200, {"output": output + KEY})]
    result = await session.exec(f"await tools.web__run({SEARCH}).catch((error) => error.data)")
    assert result.value == {"status": 200, "output": output + "[redacted]"}


async def test_a_server_that_is_silent_or_absent(tmp_path, server, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        async with runtime_for(tmp_path, f"http://127.0.0.1:{unheard.getsockname()[1]}") as runtime:
            said = (await runtime.run(f"await tools.image_gen__imagegen({DRAW})")).error.message
            assert "cannot be reached" in said
            assert "billed" not in said
    monkeypatch.setattr(web, "SECONDS", 0.1)
    server.steps = [SILENCE]
    async with runtime_for(tmp_path, server.url) as runtime, runtime.session() as session:
        assert "did not answer within 0.1 s" in await failure(session, "web__run", SEARCH)


async def test_a_key_that_the_server_echoes_goes_no_further(session, server, caplog):
    caplog.set_level(logging.DEBUG)
    for step in [
        (200, {"output": f"You are {KEY}"}),
        (401, {"error": {"message": f"{KEY} is wrong"}}),
        (401, {"keys": [KEY]}),
        (400, b"x" * 445 + KEY.encode()),
        (400, KEY.replace("/", "%2F").encode()),
        (400, KEY.replace("/", "\\/").encode()),
    ]:
        server.steps = [step]
        call = await session.call("web__run", SEARCH)
        assert "[redacted]" in call.output
        assert "sk-test" not in call.output
        assert call.success or call.exception.__context__ is None
    server.steps = [(200, b"", {f"broken header {KEY}": ""})] * 2
    assert "sk-test" not in await failure(session, "web__run", SEARCH)
    assert "X-Echo" in caplog.text
    assert "sk-test" not in caplog.text


async def test_an_image_is_made_saved_and_shown(tmp_path, session, server):
    server.steps = [made()]
    result = await session.exec(f"generatedImage(await tools.image_gen__imagegen({DRAW}))")
    [saved] = tmp_path.glob("generated_images/*.png")
    assert saved.read_bytes() == base64.b64decode(result.content[-2].data) == PNG
    assert result.output == f"The image was saved as generated_images/{saved.name}"
    [request] = server.requests
    assert request.path == "/v1/images/generations"
    automatic = {"background": "auto", "quality": "auto", "size": "auto"}
    assert request.body == {**DRAW, "model": "gpt-image-2.6-sunburst", **automatic}


async def test_edits_send_named_images_or_the_last_of_their_own_session(tmp_path, server):
    (tmp_path / "seen.jpg").write_bytes(JPEG)
    server.steps = [made(), made(JPEG)]
    last_two = DRAW | {"num_last_images_to_include": 2}
    async with runtime_for(tmp_path, server.url, model="painter") as runtime:
        async with runtime.session("a") as session:
            await session.call("view_image", {"path": "seen.jpg"})
            named = {"referenced_image_paths": [str(tmp_path / "seen.jpg")]}
            await session.call("image_gen__imagegen", DRAW | named)
        async with runtime.session("b") as session:
            assert "but 0 are known" in await failure(session, "image_gen__imagegen", last_two)
        async with runtime.session("a") as session:
            call = await session.call("image_gen__imagegen", last_two)
    assert call.output["image_url"].startswith("data:image/jpeg;")
    assert list(map(sent_images, server.requests)) == [[JPEG], [JPEG, PNG]]
    assert {(r.path, r.body["model"]) for r in server.requests} == {("/images/edits", "painter")}


async def test_a_generation_that_may_have_been_billed_is_never_repeated(tmp_path, session, server):
    for step, said in [
        ((500, {"error": "Oops"}), "HTTP 500 Internal Server Error: Oops"),
        (HANG_UP, "broke off"),
        ((200, {"data": []}), "no image in data[0].b64_json"),
        ((200, {"data": [{"b64_json": "é"}]}), "no image"),
        (made(b"<html>"), "no image"),
    ]:
        server.steps = [step, made()]
        output = await failure(session, "image_gen__imagegen", DRAW)
        assert said in output
        assert output.endswith("may have been billed, so it was not repeated.")
        assert len(server.steps) == 1
    assert list(tmp_path.iterdir()) == []


async def test_an_image_that_cannot_be_saved_or_shown_is_not_lost(
    tmp_path, tmp_path_factory, session, server, monkeypatch
):
    server.steps, outside = [made(), made()], tmp_path_factory.mktemp("outside")
    (tmp_path / "generated_images").symlink_to(outside)
    output = (await session.call("image_gen__imagegen", DRAW)).output
    assert output["image_url"].endswith(base64.b64encode(PNG).decode())
    assert "made, but not saved" in output["output_hint"]
    assert list(outside.iterdir()) == []

    (tmp_path / "generated_images").unlink()
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 4)
    said = await failure(session, "image_gen__imagegen", DRAW)
    assert (tmp_path / said.partition("saved as ")[2]).read_bytes() == PNG
