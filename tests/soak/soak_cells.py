"""The cells of the soak. Each checks its own result, by a token that no other cell has."""

import os
import resource
import signal
from collections import Counter
from contextlib import suppress
from itertools import count
from typing import Literal

import anyio
from pydantic import BaseModel
from support import children

from codemode import Limits, Tool, ToolContext, tool

LIMITS = Limits(cpu_seconds=5, wall_seconds=120, memory_bytes=64 << 20, yield_seconds=None)

effects = Counter()
_holds = {}
_marks = count(1)


async def record(token: str, ctx: ToolContext) -> str:
    effects[token] += 1
    return f"{ctx.session_id}:{token}"


def in_thread(token: str, ctx: ToolContext) -> str:
    return f"{ctx.session_id}:{token}"


@tool(approval=True)
async def guarded(token: str, ctx: ToolContext) -> str:
    return await record(token, ctx)


@tool(read_only=True)
async def hold(token: str) -> None:
    _holds[token]()
    await anyio.sleep_forever()


async def panic() -> None:
    raise KeyError("a planted bug")


class Row(BaseModel):
    id: int


class And(BaseModel):
    op: Literal["and"]
    args: list["And | Or | Row"]


class Or(And):
    op: Literal["or"]


async def query(where: And | Or | Row) -> None:
    pass


async def insert(rows: list[Row], keys: frozenset[int] = frozenset()) -> int:
    return len(rows)


@tool(read_only=True)
async def keep(data: list) -> None:
    await anyio.sleep_forever()


match = Tool("match", "", {"items": {"pattern": r"^(a+)+\1$"}}, lambda args, ctx: None)
TOOLS = [record, in_thread, guarded, hold, panic, query, insert, keep, match]

_DEEP = "tools.query({where: Array(90).fill().reduce((w) => ({op: 'or', args: [w]}), %s)})"
HOSTILE = {
    _DEEP % "{id: 1}": "Script completed",
    _DEEP % "{id: '1'}": "args[0].id: expected an integer",
    "tools.insert({rows: Array(size).fill({id: 1})})": "Script completed",
    "tools.insert({rows: Array(size).fill({})})": "rows[0].id is missing",
    "tools.insert({rows: [], keys: Array.from({length: size / 10}, "
    "(_, n) => BigInt(n) * (2n ** 61n - 1n))})": "have the same hash",
    "tools.match(Array(size / 10).fill('a'.repeat(40) + 'b'))": "cannot be checked",
    "Promise.all(Array.from({length: size / 100}, (_, n) => tools['insrt' + n]()))": "mean insert",
    "for (let n = 0; n < 3; n++) text('[' + '0,'.repeat(9 * size) + '0]')": "more items truncated",
    "const data = Array(size).fill({}); for (;;) tools.keep({data})": "Arguments of unfinished",
}
"""Cells that aim at the host and not at their worker, each with a part of its due result."""

FILLS_THE_HOST = """
const data = Array.from({length: size / 2.2}, (_, n) => ({['k' + n]: 0}));
for (let n = 0; n < 6; n++) await tools.insert({rows: [], data}).catch(() => {});
for (let n = 0; n < 4; n++) tools.keep({data});
await new Promise((resolve) => setTimeout(resolve, size / 100));
return [data, data, data, data]
"""
"""With `size` a 350th of `memory_bytes`, it has the most records, arguments and value at once.

Objects with one key each, all different, take the most beyond what the host weighs them at."""


class Crashed(Exception):
    """It is right only if the launcher was killed meanwhile."""


def unless_crashed(result):
    if result.error and result.error.kind == "crash":
        raise Crashed(result.text)
    return result


