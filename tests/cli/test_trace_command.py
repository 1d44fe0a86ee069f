import json
import re
from contextlib import suppress

import pytest
from support import TOOLS

from codemode import sync, tool

CELL = "await tools.add({a: 1, b: 2});\nawait tools.refund({amount: 9});\nawait tools.panic()"


@tool(approval=True)
def refund(amount: int) -> int:
    return amount


@pytest.fixture
def trace(quick_command, sqlite_url):
    return lambda *arguments: quick_command("trace", *arguments, "--storage", sqlite_url)


def fill(url, history=True):
    with sync.Runtime([*TOOLS, refund], storage=url, history=history) as runtime:
        session = runtime.session("chat")
        (asked,) = session.exec(CELL).approvals
        session.resume(asked.cell_id, edit={asked.id: {"amount": 5}}, by="Zoë")
        asked = session.call("refund", {"amount": 2}).approval
        session.resume(asked.cell_id, deny={asked.id: "No."})
        return runtime.session("x" * 300 + "\x1b[2J").exec("tools.refund({amount: 1})").approvals[0]


@pytest.mark.parametrize("history", [True, False], ids=["history", "journals"])
def test_any_session_is_drawn(trace, sqlite_url, history):
    fill(sqlite_url, history)
    tree = re.sub(r", ([\d,.]+ ms|at \d).*|\bc(all_)?[0-9a-f]{12,} ", "", trace("chat").stdout)
    assert tree.splitlines() == [
        "cell failed",
        f"├─ source {json.dumps(CELL)}",
        '├─ add({"a":1,"b":2}) ok',
        '├─ refund({"amount":9}) paused',
        '├─ refund approved by "Zoë", edited to {"amount":5}',
        '├─ refund({"amount":5}) ok',
        "├─ panic({}) aborted",
        *(["│  └─ raised KeyError: 'a secret'"] if history else []),
        '└─ error (script, line 3) "ToolError: aborted"',
        "   └─ at await tools.panic()",
        "call failed",
        '├─ refund({"amount":2}) paused',
        '├─ refund denied: "No."',
        '├─ refund({"amount":2}) denied',
        '└─ error (script) "ToolError: refund was denied, and did not run: No."',
    ]
    (line,) = trace("chat", "--tool", "panic", "--json").stdout.splitlines()
    assert json.loads(line)["decisions"][0]["edit"] == {"amount": 5}
    last = trace("chat", "-n", "1")
    assert last.stdout.startswith("call ") and "raise -n" in last.stderr


def test_a_database_is_listed(quick_command, database_url):
    approval = fill(database_url)
    with sync.Runtime(storage=database_url, history=True) as runtime:
        runtime.session("y" * 300).exec("1")
    listed = json.loads(quick_command("trace", "--json", "--storage", database_url).stdout)
    assert [(each["session_id"], each["cells"]) for each in listed["sessions"]] == [
        ("y" * 300, 1),
        (approval.session_id, 1),
        ("chat", 2),
    ]
    assert [(a["session_id"], a["id"]) for a in listed["pending"]] == [
        (approval.session_id, approval.id)
    ]
    text = quick_command("trace", "--storage", database_url).stdout
    assert approval.id in text and 'refund({"amount":1})' in text and "\x1b" not in text
    failed = quick_command("trace", "--status", "failed", "--storage", database_url).stdout
    assert failed.count(" in 'chat' failed") == 2 and "xxx" not in failed


def test_json_is_printed_for_any_id_and_any_number(trace, sqlite_url):
    with sync.Runtime(storage=sqlite_url, history=True) as runtime:
        for source in "1", "10n ** 5000n":
            runtime.session("s").exec(source, call_id="\ud800")
    small, large = trace("s", "--json").stdout.splitlines()
    assert json.loads(small)["call_id"] == "\ud800" and f'"value":1{"0" * 5000},' in large


def test_the_page_goes_to_a_private_file_or_the_output(trace, sqlite_url, tmp_path):
    fill(sqlite_url)
    assert trace("chat", "--html", "page.html").stdout == ""
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<mark>await tools.panic()</mark>" in page and "Zoë" in page
    assert (tmp_path / "page.html").stat().st_mode & 0o077 == 0
    assert "The latest 1 of 2." in trace("chat", "-n", "1", "--html").stdout
    assert "that have the status failed" in trace("chat", "--status", "failed", "--html").stdout
    assert trace("chat", "--html").stdout.encode() == page.encode("ascii", "xmlcharrefreplace")


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["other"], "history=True"),
        (["--html", "chat"], "Name a session first"),
        (["chat", "--html", "missing/page.html"], "Cannot write missing/page.html"),
        (["-n", "0"], "-n is from 1"),
    ],
)
def test_a_mistake_is_named(trace, sqlite_url, arguments, told):
    fill(sqlite_url)
    done = trace(*arguments)
    assert done.returncode == 2 and told in done.stderr


def test_the_calls_that_a_crash_cut_off_are_listed(trace, sqlite_url, cell_runtime):
    def charge(amount: int) -> None:
        runtime.crash()

    runtime = cell_runtime([charge], storage=sqlite_url)
    with suppress(Exception):
        runtime.session("chat").exec("await tools.charge({amount: 5})")
    (cell,) = json.loads(trace("--json").stdout)["interrupted"]
    row = trace().stdout.splitlines()[-1].split()
    assert row[1:] == [cell["cell_id"], cell["unknown_calls"][0]["id"], 'charge({"amount":5})']
