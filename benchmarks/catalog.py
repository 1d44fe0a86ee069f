"""A runtime with 10,000 tools, beside one with a single tool."""

import itertools
import random
import time
from functools import partial
from typing import Any

from harness import header, medians, row

from codemode import Runtime, Session, Tool

TOOLS = 10_000
VERBS = ["get", "list", "create", "update", "delete", "search", "merge", "export", "close", "sync"]
THINGS = "order invoice customer ticket branch report alarm page file member".split()  # noqa: SIM905


async def handle(arguments: Any, ctx: Any) -> None:
    pass


def definitions() -> list[tuple[str, str, dict[str, Any]]]:
    """Few distinct words, so that each is in thousands of tools: the hard case for search."""
    chance, made = random.Random(0), []
    for service, verb, thing in itertools.product(range(TOOLS // 100), VERBS, THINGS):
        others = chance.sample(THINGS, 3)
        description = (
            f"{verb.title()} a {thing} of service {service}, with its {others[0]} and {others[1]}. "
            f"Results are paged, and can be filtered by {others[2]}, owner or date."
        )
        fields = {f"{name}_id": {"type": "string", "description": "Its id."} for name in others}
        schema = {"type": "object", "properties": fields | {"limit": {"type": "integer"}}}
        made.append((f"service{service}__{verb}_{thing}", description, schema))
    return made


async def empty_cell(runtime: Runtime) -> Any:
    return (await runtime.run("1")).value


async def search(session: Session) -> str:
    call = await session.call("tool_search", {"query": "merge the branch of service42"})
    return call.output["tools"][0]["name"]


async def started(made: list[tuple[str, str, dict[str, Any]]]) -> tuple[Runtime, float]:
    began = time.perf_counter()
    runtime = await Runtime([Tool(*definition, handle) for definition in made]).__aenter__()
    assert runtime.description
    return runtime, (time.perf_counter() - began) * 1000


async def measure() -> None:
    made = definitions()
    (one, start_one), (many, start_many) = await started(made[:1]), await started(made)
    async with one, many, many.session() as session:
        cell_many, cell_one = await medians(
            [partial(empty_cell, many), partial(empty_cell, one)], expect=1, rounds=15, in_a_row=20
        )
        began = time.perf_counter()
        await search(session)
        first = (time.perf_counter() - began) * 1000
        (later,) = await medians(
            [partial(search, session)], expect="service42__merge_branch", rounds=5, in_a_row=20
        )

    header("Catalog", f"{TOOLS:,} tools", "One tool", "Ratio")
    for title, big, small in (
        ("Start and describe", start_many, start_one),
        ("Empty cell", cell_many, cell_one),
    ):
        row(title, f"{big:.2f} ms", f"{small:.2f} ms", f"{big / small:.2f}")
    row("First search, which builds the index", f"{first:.2f} ms", "", "")
    row("Later searches", f"{later:.2f} ms", "", "")
