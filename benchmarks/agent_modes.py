"""One scripted task of 30 dependent calls, with `exec` and with direct calls."""

import json
from dataclasses import asdict

from harness import header, row

from codemode import Runtime
from codemode.agent import Agent, Request
from codemode.testing import ScriptedModel

CALLS = 30
TASK = "Follow ticket 1 through its duplicates, and name the owner of the last one."
CELL = """let ticket = await tools.get_ticket({ id: 1 });
while (ticket.duplicate_of) ticket = await tools.get_ticket({ id: ticket.duplicate_of });
return ticket.owner;"""


async def get_ticket(id: int) -> dict[str, object]:
    """Look a ticket up by its number."""
    return {
        "id": id,
        "title": f"Export fails for large files ({id})",
        "body": "Exporting a report of over 10,000 rows ends in a time-out. " * 3,
        "owner": f"team-{id}",
        "duplicate_of": id + 1 if id < CALLS else None,
    }


def size(request: Request) -> int:
    return len(json.dumps(asdict(request), separators=(",", ":")))


async def measure() -> None:
    scripts = {
        "code": [("exec", CELL)],
        "direct": [("get_ticket", {"id": id}) for id in range(1, CALLS + 1)],
    }
    requests = {}
    async with Runtime([get_ticket]) as runtime:
        for mode, steps in scripts.items():
            model = ScriptedModel([*steps, "Done."])
            await Agent(model, runtime, mode=mode).run(TASK)
            assert f"team-{CALLS}" in model.requests[-1].input[-1]["output"]
            requests[mode] = model.requests

    header(f"A task of {CALLS} dependent calls", "Code mode", "Direct", "Ratio")
    for title, count in ("Requests", len), ("Bytes sent", lambda each: sum(map(size, each))):
        code, direct = map(count, requests.values())
        row(title, f"{code:,}", f"{direct:,}", f"{code / direct:.3f}")
