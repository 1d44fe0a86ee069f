from dataclasses import replace

import pytest
from agent_tools import Work, loads, names, outputs

from codemode import Limits, Provider, Runtime, Tool, tool
from codemode.agent import Agent, ModelError, Usage
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio

SEARCH, WORK = ("tool_search", {"query": "optional"}), ("optional_work", {})


@pytest.fixture(params=["in one go", "with restarts"])
def converse(request, sqlite_url):
    """Take turns from a SQLite checkpoint. With restarts, each request has a new runtime."""

    async def converse(model, tools, *texts, **options):
        options |= {"mode": "direct", "session_id": "chat"}
        if request.param == "in one go":
            async with Runtime(tools, storage=sqlite_url) as runtime:
                agent = Agent(model, runtime, **options)
                return [await agent.run(text) for text in texts][-1], await agent.history()
        for text in texts:
            while text or turn.status == "step_limit":  # noqa: F821
                async with Runtime(tools, storage=sqlite_url) as runtime:
                    agent = Agent(model, runtime, max_steps=1, **options)
                    turn, text = await (agent.run(text) if text else agent.resume()), None
                    history = await agent.history()
        return turn, history

    return converse


async def test_rebuild_takes_three_requests_and_runs_the_tool_once(converse):
    work, model = Work(), ScriptedModel([SEARCH, WORK, "done"])
    turn, history = await converse(model, [work.optional_work], "Go.", discovery="rebuild")

    assert (turn.status, turn.text, work.runs) == ("completed", "done", ["optional_work"])
    loaded = ["tool_search", "optional_work"]
    assert [names(r.tools) for r in model.requests] == [["tool_search"], loaded, loaded]
    assert [r.deferred_tools for r in model.requests] == [[], [], []]
    assert loads(history) == [["optional_work"]]
    assert outputs(history) == ['{"loaded_tools":["optional_work"]}', "worked"]


async def test_native_runs_the_tool_in_the_first_step(converse):
    work, model = Work(), ScriptedModel([WORK, "done"], discovery="native")
    _, history = await converse(model, [work.optional_work], "Go.")

    assert [names(r.tools) for r in model.requests] == [["tool_search"]] * 2
    assert [names(r.deferred_tools) for r in model.requests] == [["optional_work"]] * 2
    assert (outputs(model.requests[1].input), work.runs) == (["worked"], ["optional_work"])
    assert loads(history) == [["optional_work"]]


@pytest.mark.parametrize("discovery", ["rebuild", "native"])
async def test_a_compaction_between_turns_keeps_one_load(converse, discovery):
    work = Work()
    both = [SEARCH, ("tool_search", {"query": "another job"})]
    model = ScriptedModel([both, "Found them. " * 400, WORK, "done"], summary="In short.")
    tools = [work.optional_work, work.other_job]
    options = {"discovery": discovery, "compact_tokens": 1000}
    _, history = await converse(model, tools, "Look.", "Now work.", **options)

    summary, load, message = model.requests[2].input
    assert (summary["content"], message["content"]) == ("In short.", "Now work.")
    assert loads(history) == [load["tools"]] == [["optional_work", "other_job"]]
    assert (outputs(history), work.runs) == (["worked"], ["optional_work"])


@pytest.mark.parametrize("first", [[WORK], [SEARCH, WORK]], ids=["alone", "beside its search"])
async def test_a_tool_that_is_not_loaded_does_not_run(first):
    work, model = Work(), ScriptedModel([first, ("exec", "1"), "done"])
    async with Runtime([work.optional_work]) as runtime:
        await Agent(model, runtime, mode="direct").run("Go.")

    *_, unloaded, unknown = outputs(model.requests[-1].input)
    assert "optional_work is not loaded, so it was not run. Search for it" in unloaded
    assert "no tool named 'exec'" in unknown
    assert work.runs == []


async def test_a_changed_tool_voids_its_own_load_only(sqlite_url):
    model = ScriptedModel(
        [("tool_search", {"query": "optional job"}), "ok", [WORK, ("other_job", {})], "ok"]
    )
    for work in Work(), Work("Do it in a new way."):
        async with Runtime([work.optional_work, work.other_job], storage=sqlite_url) as runtime:
            await Agent(model, runtime, mode="direct", session_id="chat").run("Go.")

    assert sorted(names(model.requests[1].tools)) == ["optional_work", "other_job", "tool_search"]
    assert names(model.requests[2].tools) == ["tool_search", "other_job"]
    assert (loads(model.requests[2].input), work.runs) == ([["other_job"]], ["other_job"])


