"""Arguments that are made to be slow to check get a verdict, or a refusal that names a budget."""

import copy
from datetime import date
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import anyio
import pytest
from calling import call, echoing, fault
from pydantic import AfterValidator, BaseModel, Field, model_validator
from support import counting_work

from codemode import Runtime, Tool

pytestmark = pytest.mark.anyio

COLLIDING = "Array.from({length: 3000}, (_, n) => BigInt(n) * (2n ** 61n - 1n))"


class Row(BaseModel):
    id: int
    on: date


class Tree(BaseModel):
    children: list["Tree | NamedTree"]


class NamedTree(Tree):
    name: str


class Copying(BaseModel):
    children: list["Copying | AlsoCopying"]

    @model_validator(mode="before")
    @classmethod
    def _copy(cls, data):
        return copy.deepcopy(data)


class AlsoCopying(Copying):
    pass


def taking(annotation):
    async def f(value: annotation):
        return len(value)

    return f


@pytest.mark.parametrize(
    ("row", "message"),
    [("{}", "value[0].id is missing"), ("{id: 1, on: ''}", "value.0.on: Input should be a valid")],
)
async def test_long_array_is_checked_off_the_loop_as_far_as_its_first_faults(row, message):
    async with Runtime([taking(list[Row])]) as runtime:
        with counting_work() as work:
            result = await runtime.run(f"await tools.f({{value: new Array(12000).fill({row})}})")
    assert message in result.text and "value[9]" not in result.text
    assert work["on the loop"] < 12_000


@pytest.mark.parametrize("is_async", [True, False])
async def test_loop_turns_while_a_long_array_is_converted(is_async):
    turns, seen = [0], set()
    Items = list[Annotated[date, AfterValidator(lambda item: seen.add(turns[0]) or item)]]

    def in_thread(value: Items):
        return len(value)

    async def turn():
        while True:
            turns[0] += 1
            await anyio.sleep(0.001)

    async with anyio.create_task_group() as group:
        group.start_soon(turn)
        argument = "{value: new Array(50000).fill('2026-01-31')}"
        record = await call(taking(Items) if is_async else in_thread, argument)
        group.cancel_scope.cancel()
    assert record.output == 50_000 and len(seen) > 2


async def test_large_call_is_not_overtaken_while_it_is_checked():
    order = []

    async def note(args, ctx):
        order.append(len(args))

    async with Runtime([Tool("note", "", True, note)]) as runtime, runtime.session() as session:
        async with anyio.create_task_group() as group:
            group.start_soon(session.call, "note", [0] * 200_000)
            await anyio.wait_all_tasks_blocked()
            await session.call("note", [0])
    assert order == [200_000, 1]


async def test_recursive_union_still_prefers_the_member_with_more_fields():
    async def kinds(tree: Tree | NamedTree):
        return [type(tree).__name__, *(await kinds(tree.children[0]) if tree.children else ())]

    argument = "{tree: {name: 'a', children: [{name: 'b', children: [{children: []}]}]}}"
    assert (await call(kinds, argument)).output == ["NamedTree", "NamedTree", "Tree"]


async def test_union_whose_validators_copy_their_input_has_a_budget():
    deep = "{value: Array(40).fill().reduce((child) => ({children: [child]}), {children: []})}"
    assert "tries to match. Nest it less deeply" in await fault(taking(Copying), deep)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (set[int], COLLIDING),
        (frozenset[Any], COLLIDING),
        (set[Decimal], f"{COLLIDING}.map(String)"),
        (set[UUID], f"{COLLIDING}.map((n) => n.toString(16).padStart(32, '0'))"),
        (dict[int, int], f"Object.fromEntries({COLLIDING}.map((n) => [n, 0]))"),
    ],
)
async def test_colliding_keys_are_refused(annotation, value):
    assert "have the same hash" in await fault(taking(annotation), f"{{value: {value}}}")


async def test_large_integers_that_do_not_collide_make_a_set():
    value = "Array.from({length: 3000}, (_, n) => BigInt(n) + 2n ** 200n)"
    assert (await call(taking(set[int]), f"{{value: {value}}}")).output == 3000


@pytest.mark.parametrize(
    ("items", "is_unique"),
    [("1, true, '1', [1], 1.5", True), ("{a: 1, b: 2}, {b: 2, a: 1}", False), ("2 ** 70", False)],
)
async def test_unique_items_beside_a_big_integer(items, is_unique):
    record = await call(echoing({"uniqueItems": True}), f"[2n ** 70n, {items}]")
    assert record.success if is_unique else "has non-unique elements" in record.output


@pytest.mark.parametrize(
    ("schema", "value", "reason"),
    [
        ({"items": {"pattern": r"^(a+)+\1$"}}, "Array(5000).fill('a'.repeat(40) + 'b')", "backtr"),
        ({"not": {"pattern": r"^(a+)+\1$"}}, "'a'.repeat(40) + 'b'", "backtracks"),
        ({"pattern": "(?=.*x)a"}, "'a'.repeat(1e6)", "over 10,000 characters"),
        ({"patternProperties": {"(?=.*x)a": True}}, "{['a'.repeat(1e6)]: 1}", "over 10,000"),
        ({"pattern": "a[ab]{999}c"}, "'a'.repeat(1e6)", "over 16,794 characters"),
    ],
)
async def test_slow_pattern_has_a_budget(schema, value, reason):
    message = await fault(echoing(schema), value)
    assert "cannot be checked against the pattern" in message and reason in message


@pytest.mark.parametrize("pattern", [r"^(?!.*\.\.)(?=[a-z(]+)(a|b)+$", "^(a+)+$", "^a{2,}$"])
async def test_linear_pattern_takes_a_long_string(pattern):
    assert (await call(echoing({"pattern": pattern}), "'a'.repeat(1e6)")).success


async def test_typed_pattern_is_read_as_pydantic_reads_it():
    word = Annotated[str, Field(pattern=r"^\w+\d$")]
    assert (await call(taking(word), "{value: 'Zoë٣'}")).output == 4
    assert "does not match" in await fault(taking(word), "{value: 'Zoë ٣'}")
    assert "does not match" in await fault(echoing({"pattern": r"^\w+$"}), "'Zoë'")
