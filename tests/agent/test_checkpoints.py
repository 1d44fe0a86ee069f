import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import anyio
import dying_agent
import pytest
from agent_tools import Work, outputs

from codemode import Limits, Runtime, StorageError
from codemode.agent import Agent
from codemode.testing import ScriptedModel


@pytest.mark.timeout(180)
@pytest.mark.parametrize("mode", ["code", "direct"])
def test_a_host_killed_at_any_write_repeats_no_call_and_leaves_none_unanswered(mode, tmp_path):
    for moment in count(1):
        (folder := tmp_path / str(moment)).mkdir()
        (folder / "effects").touch()
        host = subprocess.run([sys.executable, dying_agent.__file__, folder, mode, str(moment)])
        history = anyio.run(dying_agent.converse, folder, mode)
        effects, told = (folder / "effects").read_text(), "\n".join(outputs(history))

        assert history[-1]["content"] == "Done."
        assert effects in ("ab", "a", "b", ""), moment
        is_whole = effects == "ab" and told.endswith(("end", "did b"))
        assert is_whole or "may have taken effect" in told or "was run" in told, (moment, told)
        if host.returncode == 0:
            break
        assert host.returncode == -9
    assert moment > 12 and is_whole


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("entry", "told"),
    [({"kind": "begun", "version": 2}, "has format 2.*Upgrade"), ({"kind": "said"}, "is corrupt")],
)
async def test_a_newer_or_corrupt_checkpoint_is_refused_and_left(entry, told):
    async with Runtime() as runtime:
        async with runtime.session("chat").log("agent") as log:
            await log.append(entry)
        with pytest.raises(StorageError, match=f"'chat' {told}"):
            await Agent(ScriptedModel(["Hi."]), runtime, session_id="chat").run("Go.")
        assert await log.read() == [entry]


@pytest.mark.anyio
async def test_a_conversation_past_its_limit_takes_no_more_turns():
    async with Runtime(limits=Limits(max_journal_bytes=1000)) as runtime:
        agent = Agent(ScriptedModel(["Long. " * 200]), runtime)
        await agent.run("Go.")
        with pytest.raises(StorageError, match=r"max_journal_bytes.*Begin a new session"):
            await agent.run("More.")
        assert len(await agent.history()) == 2


@pytest.mark.anyio
async def test_a_checkpoint_of_format_1_carries_on():
    lines = Path(__file__).with_name("checkpoint_1.jsonl").read_text().splitlines()
    model = ScriptedModel([("optional_work", {}), "Done."])
    work = Work()
    async with Runtime([work.optional_work, work.note]) as runtime:
        async with runtime.session("chat").log("agent") as log:
            await log.append(*map(json.loads, lines))
        await Agent(model, runtime, mode="direct", session_id="chat").resume()

    assert [item["type"] for item in model.requests[0].input[:3]] == [
        "message",
        "tool_load",
        "message",
    ]
    noted, interrupted, worked = outputs(model.requests[1].input)
    assert (noted, worked, work.runs) == ("noted", "worked", ["optional_work"])
    assert "may have taken effect" in interrupted
