"""A real FastAPI app, served by uvicorn, from the library and from the command line."""

import json
import socket
import sqlite3
import threading
from contextlib import closing, contextmanager
from itertools import product
from typing import Annotated

import pytest
import uvicorn
from fastapi import Depends, FastAPI, Form, HTTPException, Response, UploadFile
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from codemode import Runtime
from codemode.cli import main
from codemode.openapi import OpenAPIProvider

TOKENS = {"acme": "tok-acme-5d1f09", "globex": "tok-globex-77ab31"}


class Order(BaseModel):
    id: int
    total: float
    parts: list["Order"] = []


def shop():
    app = FastAPI()
    app.state.throttled, app.state.refunds = [], []
    orders = {"acme": range(1, 6), "globex": range(11, 14)}

    def tenant_of(given: Annotated[object, Depends(HTTPBearer())]):
        return {token: name for name, token in TOKENS.items()}[given.credentials]

    Tenant = Annotated[str, Depends(tenant_of)]

    @app.get("/orders", operation_id="orders")
    def list_orders(tenant: Tenant, response: Response, page: int = 0) -> list[Order]:
        if page == 1 and tenant not in app.state.throttled:
            app.state.throttled.append(tenant)
            raise HTTPException(429, headers={"Retry-After": "0"})
        if orders[tenant][2 * page + 2 :]:
            response.headers["Link"] = f'</orders?page={page + 1}>; rel="next"'
        return [Order(id=n, total=n * 10) for n in orders[tenant][2 * page : 2 * page + 2]]

    @app.post("/reports", operation_id="upload")
    async def upload(tenant: Tenant, file: UploadFile, title: Annotated[str, Form()]) -> list[str]:
        return [tenant, title, file.filename, file.content_type, (await file.read()).decode()]

    @app.post("/orders/{id}/refund", operation_id="refund", status_code=204)
    def refund(tenant: Tenant, id: int) -> None:
        app.state.refunds.append((tenant, id))

    return app


class Note(BaseModel, extra="forbid"):
    id: int = Field(0, json_schema_extra={"readOnly": True})
    text: str


