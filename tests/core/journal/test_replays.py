import json
import os
import pty
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CODEMODE, TOOLS, short

from codemode import Limits, StorageError, sync, tool
from codemode.formats import as_message
from codemode.testing import check_tools, replay, strategies

CELL = """const page = await tools.list_orders({ page: 1 });
text(`${page.items.length} orders, é`);
[await tools.echo({ value: [2n ** 70n, new Uint8Array(1)] }), Math.random(), Date.now()]"""


@tool(approval=True)
def checkpoint() -> str:
    return "approved"


@pytest.fixture(scope="module")
def durable(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('storage')}/codemode.db"
    example_tools = strategies.CellExample.tools
    with sync.Runtime([*TOOLS, *example_tools, checkpoint], storage=url) as runtime:
        yield runtime


def outline(*results):
    calls = [
        (c.name, c.input, c.status) for r in results for c in r.calls if c.name != "checkpoint"
    ]
    return "\n".join(result.output for result in results if result.output), tuple(calls)


@settings(max_examples=60)
@given(strategies.cells(), st.data())
def test_any_cell_paused_anywhere_gives_the_same_output_and_calls(durable, example, data):
    lines = example.source.split("\n")
    lines.insert(data.draw(st.integers(0, len(lines) - 1)), "await tools.checkpoint();")
    with durable.session() as session:
        paused = session.exec("\n".join(lines))
        result = session.resume(paused.cell_id, approve=[paused.approvals[0].id])
    assert (result.status, result.value) == (example.status, example.value)
    assert outline(paused, result) == (example.output, example.calls)


@settings(max_examples=15)
@given(strategies.cells())
def test_any_recorded_cell_replays_alike(durable, tmp_path, example):
    with durable.session() as session:
        first = session.exec(example.source)
        (tmp_path / "cell.jsonl").write_text(session.journal(first.cell_id))
    assert outline(replay(tmp_path / "cell.jsonl")) == outline(first)


@pytest.fixture
def recording(durable, tmp_path):
    with durable.session() as session:
        result = session.exec(CELL)
        (path := tmp_path / "cell.jsonl").write_text(session.journal(result.cell_id))
    return path, result


def test_a_recording_is_readable_and_replays_however_it_was_saved(recording):
    path, result = recording
    assert '{"entry": "Issued", "name": "list_orders", "input": {"page": 1}}\n' in path.read_text()
    path.write_bytes(("// Recorded.\n\n" + path.read_text()).replace("\n", "\r\n").encode("utf-16"))
    assert replay(path).value == result.value


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("page: 1", "page: 2", r'call 1 was list_orders\({"page":1}\), and is now .*"page":2'),
        ("orders,", "items,", "Line 1 of the output was .*2 orders.*, and is now .*2 items"),
        ("[await", "return; [await", "call 2 was echo.*is now not made"),
        ("Date.now()]", "await tools.add({})]", "Call 3, add.* was not made before"),
    ],
)
def test_a_replay_shows_the_first_difference(recording, old, new, told):
    with pytest.raises(AssertionError, match=told):
        replay(recording[0], source=CELL.replace(old, new))


def test_a_difference_far_into_a_line_is_shown(durable, tmp_path):
    source = "'x'.repeat(500) + await tools.add({a: 1, b: 1})"
    with durable.session() as session:
        (path := tmp_path / "cell.jsonl").write_text(session.journal(session.exec(source).cell_id))
    with pytest.raises(AssertionError, match=r'x2", and is now .*x2!"'):
        replay(path, source=f"{source} + '!'")


def test_a_recording_replays_after_a_formatter_has_been_over_it(recording):
    path, result = recording
    journal = [json.loads(line) for line in path.read_text().splitlines()]
    journal[0]["version"] = journal[1]["input"]["page"] = 1.0
    path.write_text(f"```json\n{json.dumps(journal, indent=2)}\n```")
    assert replay(path).value == result.value


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ('"Issued"', '"Isued"', r", line 2: .*'Isued', and must be one of Begun, Issued"),
        ('"call": 1', '"call": "1"', ', line 3: "call" must be a whole number'),
        ('"page": 1', '"page": NaN', ", line 2: NaN is no JSON value"),
        ('"page": 1', "page: 1", ", line 2: bad JSON"),
        ('"version": 3, "exec_id"', '"version": 9, "id"', " has format 9.*Upgrade"),
        ("(?s).*", "", " does not begin a journal"),
    ],
)
def test_a_damaged_recording_is_refused_with_its_line_and_fault(recording, old, new, told):
    path = recording[0]
    path.write_text(re.sub(old, new, path.read_text()))
    with pytest.raises(StorageError, match=rf"cell\.jsonl{told}"):
        replay(path)


