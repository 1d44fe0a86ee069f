import subprocess
import sys
from pathlib import Path

import anyio
import dying_agent
import pytest
from agent_tools import Work, outputs

from codemode import Limits, Runtime, StorageError
from codemode._core.storage import storage_at
from codemode.agent import Agent
from codemode.testing import ScriptedModel


@pytest.mark.parametrize("mode", ["code", "direct"])
def test_a_host_killed_at_any_write_repeats_no_call_and_leaves_none_unanswered(mode, tmp_path):
    async def carry_on(moments):
        async with dying_agent.open_runtime(tmp_path) as runtime:
            return {n: await dying_agent.converse(runtime, mode, str(n)) for n in moments}

    subprocess.run([sys.executable, dying_agent.__file__, tmp_path, mode], check=True)
    moments = range(1, len(list(tmp_path.glob("*.effects"))))
    for moment, history in anyio.run(carry_on, moments).items():
        effects, told = (tmp_path / f"{moment}.effects").read_text(), "\n".join(outputs(history))
        assert history[-1]["content"] == "Done."
        assert effects in ("ab", "a", "b", ""), moment
        is_whole = effects == "ab" and told.endswith(("end", "did b"))
        assert is_whole or "may have taken effect" in told, (moment, told)
    assert moment > 12 and is_whole


SAID = {"kind": "said", "text": "Go."}
CALL = {"type": "function_call", "call_id": "1", "name": "exec", "arguments": "{}"}
ANSWERED = {"kind": "answered", "call_id": "2", "status": "ok", "seconds": 0, "cell_id": None}


def requested(*items):
    return {"kind": "requested", "number": 1, "answers": None, "parent": None, "items": [*items]}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("entries", "told"),
    [
        ([{"kind": "begun", "version": 2}], "has format 2.*Upgrade"),
        ([{"kind": "said"}], "is corrupt"),
        ([requested()], "is corrupt"),
        ([SAID, requested({"type": "function_call"})], "is corrupt"),
        ([SAID, requested({"type": "tool_load"})], "is corrupt"),
        ([SAID, requested(CALL), SAID], "is corrupt"),
        ([SAID, ANSWERED | {"calls": [], "items": [], "approval_ids": []}], "is corrupt"),
    ],
)
async def test_a_newer_or_corrupt_checkpoint_is_refused_and_left(entries, told):
    async with Runtime() as runtime:
        async with runtime.session("chat").log("agent") as log:
            await log.append(*entries)
        agent = Agent(ScriptedModel(["Hi."]), runtime, session_id="chat")
        for _ in range(2):
            with pytest.raises(StorageError, match=f"'chat' {told}"):
                await agent.run("Go.")
        assert await log.read() == entries


@pytest.mark.anyio
async def test_a_conversation_past_its_limit_takes_no_more_turns():
    async with Runtime(limits=Limits(max_journal_bytes=1000)) as runtime:
        agent = Agent(ScriptedModel(["Long. " * 200]), runtime)
        await agent.run("Go.")
        with pytest.raises(StorageError, match=r"max_journal_bytes.*Begin a new session"):
            await agent.run("More.")
        assert len(await agent.history()) == 2


@pytest.mark.anyio
async def test_a_checkpoint_of_format_1_carries_on(sqlite_url):
    lines = Path(__file__).with_name("checkpoint_1.log").read_text().splitlines()
    model = ScriptedModel([("optional_work", {}), "Done."])
    work = Work()
    storage = storage_at(sqlite_url)
    await storage.start()
    await storage.append("chat", "log/agent", 0, lines, state="held", keep_seconds=60)
    await storage.aclose()
    async with Runtime([work.optional_work, work.note], storage=sqlite_url) as runtime:
        await Agent(model, runtime, mode="direct", session_id="chat").resume()

    assert [item["type"] for item in model.requests[0].input[:3]] == [
        "message",
        "tool_load",
        "message",
    ]
    noted, interrupted, worked = outputs(model.requests[1].input)
    assert (noted, worked, work.runs) == ("noted", "worked", ["optional_work"])
    assert "may have taken effect" in interrupted