async def test_tools_are_offered_as_the_description_would_declare_them(caplog):
    class Undescribed(Provider):
        def available_tools(self):
            return late

    def handle(args, ctx):
        return args

    late = [Tool("get-item", "Get an item.", {"type": "object"}, handle)]
    tools = [
        Tool.freeform("patch", "Apply a patch.", handle),
        Tool("wordy", "word " * 4000, {"type": "object"}, handle),
        Tool("scalar", "", {"type": "integer"}, handle),
        Work().note,
    ]
    steps = [("tool_search", {"query": "item"}), [("get-item", {"a": 1}), ("patch", "+x")], "ok"]
    model, limits = ScriptedModel(steps), Limits(max_description_tokens=3000)
    async with Runtime(tools, providers=[Undescribed()], limits=limits) as runtime:
        await Agent(model, runtime, mode="direct", allow=lambda name: name != "note").run("Go.")

    assert names(model.requests[1].tools) == ["patch", "tool_search", "get-item"]
    assert [spec.is_freeform for spec in model.requests[0].tools] == [True, False]
    assert outputs(model.requests[2].input)[1:] == ['{"a":1}', "+x"]
    assert caplog.text.count("'scalar' cannot be offered directly") == 1


async def test_a_search_of_the_users_own_loads_what_it_names():
    @tool
    def tool_search(query: str) -> list[str]:
        return ["optional_work", "no_such_tool"]

    work, model = Work(), ScriptedModel([SEARCH, WORK, "done"])
    async with Runtime([work.optional_work, tool_search]) as runtime:
        await Agent(model, runtime, mode="direct").run("Go.")
    assert (names(model.requests[0].tools), work.runs) == (["tool_search"], ["optional_work"])


async def test_there_is_no_search_where_nothing_is_deferred():
    model = ScriptedModel(["done"], discovery="native")
    async with Runtime([Work().note]) as runtime:
        await Agent(model, runtime, mode="direct").run("Go.")
    assert (names(model.requests[0].tools), model.requests[0].deferred_tools) == (["note"], [])


async def test_a_compaction_in_mid_turn_keeps_the_task_the_last_step_and_the_cells():
    def wait(request):
        cell_id = request.input[2]["content"].split()[-1].rstrip("]")
        return [("exec", "load('kept')"), ("wait", {"cell_id": cell_id})]

    begin = ("exec", "store('kept', 7); yield_control(); await new Promise(r => setTimeout(r)); 8")
    model = ScriptedModel([begin, ("exec", "'x'.repeat(8000)"), "A summary.", wait], summary=None)
    model.steps += ["Another summary.", "done"]
    async with Runtime() as runtime:
        turn = await Agent(model, runtime, compact_tokens=2000).run("The task.")

    asked, after = model.requests[2].input, model.requests[3].input
    assert len(outputs(asked)) == 1 and "Summarise" in asked[-1]["content"]
    assert after[0]["content"].endswith("A summary.") and after[1]["content"].endswith("The task.")
    assert "x" * 8000 in outputs(after)[0]
    assert [text[-2:] for text in outputs(model.requests[-1].input)[-2:]] == ["\n7", "\n8"]
    assert turn.status == "completed"


async def test_tools_that_alone_pass_the_threshold_do_not_cause_a_compaction_at_each_step(converse):
    class Counting(ScriptedModel):
        compactions = 0

        async def respond(self, request, on_text):
            usage = Usage(input_tokens=5000 + len(request.input))
            return replace(await super().respond(request, on_text), usage=usage)

        async def compact(self, request):
            self.compactions += 1
            return await super().compact(request)

    model = Counting([*[("note", {"text": "a"})] * 4, "done"])
    await converse(model, [Work().note], "Go.", compact_tokens=1000)
    assert model.compactions == 1


async def test_a_paused_turn_can_be_compacted_twice():
    work = Work()
    model = ScriptedModel([SEARCH, [("refund", {"amount": 1}), WORK], "done"], summary="In short.")
    async with Runtime([work.refund, work.optional_work]) as runtime:
        agent = Agent(model, runtime, mode="direct")
        turn = await agent.run("Go.")
        await agent.compact()
        await agent.compact()
        await agent.resume(approve=[turn.approvals[0].id])
    last = model.requests[-1].input
    assert (last[0]["content"], loads(last)) == ("In short.", [["optional_work"]])
    assert outputs(last) == ["refunded 1", "worked"]


@pytest.mark.parametrize("fault", [OSError("down"), "", ("exec", "1")])
async def test_a_failed_compaction_leaves_the_history_whole(fault, caplog):
    model = ScriptedModel(["Long. " * 100, fault, "done", fault], summary=None)
    async with Runtime() as runtime:
        agent = Agent(model, runtime, compact_tokens=50)
        await agent.run("One.")
        assert (await agent.run("Two.")).text == "done"
        with pytest.raises(ModelError, match="summary"):
            await agent.compact()
        assert [item["content"][:4] for item in await agent.history()] == [
            *("One.", "Long", "Two.", "done")
        ]
    assert "not compacted" in caplog.text
