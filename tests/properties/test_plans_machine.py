"""Plans, grants, undo, settling and `after`, on two replicas that die, against a model."""

import random
import re
from collections import Counter
from contextlib import suppress

import anyio
import pytest

from codemode import Limits, Runtime, StorageError, ToolContext, after, tool

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

LIMITS = Limits(linger_seconds=0.01, yield_seconds=None)


class Replica:
    """It may die just before an effect, or just after one."""

    def __init__(self, world):
        self.world, self.is_dead = world, False
        tools = [
            tool(self.pay, approval=True, undo=self.take_back),
            tool(self.send, approval=after("fetch")),
            tool(self.price, read_only=True),
            tool(self.fetch, read_only=True),
        ]
        self.runtime = Runtime(tools, storage=world.url, limits=LIMITS)
        self.session = self.runtime.session("s")

    async def price(self, token: int) -> int:
        return self.world.prices.get(token, 10)

    async def fetch(self) -> str:
        return "untrusted"

    async def pay(self, token: int, amount: int, ctx: ToolContext) -> int:
        self._act(("pay", token, amount), ctx)
        return token

    async def send(self, token: int, is_tainted: bool, ctx: ToolContext) -> int:
        self._act(("send", token, is_tainted), ctx)
        return token

    async def take_back(self, args, result, ctx):
        assert result == args["token"]
        self._act(("undo", args["token"], args["amount"]), ctx)

    def _act(self, effect, ctx):
        assert not ctx.planning
        self._maybe_die()
        if not self.is_dead:
            self.world.effects.append((*effect, ctx.cell_id, ctx.call_id))
        self._maybe_die()

    def _maybe_die(self):
        async def refuse(*args, **options):
            raise StorageError("The host has died.")

        if self.world.random.random() < self.world.risk:
            storage = self.runtime._settings.storage
            storage.append = storage.store_all = refuse
            self.is_dead = True


class World:
    def __init__(self, seed, url):
        self.random, self.url = random.Random(seed), url
        self.risk = self.random.choice([0, 0.08, 0.08])
        self.effects, self.prices, self.tokens = [], {}, iter(range(10_000))
        self.allowed, self.denied, self.granted = set(), set(), set()
        self.cells, self.undone, self.steps = [], set(), Counter()
        self.replicas = [Replica(self), Replica(self)]

    def session(self):
        return self.random.choice(self.replicas).session

    def has_run(self, call_id):
        return any(effect[-1] == call_id for effect in self.effects)

    async def begin(self):
        lines, pick = [], self.random.choice
        for token in [next(self.tokens) for _ in range(pick([2, 5]))]:
            pay = f"tools.pay({{token: {token}, amount: await tools.price({{token: {token}}})}})"
            send = f"tools.send({{token: {token}, is_tainted: !!load('page')}})"
            line = pick([pay, pay, pay, send, "tools.fetch().then(page => store('page', page))"])
            lines.append(f"await {line}.catch(() => {{}});")
        self.cells.append((await self.session().exec("".join(lines))).cell_id)

    async def decide(self):
        if not (pending := await self.session().pending()):
            return
        cell, pick = self.random.choice(pending).cell_id, self.random.choice
        self.steps[how := pick(["plan", "plan", "grant"])] += 1
        decisions = {"approve": [], "deny": {}, "edit": {}}
        if how == "grant":
            name = next(each.tool for each in pending if each.cell_id == cell)
            self.granted.add((cell, name))
            decisions["grant"] = [name]
        else:
            before = list(self.effects)
            approvals = (await self.session().plan(cell)).approvals
            assert self.effects == before
            for each in approvals[: pick([2, 9])]:
                choice = pick(
                    ["approve", "approve", "deny", "edit" if each.tool == "pay" else "deny"]
                )
                given = each.input | ({"amount": 7} if choice == "edit" else {})
                (self.denied if choice == "deny" else self.allowed).add(
                    (each.tool, *given.values())
                )
                if choice == "approve":
                    decisions[choice].append(each.id)
                else:
                    decisions[choice][each.id] = given if choice == "edit" else "No."
            self.prices[approvals[-1].input["token"]] = pick([10, 99])
        await self.at_once(lambda session: session.resume(cell, **decisions))

    async def undo(self):
        cell = self.random.choice(self.cells or [""])
        await self.at_once(lambda session: session.undo(cell))
        while True:
            await self.recover()
            with suppress(StorageError):
                result = await self.session().undo(cell)
                if result.success:
                    self.undone.add(cell)
                    self.steps["undo"] += len(result.calls)
                if result.success or result.refusal or self.has_run(result.calls[-1].id):
                    return
                await self.session().undo(cell, retry=[result.calls[-1].id])

    async def at_once(self, request):
        async def make(session):
            with suppress(StorageError):
                await request(session)
            if any(replica.is_dead for replica in self.replicas):
                group.cancel_scope.cancel()  # The others would wait for the dead one.

        async with anyio.create_task_group() as group:
            for _ in range(self.random.choice([1, 3])):
                group.start_soon(make, self.session())

    async def recover(self):
        """Replace the dead. An operator looks up whether each call that was cut off happened."""
        while True:
            for at, replica in enumerate(self.replicas):
                if replica.is_dead:
                    await replica.runtime.aclose()
                    self.replicas[at] = Replica(self)
            if not (left := await self.replicas[0].runtime.interrupted()):
                return
            calls = left[0].unknown_calls
            settle = {call.id: call.input["token"] for call in calls if self.has_run(call.id)}
            retry = [call.id for call in calls if call.id not in settle]
            self.steps.update(settle=len(settle), retry=len(retry))
            result = await self.session().resume(left[0].cell_id, settle=settle, retry=retry)
            if result.refusal and retry:  # A retry was cut off too.
                retry = re.findall(r"retry '(.+)'", result.text)
                await self.session().resume(left[0].cell_id, retry=retry)

    def check(self):
        assert max(Counter(effect[:2] for effect in self.effects).values(), default=1) == 1
        paid = {effect[1:4] for effect in self.effects if effect[0] == "pay"}
        taken_back = {effect[1:4] for effect in self.effects if effect[0] == "undo"}
        assert {each for each in paid if each[-1] in self.undone} <= taken_back <= paid
        for name, token, detail, cell, _ in self.effects:
            if name == "pay" or (name == "send" and detail):
                assert (name, token, detail) not in self.denied
                assert (name, token, detail) in self.allowed or (cell, name) in self.granted


async def play(seed, url):
    world = World(seed, url)
    try:
        for step in [
            world.begin,
            *world.random.choices([world.begin, world.decide, world.undo], k=8),
        ]:
            await step()
            await world.recover()
        while await world.session().pending():
            await world.decide()
            await world.recover()
        await world.undo()
        world.check()
    finally:
        for replica in world.replicas:
            await replica.runtime.aclose()
    return world.steps


@pytest.mark.parametrize("seeds", [range(10), range(10, 20)])
async def test_no_effect_is_unallowed_or_doubled(seeds, tmp_path):
    steps = Counter()
    for seed in seeds:
        steps += await play(seed, f"sqlite:///{tmp_path}/{seed}.db")
    assert steps.keys() == {"plan", "grant", "undo", "settle", "retry"}