class Visitor:
    """One session, and what it should hold."""

    def __init__(self, runtime, id):
        self._runtime, self.session = runtime, runtime.session(id)
        self.may_be_stored = {None}

    async def _exec(self, source, token, **limits):
        source = f"const token = '{token}'; {source}"
        if not limits:
            return unless_crashed(await self.session.exec(source))
        async with self._runtime.session(self.session.id, limits=Limits(**limits)) as session:
            return unless_crashed(await session.exec(source))

    def _check(self, result, token, statuses):
        assert result.value == f"{self.session.id}:{token}", result.text
        assert [call.status for call in result.calls] == statuses, result.calls

    async def computes(self, token):
        result = await self._exec("text(token); [...token].reverse().join('')", token)
        assert result.output == f"{token}\n{token[::-1]}", result.text

    async def calls(self, token):
        source = "await tools.record({token}); await tools.in_thread({token})"
        self._check(await self._exec(source, token), token, ["ok", "ok"])
        assert effects[token] == 1

    async def fans_out(self, token):
        source = (
            "[...new Set(await Promise.all([1, 2, 3, 4].map(() => tools.record({token}))))] + ''"
        )
        self._check(await self._exec(source, token), token, ["ok"] * 4)
        assert effects[token] == 4

    async def stores(self, token):
        earlier = set(self.may_be_stored)
        self.may_be_stored.add(token)
        result = await self._exec("const last = load('last'); store('last', token); last", token)
        assert result.success and result.value in earlier, result.text
        self.may_be_stored = {token}

    async def is_typescript(self, token):
        source = "const reply: string = await tools.record({token}); reply as string"
        self._check(await self._exec(source, token), token, ["ok"])

    async def yields(self, token):
        limits = Limits(yield_seconds=120)
        async with self._runtime.session(self.session.id, limits=limits) as session:
            source = f"yield_control(); await tools.record({{token: '{token}'}})"
            first = unless_crashed(await session.exec(source))
            self._check(unless_crashed(await session.wait(first.cell_id)), token, ["ok"])

    async def pauses(self, token):
        paused = await self._exec("await tools.guarded({token})", token)
        assert effects[token] == 0
        result = await self.session.resume(paused.cell_id, approve=[paused.approvals[0].id])
        self._check(unless_crashed(result), token, ["ok"])
        assert effects[token] == 1

    async def spins(self, token):
        result = await self._exec("text(token); for (;;) {}", token, cpu_seconds=0.05)
        assert (result.error.kind, result.output) == ("timeout", token), result.text

    async def floods(self, token):
        result = await self._exec("for (let n = 0; n < 2000; n++) text(token.repeat(50))", token)
        assert result.success and "truncated" in result.output and len(result.output) < 41_000
        assert result.output.startswith(token * 50) and result.output.endswith(token * 50)

    async def exhausts_memory(self, token):
        source = "const kept = []; for (;;) kept.push(new Uint8Array(1 << 20).fill(1))"
        result = await self._exec(source, token, memory_bytes=16 << 20)
        assert result.error.kind == "memory", result.text

    async def panics(self, token):
        result = await self._exec("await tools.panic().catch(text); tools.record({token})", token)
        self._check(result, token, ["aborted", "ok"])

    async def is_cancelled(self, token):
        with anyio.CancelScope() as scope:
            _holds[token] = scope.cancel
            try:
                await self._exec("await tools.hold({token})", token)
            finally:
                del _holds[token]
        assert scope.cancelled_caught

    async def loses_its_worker(self, token):
        mark = next(_marks) % 100_000 + 1  # It shows in the limit on the worker's address space.
        _holds[token] = lambda: _kill_worker(2 * mark)
        limits = {"memory_bytes": (64 << 20) + mark, "linger_seconds": 0}
        try:
            result = await self._exec("text(token); await tools.hold({token})", token, **limits)
        except Crashed as crash:
            if token not in str(crash) or "signal 9" not in str(crash):
                raise
        else:
            raise AssertionError(result.text)
        finally:
            del _holds[token]


GOOD = [Visitor.computes, Visitor.calls, Visitor.fans_out, Visitor.stores] * 4
GOOD += [Visitor.is_typescript, Visitor.yields, Visitor.pauses]
BAD = [Visitor.spins, Visitor.floods, Visitor.exhausts_memory]
BAD += [Visitor.panics, Visitor.is_cancelled, Visitor.loses_its_worker]


def workers():
    return [worker for launcher in children() for worker in children(launcher)]


def _kill_worker(mark):
    for worker in workers():
        with suppress(ProcessLookupError):
            if resource.prlimit(worker, resource.RLIMIT_AS)[0] % (1 << 20) == mark:
                os.kill(worker, signal.SIGKILL)
