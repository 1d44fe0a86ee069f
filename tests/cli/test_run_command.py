import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest
from support import CODEMODE
from terminals import on_a_terminal

MY_TOOLS = '''
from codemode import tool

@tool
def double(value: int) -> int:
    """Double a number."""
    print("chatter")
    return 2 * value

@tool
def buggy():
    return {}["missing"]

def helper(): ...

ONLY_DOUBLE, NUMBER = [double], 7
'''


@pytest.fixture(autouse=True)
def my_tools(tmp_path):
    (tmp_path / "my_tools.py").write_text(MY_TOOLS)
    (tmp_path / "broken.py").write_text("x = 1\nraise KeyError('DATABASE_URL')")
    (tmp_path / "latin.js").write_bytes("text('é')".encode("latin-1"))


@pytest.mark.parametrize(
    "source", ["my_tools.py", "my_tools", "my_tools:ONLY_DOUBLE", "./my_tools.py:double"]
)
def test_tools_come_from_a_module_or_a_file(command, source):
    ran = command("run", "-", "--tools", source, stdin="text('a'); tools.double({value: 21})")
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "a\n42\n", "chatter\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
def test_a_cell_file_reads_however_it_was_saved(quick_command, tmp_path, encoding):
    (tmp_path / "cell.js").write_bytes("// café\r\n`é\r\nb`\r\n".encode(encoding))
    assert quick_command("run", "cell.js").stdout == "é\nb\n"


def test_a_failed_cell_exits_with_1_and_keeps_its_output(command):
    ran = command("run", "-e", "text('a'); await tools.buggy()", "--tools", "my_tools.py")
    assert (ran.returncode, ran.stdout) == (1, "a\n")
    assert "KeyError: 'missing' (my_tools.py, line 12)" in ran.stderr
    assert "Script error:\nToolError: aborted" in ran.stderr


def test_json_is_the_whole_result_and_nothing_else(command):
    ran = command(
        "run", "-e", "tools.double({value: 2})", "--tools", "my_tools", "--json", "--trace"
    )
    result = json.loads(ran.stdout)
    assert (result["status"], result["value"], result["calls"][0]["name"]) == (
        "completed",
        4,
        "double",
    )
    assert "1 call in" in ran.stderr
    assert "1 double │" in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "CELL"),
        (["missing.js"], "missing.js: No such file"),
        (["return 1"], "put -e before it"),
        (["latin.js"], "Save it as UTF-8"),
        (["-e", "1", "--tools", "missing"], "No module named 'missing'"),
        (["-e", "1", "--tools", "missing.py"], "no such file"),
        (["-e", "1", "--tools", "broken.py"], "KeyError: 'DATABASE_URL' (broken.py, line 2)"),
        (["-e", "1", "--tools", "my_tools:TOLS"], "no attribute 'TOLS'"),
        (["-e", "1", "--tools", "my_tools:NUMBER"], "Name a tool"),
        (["-e", "1", "--tools", "my_tools", "--tools", "my_tools.py"], "Two tools are named"),
        (["-e", "1", "--limit", "cpu=1"], "cpu_seconds"),
        (["-e", "1", "--limit", "cpu_seconds=-1"], "greater than 0"),
    ],
)
def test_a_mistake_exits_with_2_and_names_its_cause(quick_command, arguments, cause):
    ran = quick_command("run", *arguments)
    assert ran.returncode == 2
    assert cause in ran.stderr
    assert "Traceback" not in ran.stderr


def test_text_from_a_cell_cannot_act_on_the_terminal(quick_command):
    ran = quick_command("run", "--trace", "-e", r"text('\x1b[2J'); await tools['\x1b]0;\x07']()")
    assert ran.stdout == "\\x1b[2J\n"
    assert "\x1b" not in ran.stderr
    assert "\x07" not in ran.stderr


@pytest.mark.parametrize(("ending", "code"), [("Ctrl-C", 130), ("the reader leaves", 141)])
def test_output_streams_until_it_is_stopped(ending, code):
    source = "for (;;) { text('tick'); await new Promise((r) => setTimeout(r, 5)) }"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([CODEMODE, "run", "-e", source], **pipes) as process:
        assert process.stdout.readline() == b"tick\n"
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (code, b"")


def test_a_terminal_sees_calls_as_they_happen(tmp_path):
    screen, terminal = pty.openpty()
    arguments = ["run", "-e", "tools.double({value: 2})", "--tools", "my_tools"]
    subprocess.run([CODEMODE, *arguments], cwd=tmp_path, stderr=terminal, stdout=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert '→   1 double({"value":2})' in shown.decode()
    assert "✓   1 double" in shown.decode()


def test_types_prints_the_declarations(quick_command):
    ran = quick_command("types", "--tools", "my_tools:double")
    assert "double(args: { value: number; }): Promise<number>;" in ran.stdout
    assert ran.stdout.count("declare const tools") == 1


def test_a_search_needs_tools(quick_command):
    ran = quick_command("search", "double")
    assert ran.returncode == 2 and "no tools to search" in ran.stderr
    ran = quick_command("search")
    assert (ran.returncode, ran.stderr) == (2, "codemode: Give a QUERY, or a --source to list.\n")


BANK = """
from codemode import tool

@tool(approval=True)
def pay(n: int) -> int:
    return n + 1
"""
LOOP = "text('go'); for (const n of [1, 2, 3]) text(await tools.pay({n}).catch(() => 'no'))"
CHAIN = "let n = 0; for (const _ of 'abc') text(n = await tools.pay({n}))"


@pytest.mark.parametrize(
    ("cell", "answers", "asked", "printed"),
    [
        (LOOP, ["y"], '3. pay({"n": 3})', "go 2 3 4"),
        (LOOP, ["skip 1, 3"], "Run these 3 calls?", "go no 3 no"),
        (LOOP, ["y 2"], "Run these 3 calls?", "go no no no"),
        (CHAIN, ["y", "grant"], "The cell may ask for more: The arguments", "1 2 3"),
    ],
)
def test_a_plan_is_one_question_on_the_terminal(tmp_path, cell, answers, asked, printed):
    (tmp_path / "bank.py").write_text(BANK)
    arguments = ["run", "--tools", "bank.py", "-e", cell, "--json"]
    shown, result = on_a_terminal(arguments, tmp_path, answers)
    result = json.loads(result)
    assert asked in shown and result["output"].split() == printed.split()
    assert result["text"].split("Output:")[1].split()[:3] == printed.split()[:3]
    assert len(result["calls"]) == 3 and result["status"] == "completed"
    assert on_a_terminal(arguments[:-1], tmp_path, answers)[1].split() == printed.split()


def test_an_apis_read_can_be_named_as_a_write(quick_command, tmp_path):
    paths = {"/logout": {"get": {"operationId": "logout", "responses": {}}}}
    (tmp_path / "api.json").write_text(json.dumps({"openapi": "3.0.0", "info": {}, "paths": paths}))
    api = ["--openapi", "api.json", "--openapi-url", "https://api.example", "--openapi-ask"]
    assert (
        "Needs approval"
        in quick_command("search", "logout", *api, "--openapi-writes", "GET /*").stdout
    )
    assert "Needs approval" not in quick_command("search", "logout", *api).stdout
