"""Two scripted tasks, with `exec` and with direct calls: requests, and tokens in o200k."""

import json
from collections.abc import Iterable
from typing import Any

import bpe_openai
from harness import header, row

from codemode import Runtime, tool
from codemode.agent import Agent, Request, model_tool
from codemode.testing import ScriptedModel

CHAIN, TICKETS = 30, 200
ANGRY = list(range(10, TICKETS + 1, 10))
FOLLOWING = """let ticket = await tools.get_ticket({ id: 1 });
while (ticket.duplicate_of) ticket = await tools.get_ticket({ id: ticket.duplicate_of });
await tools.answer({ value: ticket.owner });"""
CLASSIFYING = """const tickets = await tools.list_tickets();
const isAngry = await Promise.all(tickets.map((ticket) =>
  tools.ask_model({ prompt: `Is this angry?\\n${ticket.body}`, schema: { type: "boolean" } })));
await tools.answer({ value: tickets.filter((_, at) => isAngry[at]).map(({ id }) => id) });"""

encoding = bpe_openai.get_encoding("o200k_base")


async def get_ticket(id: int) -> dict[str, object]:
    """Look a ticket up by its number."""
    ending = "Fix it NOW." if id in ANGRY else "Thank you."
    return {
        "id": id,
        "title": f"Export fails for large files ({id})",
        "body": "Exporting a report of over 10,000 rows ends in a time-out. " * 3 + ending,
        "owner": f"team-{id}",
        "duplicate_of": id + 1 if id < CHAIN else None,
    }


async def list_tickets() -> list[dict[str, object]]:
    """List the open tickets."""
    return [await get_ticket(id) for id in range(1, TICKETS + 1)]


@tool(final=True)
async def answer(value: Any) -> Any:
    """Give the user the answer."""
    return value


def tokens(requests: Iterable[Request]) -> int:
    """Count the texts and the tools' schemas. Each vendor adds a few tokens around them."""
    texts = []
    for request in requests:
        texts.append(request.instructions)
        for spec in request.tools:
            texts += spec.name, spec.description, json.dumps(spec.parameters, separators=(",", ":"))
        fields = "name", "content", "input", "arguments", "output"
        texts += (item[field] for item in request.input for field in fields if field in item)
    return sum(len(encoding.encode(text)) for text in texts)


async def compare(title: str, task: str, cell: str, calls: list[Any], value: Any) -> None:
    judge = ScriptedModel([lambda asked: json.dumps("NOW" in asked.input[0]["content"])] * TICKETS)
    tools = [get_ticket, list_tickets, answer]
    code = ScriptedModel([("exec", cell)])
    direct = ScriptedModel([*calls, ("answer", {"value": value})])
    async with Runtime([*tools, model_tool(judge, max_calls=TICKETS)]) as runtime:
        assert (await Agent(code, runtime).run(task)).value == value
    async with Runtime(tools) as runtime:
        assert (await Agent(direct, runtime, mode="direct").run(task)).value == value

    header(title, "Code mode", "Direct", "Ratio")
    for name, count in ("Requests to", len), ("Tokens sent to", tokens):
        ours, theirs = count(code.requests), count(direct.requests)
        row(f"{name} the main model", f"{ours:,}", f"{theirs:,}", f"{ours / theirs:.3f}")
        if judge.requests:
            row(f"{name} `ask_model`", f"{count(judge.requests):,}", "0", "")


async def measure() -> None:
    await compare(
        f"{CHAIN} dependent calls",
        "Follow ticket 1 through its duplicates, and name the owner of the last one.",
        FOLLOWING,
        [("get_ticket", {"id": id}) for id in range(1, CHAIN + 1)],
        f"team-{CHAIN}",
    )
    await compare(
        f"Classifying {TICKETS} tickets",
        "Classify the open tickets, and give me the angry ones.",
        CLASSIFYING,
        [("list_tickets", {})],
        ANGRY,
    )
