import json
import re

import anyio
import pytest
from loopback_models import Call, LoopbackModel
from terminals import on_a_terminal

from codemode import Runtime

TOOLS = "def double(value: int) -> int:\n    return 2 * value\n"
KEPT = ["--storage", "sqlite:///agent.db", "--session", "chat"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(TOOLS)
    with LoopbackModel() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.mark.parametrize(
    ("model", "field"),
    [("openai:m", "input"), ("claude-m", "max_tokens"), ("llama:8b", "messages")],
)
def test_a_task_is_run_and_its_text_cannot_act_on_the_terminal(server, quick_command, model, field):
    server.steps += [[Call("exec", "tools.double({value: 21})")], ["It is \x1b[2J42, as I found."]]
    done = quick_command("agent", "Double 21.", "--model", model, "--tools", "mine.py")
    assert (done.returncode, done.stdout) == (0, "It is \\x1b[2J42, as I found.\n")
    assert '  → double({"value":21})' in done.stderr and "2 request(s)" in done.stderr
    assert field in server.requests[0]


def test_a_session_goes_on_after_a_failure_and_is_traced(server, quick_command):
    server.steps += [[Call("exec", "tools.double({value: 21})")], 400, ["42"]]
    options = ["--model", "openai:m", "--tools", "mine.py", *KEPT]
    failed = quick_command("agent", "Double\n21.", *options)
    assert failed.returncode == 1 and "A scripted failure" in failed.stderr
    assert quick_command("agent", *options).stdout == "42\n"

    tree = quick_command("trace", "chat", *KEPT[:2]).stdout
    tree = re.sub(
        r"[\d,.]+ ms|\bc[0-9a-f]{12}\b|, [\d,]+ tokens.*|\d{4}-.*|(?<=failed).*", "", tree
    )
    assert [line.rstrip(" ,") for line in tree.splitlines()] == [
        'user "Double\\n21." at',
        "├─ request 1",
        '│  └─ call_1 exec("tools.double({value: 21})")',
        "│     └─ cell  completed",
        "│        └─ double ok, , at +",
        "├─ request 2, answers call_1 of request 1, , failed",
        "└─ request 3, answers call_1 of request 1",
        '   └─ said "42"',
    ]
    records = map(
        json.loads, quick_command("trace", "chat", "--json", *KEPT[:2]).stdout.splitlines()
    )
    assert [record["parent"] for record in records if "parent" in record] == [None, 1, 1]
    assert "No agent has saved" in quick_command("trace", "other", *KEPT[:2]).stderr


def test_the_history_is_compacted_past_compact_tokens(server, quick_command):
    long = [Call("exec", "'x'.repeat(9000)")]
    server.steps += [long, long, ["In short."], ["Done."]]
    done = quick_command("agent", "Go.", "--model", "m", "--compact-tokens", "4000")
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    assert "The history was compacted." in done.stderr
    assert "In short." in str(server.requests[-1])


def test_a_session_that_is_in_use_is_refused(server, command, tmp_path):
    async def meanwhile():
        async with Runtime(storage=f"sqlite:///{tmp_path}/agent.db") as runtime:
            async with runtime.session("chat").log("agent"):
                return command("agent", "Go.", "--model", "m", *KEPT)

    done = anyio.run(meanwhile)
    assert (done.returncode, server.requests) == (2, [])
    assert "is in use" in done.stderr and "Traceback" not in done.stderr


def test_records_that_do_not_fit_together_are_not_drawn(quick_command, tmp_path):
    async def save():
        async with Runtime(storage=f"sqlite:///{tmp_path}/agent.db") as runtime:
            async with runtime.session("chat").log("agent") as log:
                await log.append({"kind": "requested", "number": 1, "answers": "", "parent": 0})

    anyio.run(save)
    told = quick_command("trace", "chat", *KEPT[:2]).stderr
    assert "is corrupt" in told and "Traceback" not in told


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["agent", "--model", "m"], "Give a task"),
        (["agent", "Go.", "--model", "gpt-6-sol"], "Set OPENAI_API_KEY"),
        (["agent", "Go.", "--model", "m", "--session", "s"], "needs --storage"),
        (["trace", "chat", "--storage", "sqlite:///typo.db"], "no database at typo.db"),
    ],
)
def test_a_mistake_is_named(quick_command, arguments, told, monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    done = quick_command(*arguments)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, []) and told in done.stderr


def test_a_plan_is_one_question_on_the_terminal(server, tmp_path):
    (tmp_path / "mine.py").write_text(f"from codemode import tool\n@tool(approval=True)\n{TOOLS}")
    cell = "for (const value of [1, 2, 3]) text(await tools.double({value}))"
    server.steps += [[Call("exec", cell)], ["Done."]]
    arguments = ["agent", "Double them.", "--model", "openai:m", "--tools", "mine.py"]
    shown, said = on_a_terminal(arguments, tmp_path, ["y"])
    assert "Run these 3 calls?" in shown and said == "Done.\n"
    assert server.requests[-1]["input"][-1]["output"].endswith("2\n4\n6")


def test_a_final_answer_is_printed(server, quick_command, tmp_path):
    (tmp_path / "mine.py").write_text(f"from codemode import tool\n@tool(final=True)\n{TOOLS}")
    server.steps.append([Call("exec", "await tools.double({value: 21})")])
    done = quick_command("agent", "Double 21.", "--model", "openai:m", "--tools", "mine.py")
    assert (done.returncode, done.stdout) == (0, "42\n")
