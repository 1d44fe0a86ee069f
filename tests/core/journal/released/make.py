"""Prints `database.sql`. It was run once, with release 0.1.0 (commit 8a2ba9e) on PYTHONPATH."""

import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing

import anyio
from released.shop import shop

from codemode import Limits, Runtime
from codemode.agent import Agent
from codemode.testing import ScriptedModel

YEAR_3000 = 32503680000
LIMITS = Limits.model_construct(
    approval_seconds=1000 * 365 * 24 * 3600
)  # Validation allows one year.

PAUSED = """\
interface Order { total: number; scan: Uint8Array; serial: bigint }
enum Speed { Fast = "fast" }
const city = load("city") as string;
store("visits", load("visits") + 1);
const order: Order = await tools.look_up({ order: 7 });
const failure = await tools.look_up({ order: 0 }).catch((error: Error) => error.name);
await new Promise<void>((wake) => setTimeout(wake, 5));
const label = JSON.stringify([
  Date.now(), new Date().toISOString(), performance.now(),
  Math.random(), crypto.randomUUID(), [...crypto.getRandomValues(new Uint8Array(4))], Math.random(),
  order.total.toLocaleString("de-DE"), new URL("../b?c=d e", "https://example.com/a/").href,
]);
text("before the pause");
const receipts = await Promise.all([
  tools.ship({ to: { city }, label, parcels: [{ grams: 5 }], speed: Speed.Fast }),
  tools.refund({ amount: order.total, card: { last_four: "4242" } }),
  tools.remind({ on: "2030-01-01" }),
]);
text("after the pause");
return { order, failure, label, receipts, visits: load("visits") };
"""
PAUSED_TWICE = """\
const denied = await tools.refund({ amount: 1 }).catch((error) => error.message);
[denied, await tools.refund({ amount: 2 })];
"""
INTERRUPTED = """\
const { total } = await tools.look_up({ order: 7 });
text("never shown");
[total, await tools.charge().catch((error) => error.status)];
"""
VALUES = "store('all', { name: 'Zoë', bytes: new Uint8Array([0, 255]), big: 2n ** 70n, no: null })"


async def fill(url):
    async with Runtime(shop([]), storage=url, limits=LIMITS) as runtime:
        await runtime.session("values").exec(VALUES)

        session = runtime.session("paused")
        await session.exec("store('city', 'Tromsø'); store('visits', 1)")
        await session.exec(PAUSED, call_id="x")

        session = runtime.session("paused twice")
        (first,) = (await session.exec(PAUSED_TWICE, call_id="x")).approvals
        await session.resume(first.cell_id, deny={first.id: "too little"})

        await runtime.session("direct").call("refund", {"amount": 3}, call_id="x")

        session = runtime.session("ended")
        ended = await session.exec("text('seen'); (await tools.look_up({ order: 7 })).total")
        async with session.log("cells") as log:
            await log.append(ended.cell_id, {"name": "Zoë", "numbers": [1, 2.5, None]})

        model = ScriptedModel(["Hello.", ("exec", "await tools.refund({ amount: 4 })")])
        agent = Agent(model, runtime, session_id="agent")
        await agent.run("Hello.")
        await agent.run("Refund me.")


async def die(url):
    async with Runtime(shop([], dies=True), storage=url) as runtime:
        await runtime.session("interrupted").exec(INTERRUPTED)


def dump(path):
    print("-- Made by make.py with release 0.1.0, whose tables are the same in both databases.")
    with closing(sqlite3.connect(path)) as database:
        for table in ("codemode_sessions", "codemode_logs"):
            database.execute(f"UPDATE {table} SET expires = {YEAR_3000}")
        # In the order of creation, so that a table comes after the one that it refers to.
        query = "SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL ORDER BY rowid"
        for kind, name, statement in database.execute(query):
            print(f"{statement};")
            for row in database.execute(f"SELECT * FROM {name}") if kind == "table" else []:
                values = [database.execute("SELECT quote(?)", [v]).fetchone()[0] for v in row]
                print(f"INSERT INTO {name} VALUES ({', '.join(values)});")


if __name__ == "__main__":
    if sys.argv[1:]:
        anyio.run(die, sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/codemode.db"
        anyio.run(fill, url)
        assert subprocess.run([sys.executable, __file__, url]).returncode == -9
        dump(f"{folder}/codemode.db")
