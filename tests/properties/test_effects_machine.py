"""Approvals, edits, denials, races and crashes, on two replicas, against a model of the effects."""

import random
from collections import Counter
from contextlib import suppress

import anyio
import pytest

from codemode import CellLibrary, Limits, Runtime, StorageError, ToolContext, tool

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

LIMITS = Limits(max_concurrent_calls=3, linger_seconds=0.01, yield_seconds=None)


class Replica:
    def __init__(self, world):
        self.world, self.is_dead = world, False
        tools = [tool(self.pay, approval=True), self.note, tool(self.read, read_only=True)]
        self.runtime = Runtime(
            tools,
            providers=[CellLibrary(world.folder)],
            storage=world.url,
            history=True,
            limits=LIMITS,
        )
        self.session = self.runtime.session("s", keep_variables=True)

    async def pay(self, token: int, amount: int, ctx: ToolContext) -> int:
        return await self._act(token, amount, ctx)

    async def note(self, token: int, ctx: ToolContext) -> int:
        return await self._act(token, None, ctx)

    async def read(self, size: int) -> str:
        return "x" * size

    async def _act(self, token, amount, ctx):
        world = self.world
        await anyio.lowlevel.checkpoint()
        world.effects.append((token, amount, ctx.call_id))
        if world.random.random() < world.risk:
            self.die()
        return token

    def die(self):
        """From here on, storage hears nothing more of it."""

        async def refuse(*args, **options):
            raise StorageError("The host has died.")

        storage = self.runtime._settings.storage
        storage.append = storage.store_all = storage.records.update = refuse
        self.is_dead = True


class World:
    def __init__(self, seed, url, folder):
        self.random, self.url, self.folder = random.Random(seed), url, folder
        self.risk = self.random.choice([0, 0.12])
        self.effects, self.tokens = [], iter(range(10_000))
        self.allowed = {}
        """By token, the amount that a person approved, or `None` for a denial."""
        self.cells, self.has_crashed = [], False
        (folder / "checked_pay.js").write_text(
            "// @tool: {}\nawait tools.read({size: 1}); tools.pay(args)"
        )
        self.replicas = [Replica(self), Replica(self)]

    def session(self):
        return self.random.choice(self.replicas).session

    def call(self):
        token, pick = next(self.tokens), self.random.choice
        size = pick([10] * 7 + [1_100_000])
        return pick(
            [
                f"tools.pay({{token: {token}, amount: 10}})",
                f"tools.checked_pay({{token: {token}, amount: 10}})",
                f"tools.note({{token: {token}}})",
                f"tools.read({{size: {size}}})",
            ]
        )

    async def begin(self):
        name, pick = f"v{len(self.cells)}", self.random.choice
        batches = []
        for _ in range(pick([1, 2, 3])):
            calls = ", ".join(self.call() for _ in range(pick([1, 2, 6])))
            batches.append(f"await Promise.{pick(['all', 'allSettled'])}([{calls}]);")
        result = await self.session().exec(f"{''.join(batches)} const {name} = 1", call_id="call_0")
        self.cells.append((name, result.cell_id))

    async def decide(self):
        """Several people send the same decisions at once."""
        if not (pending := await self.session().pending()):
            return
        cell_id = self.random.choice(pending).cell_id
        pending = [approval for approval in pending if approval.cell_id == cell_id]
        decisions = {"approve": [], "deny": {}, "edit": {}}
        for approval in self.random.sample(pending, self.random.randint(1, len(pending))):
            amount = self.allowed[approval.input["token"]] = self.random.choice([10, 10, 7, None])
            if amount is None:
                decisions["deny"][approval.id] = "No."
            else:
                decisions["edit"][approval.id] = approval.input | {"amount": amount}

        async def resume(session):
            with suppress(StorageError):
                await session.resume(cell_id, **decisions)
                if any(replica.is_dead for replica in self.replicas):
                    group.cancel_scope.cancel()  # The others would wait for the dead one.

        async with anyio.create_task_group() as group:
            for _ in range(self.random.choice([1, 3])):
                group.start_soon(resume, self.session())

    async def recover(self):
        """Replace the dead, and carry on what they left."""
        while True:
            for at, replica in enumerate(self.replicas):
                if replica.is_dead:
                    await replica.runtime.aclose()
                    self.replicas[at], self.has_crashed = Replica(self), True
            if not (left := await self.session().interrupted()):
                return
            await self.session().resume(left[0])

    async def check(self):
        session = self.session()
        tokens, _, keys = zip(*self.effects, strict=True) if self.effects else ((), (), ())
        assert max(Counter(tokens).values(), default=1) == 1 and len(set(keys)) == len(keys)
        paid = {token: amount for token, amount, _ in self.effects if amount}
        assert paid == {token: amount for token, amount in self.allowed.items() if amount}

        ends = {name: await session.wait(cell_id) for name, cell_id in self.cells}
        assert {end.status for end in ends.values()} <= {"completed", "failed"}
        completed = {
            name for name, end in ends.items() if end.status == "completed" and not end.refusal
        }
        recalled = await session.exec(
            "const seen = []; for (let n = 1; ; n++) { try { recall(n) } catch { break }"
            "for (const c of recall(n).calls) if (c.name === 'pay' && c.status === 'ok')"
            "seen.push(c.input) };"
            "[seen, Object.keys(globalThis)]"
        )
        inputs, variables = recalled.value
        recorded = [
            call.input
            for each in await session.history()
            for call in each.calls
            if call.name == "pay" and call.success
        ]
        assert completed <= set(variables)
        for seen in inputs, recorded:
            amounts = {each["token"]: each["amount"] for each in seen}
            assert amounts.items() <= paid.items() and (self.has_crashed or amounts == paid)


@pytest.mark.parametrize("seed", range(12))
async def test_the_effects_are_those_that_were_allowed(seed, sqlite_url, tmp_path):
    (folder := tmp_path / "cells").mkdir()
    world = World(seed, sqlite_url, folder)
    try:
        for _ in range(10):
            await world.random.choice([world.begin, world.decide, world.decide])()
            await world.recover()
        while await world.session().pending():
            await world.decide()
            await world.recover()
        await world.check()
    finally:
        for replica in world.replicas:
            await replica.runtime.aclose()