def test_a_recording_of_a_paused_cell_outlives_its_approval(durable, tmp_path):
    with durable.session(limits=Limits(approval_seconds=1e-6)) as session:
        paused = session.exec("text('asking'); await tools.checkpoint()")
        (path := tmp_path / "cell.jsonl").write_text(session.journal(paused.cell_id))
    assert replay(path).status == "paused"
    with pytest.raises(AssertionError, match="Line 1 of the output"):
        replay(path, source="text('telling'); await tools.checkpoint()")


@pytest.mark.parametrize("format", ["openai-responses", "openai-chat", "anthropic"])
def test_respond_answers_a_pause_at_once_and_its_end_comes_as_a_message(durable, format):
    from loopback_rules import check_request

    calls = [
        {"type": "tool_use", "id": "a", "name": "exec", "input": {"code": SHOWS_AN_IMAGE}},
        {"type": "tool_use", "id": "b", "name": "checkpoint", "input": {}},
    ]
    with durable.session() as session:
        reply = session.respond("anthropic", calls)
        for answer in reply.items[0]["content"]:
            assert "approval" in answer["content"][0]["text"] and "is_error" not in answer
        assert [short(approval.call_id) for approval in reply.approvals] == ["a/code-1", "b"]
        results = [session.resume(each.cell_id, approve=[each.id]) for each in reply.approvals]
    messages = [as_message(format, result) for result in results]
    assert all("approved" in str(message) and message["role"] == "user" for message in messages)
    assert GIF in str(messages[0])
    field = "input" if format == "openai-responses" else "messages"
    limit = {"max_tokens": 1} if format == "anthropic" else {}
    check_request(format, {"model": "m", field: messages, **limit})


GIF = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
SHOWS_AN_IMAGE = f"text(await tools.checkpoint()); image('data:image/gif;base64,{GIF}')"
GUARDED = "import codemode\n@codemode.tool(approval=True)\ndef wipe(what: str): return 'wiped'"
WIPE = [CODEMODE, "run", "--tools", "guarded.py", "-e", "tools.wipe({what: '\\x1b[2J'})"]


@pytest.mark.parametrize(("typed", "code"), [(b"y\n", 0), (b"\n", 1)])
def test_the_run_command_asks_on_the_terminal(tmp_path, typed, code):
    (tmp_path / "guarded.py").write_text(GUARDED)
    screen, terminal = pty.openpty()
    os.write(screen, b"y\n")  # Typed before the question, so it is no answer.
    with subprocess.Popen(WIPE, cwd=tmp_path, preexec_fn=lambda: os.login_tty(terminal)) as process:
        shown = b""
        while b"[y/N]" not in shown:
            shown += os.read(screen, 4096)
        os.write(screen, typed)
    os.close(screen)
    os.close(terminal)
    assert b'Run wipe({"what": "\\u001b[2J"})?' in shown
    assert process.returncode == code


def test_with_no_terminal_the_run_command_denies(tmp_path):
    (tmp_path / "guarded.py").write_text(GUARDED)
    ran = subprocess.run(WIPE, cwd=tmp_path, capture_output=True, start_new_session=True)
    assert (ran.returncode, ran.stdout) == (1, b"") and b"no terminal" in ran.stderr


def test_the_fuzzer_calls_a_tool_that_needs_approval_only_when_it_is_named():
    @tool(approval=True)
    def wipe() -> None:
        raise KeyError

    check_tools([wipe, TOOLS[2]], examples=2)
    with pytest.raises(AssertionError, match="KeyError"):
        check_tools([wipe], only=["wipe"], examples=2)