def notebook():
    """It also serves browsers, which it sends to a page when their sign-in has lapsed."""
    app = FastAPI()
    state = app.state
    state.notes, state.files, state.lapsed = {2**53 + 1: "draft"}, {}, None

    @app.middleware("http")
    async def check_sign_in(request, proceed):
        if state.lapsed and request.url.path != state.lapsed[0]:
            return RedirectResponse(*state.lapsed)
        return await proceed(request)

    @app.api_route("/{page}.html", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    def page():
        return HTMLResponse("<h1>Please sign in</h1>")

    @app.get("/notes/{id}", operation_id="read")
    def read(id: int) -> Note:
        return Note(id=id, text=state.notes[id])

    @app.put("/notes/{id}", operation_id="write", status_code=204)
    def write(id: int, note: Note) -> None:
        state.notes[id] = note.text

    @app.post("/notes", operation_id="add", response_model=Note)
    def add(note: Note):
        state.notes[id := len(state.notes)] = note.text
        return RedirectResponse(f"/notes/{id}", 303)

    @app.delete("/notes/{id}", operation_id="remove", status_code=204)
    def remove(id: int) -> None:
        del state.notes[id]

    @app.delete("/old/{status}/{id}", operation_id="remove_old")
    def remove_old(id: int, status: int):
        return RedirectResponse(f"/notes/{id}", status)

    @app.post("/files", operation_id="upload")
    async def upload(file: UploadFile) -> None:
        state.files[file.filename] = await file.read()

    @app.get("/files/{name:path}", operation_id="download")
    def download(name: str):
        return Response(state.files[name], media_type="application/pdf")

    return app


@pytest.fixture
def app():
    with serving(shop()) as running:
        yield running


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app.state.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield app
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_servers_state_is_what_each_cell_was_told():
    with serving(notebook()) as app:
        state, first = app.state, 2**53 + 1
        async with Runtime(providers=[OpenAPIProvider(f"{state.url}/openapi.json")]) as runtime:
            run = runtime.run
            assert (
                await run(f"""
                const note = await tools.read({{ id: {first}n }});
                await tools.write({{ id: note.id, body: {{ ...note, text: note.text + " é" }} }});
            """)
            ).success
            assert state.notes == {first: "draft é"}

            added = await run("await tools.add({ body: { text: 'new' } })")
            assert (added.value, state.notes[1]) == ({"id": 1, "text": "new"}, "new")
            for status, is_removed in [(302, False), (303, False), (307, True)]:
                result = await run(f"await tools.remove_old({{ id: 1, status: {status} }})")
                assert (result.success, 1 not in state.notes) == (is_removed, is_removed)

            calls = [
                f"remove({{ id: {first}n }})",
                "add({ body: { text: '' } })",
                "read({ id: 1 })",
            ]
            for state.lapsed in product(["/login.html", "/home.html"], [302, 303, 307]):
                results = [await run(f"await tools.{call}") for call in calls]
                assert all("answered HTTP" in each.error.message for each in results)
            assert state.notes == {first: "draft é"}
            state.lapsed = None

            copy = await run("""
                const content = Uint8Array.from({ length: 256 }, (_, byte) => byte);
                await tools.upload({ body: { file: { content, filename: "a/b.pdf" } } });
                return [...(await tools.download({ name: "a/b.pdf" }))];
            """)
            assert state.files == {"a/b.pdf": bytes(range(256))} and copy.value == [*range(256)]


CELL = """
const ids = [];
for (let page = 0; page !== undefined; ) {
  const { headers, body } = await tools.shop__orders({ page, with_headers: true });
  ids.push(...body.map((order) => order.id));
  const next = headers.link?.match(/page=(\\d+)/);
  page = next ? Number(next[1]) : undefined;
}
const file = { content: new TextEncoder().encode(ids.join()), filename: "ids.csv" };
const report = await tools.shop__upload({ body: { title: "Été", file } });
return [report, await tools.shop__refund({ id: ids[0] })];
"""


@pytest.mark.anyio
async def test_two_tenants_page_upload_and_approve(app, tmp_path):
    provider = OpenAPIProvider(
        f"{app.state.url}/openapi.json",
        name="shop",
        auth=lambda ctx: TOKENS[ctx.deps],
        approve_writes=True,
        overrides={"shop__upload": {"approval": False}},
    )
    storage = f"sqlite:///{tmp_path}/state.db"
    async with Runtime(providers=[provider], storage=storage) as runtime:
        assert "parts?: Order[]" in runtime.description and "Uint8Array" in runtime.description
        async with runtime.session("a", deps="acme") as a, runtime.session("g", deps="globex") as g:
            paused = [await a.exec(CELL), await g.exec(CELL)]
            assert [each.status for each in paused] == ["paused"] * 2 and app.state.refunds == []
            with closing(sqlite3.connect(tmp_path / "state.db")) as database:
                stored = repr(
                    [
                        database.execute(f"select * from {name}").fetchall()
                        for (name,) in database.execute(
                            "select name from sqlite_master where type = 'table'"
                        ).fetchall()
                    ]
                )
            results = [
                await session.resume(each.cell_id, approve=[each.approvals[0].id])
                for session, each in ((g, paused[1]), (a, paused[0]))
            ]
    assert [each.value for each in results] == [
        [["globex", "Été", "ids.csv", "text/csv", "11,12,13"], None],
        [["acme", "Été", "ids.csv", "text/csv", "1,2,3,4,5"], None],
    ]
    assert (app.state.throttled, app.state.refunds) == ([*TOKENS], [("globex", 11), ("acme", 1)])
    assert "shop__upload" in stored and "tok-" not in stored


def test_the_command_line(app, command, tmp_path, monkeypatch):
    (tmp_path / "shop.json").write_text(json.dumps(app.openapi()))
    monkeypatch.setenv("KEY", TOKENS["acme"])
    monkeypatch.setenv("CODEMODE_G_AUTH", TOKENS["globex"])
    monkeypatch.setenv("CODEMODE_G_URL", app.state.url)
    flags = [
        "--openapi",
        "a=shop.json",
        "--openapi-url",
        app.state.url,
        "--openapi-auth",
        "HTTPBearer=KEY",
    ]
    flags += ["--openapi", "g=shop.json", "--openapi-ask"]
    flags += [
        "--openapi",
        f"{app.state.url}/openapi.json",
        "--openapi-header",
        "Authorization: Bearer ${KEY}",
    ]
    cell = """
        for (const name of ["a__orders", "g__orders", "orders"]) text((await tools[name]())[0].id);
        await tools.g__refund({id: 11})"""
    done = command("run", "-e", cell, *flags)
    assert (done.returncode, done.stdout, app.state.refunds) == (1, "1\n11\n1\n", [])
    assert "needs approval" in done.stderr


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--openapi gone.yaml", "Cannot read gone.yaml: No such file or directory."),
        ("--openapi-ask", "--openapi-ask needs --openapi SPEC."),
        (
            "--openapi a --openapi b",
            "Give each API a name of its own, as in --openapi shop=shop.yaml.",
        ),
        (
            "--openapi a --openapi-auth sk_live_1",
            "Credentials are read from environment variables. The one given is not set.",
        ),
    ],
)
def test_mistakes_on_the_command_line(flags, told, capsys):
    assert main(["types", *flags.split()]) == 2
    assert capsys.readouterr().err == f"codemode: {told}\n"
