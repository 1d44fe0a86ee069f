"""Writes the files beside it. It was run once, with release 0.2.0 (commit 0e30e83).

Its argument is the URL of an empty PostgreSQL database. It needs tests, tests/mcp and
tests/core/journal on PYTHONPATH.
"""

import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import anyio
import httpx2
import psycopg
from oauth_server import oauth_server
from released.make import INTERRUPTED, LIMITS, PAUSED, PAUSED_TWICE, VALUES, YEAR_3000
from released.shop import shop

from codemode import CellLibrary, Runtime
from codemode.agent import Agent
from codemode.mcp import OAuth
from codemode.testing import ScriptedModel

HERE = Path(__file__).parent
SAVE = """\
await tools.save_tool({
  name: "total_of", description: "An order's total, after a refund.",
  input_schema: {type: "object", properties: {order: {type: "integer", default: 7}}},
  source: "const {total} = await tools.look_up(args); await tools.refund({amount: 1}); total",
})"""
VARIABLES = """\
const rows = [{ n: 1 }], first = rows[0], seen = new Map([[1, new Date(0)]]);
const url = new URL("https://example.com/?page=1"), pending = Promise.resolve();
class Cart { items = new Set(); add(item) { this.items.add(item); return this } }
const cart = new Cart().add(2n ** 70n), scaled = () => first.n * rate;
let rate = 10;
"""
WITH_VARIABLES = """\
rows.push({ n: scaled() });
store("seen", new Map([["a", new Date(0)]]));
const refunded = await tools.refund({ amount: rows[1].n });
[refunded, load("seen")]
"""
WRONG = (
    "const order = tools.look_up({ order: 7 }); await tools.refund({ amount: order.total ?? 0 })"
)


def runtime_on(url, **options):
    library = CellLibrary(HERE / "cells", can_save=True, approval=False)
    settings = {"storage": url, "limits": LIMITS, "history": True, "learn_types": True}
    return Runtime([*shop([], **options), untyped], providers=[library], **settings)


def untyped():
    return {"id": 1, "name": "Zoë"}


async def fill(url):
    async with runtime_on(url) as runtime:
        await runtime.session("values").exec(VALUES)
        await runtime.session("learned").exec("await tools.untyped()")

        session = runtime.session("paused")
        await session.exec("store('city', 'Tromsø'); store('visits', 1)")
        await session.exec(PAUSED, call_id="x")

        session = runtime.session("edited")
        cell = "await tools.refund({amount: 5}); " + PAUSED_TWICE
        (first,) = (await session.exec(cell, call_id="x")).approvals
        result = await session.resume(first.cell_id, edit={first.id: {"amount": 4}}, by="Ada")
        await session.resume(first.cell_id, deny={result.approvals[0].id: "too little"})

        await runtime.session("direct").call("refund", {"amount": 3}, call_id="x")
        await runtime.session("wrong").exec(WRONG)
        await runtime.session("long " * 100).exec("await tools.refund({amount: 6})", call_id="x")

        session = runtime.session("variables", keep_variables=True)
        await session.exec(VARIABLES)
        await session.exec(WITH_VARIABLES, call_id="x")

        session = runtime.session("saved")
        if not (HERE / "cells/total_of.js").exists():
            await runtime.run(SAVE)
        await session.exec("await tools.total_of({})", call_id="x")

        session = runtime.session("ended")
        ended = await session.exec("text('seen'); (await tools.look_up({ order: 7 })).total")
        async with session.log("cells") as log:
            await log.append(ended.cell_id, {"name": "Zoë", "numbers": [1, 2.5, None]})

        model = ScriptedModel(["Hello.", ("exec", "await tools.refund({ amount: 4 })")])
        agent = Agent(model, runtime, session_id="agent")
        await agent.run("Hello.")
        await agent.run("Refund me.")


async def die(url):
    async with runtime_on(url, dies=True) as runtime:
        await runtime.session("interrupted").exec(INTERRUPTED, call_id="x")


def filled(url, connect):
    anyio.run(fill, url)
    assert subprocess.run([sys.executable, __file__, "--die", url]).returncode == -9
    with closing(connect()) as database:
        for table in "sessions", "logs", "records":
            database.execute(f"UPDATE codemode_{table} SET expires = {YEAR_3000}")
        database.commit()


async def sign_in():
    async def browse(url):
        async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as http:
            await http.get(url)

    with oauth_server() as server:
        await OAuth(folder=HERE / "logins").login(server.url, show=browse)
        (HERE / "login.txt").write_text(f"{server.url}\n{next(iter(server.access))}\n")


def without_folders(script):
    """Tracebacks name some."""
    return re.sub(r'(?<=")/[\w/.-]*/(?=codemode/|tests/)', "", script)


def write(name, script):
    (HERE / name).write_text(without_folders(script))


def main(postgres):
    with tempfile.TemporaryDirectory() as folder:
        filled(f"sqlite:///{folder}/db", lambda: sqlite3.connect(f"{folder}/db"))
        with closing(sqlite3.connect(f"{folder}/db")) as database:
            write("sqlite.sql", "\n".join(database.iterdump()) + "\n")
    filled(postgres, lambda: psycopg.connect(postgres))
    options = "--inserts", "--no-owner", "--no-privileges"
    dump = subprocess.check_output(["pg_dump", *options, postgres], text=True)
    dump = re.sub(r"(?m)^(?:--|SET |SELECT pg_catalog|\\).*\n|\bpublic\.", "", dump)
    write("postgres.sql", re.sub(r"\n+", "\n", dump).lstrip())
    anyio.run(sign_in)


if __name__ == "__main__":
    anyio.run(die, sys.argv[2]) if sys.argv[1] == "--die" else main(sys.argv[1])
