"""Arguments, results, input and output."""

import json
import os
import re

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shells import Shell, once, pids_in, python, shell_in
from support import eventually

from codemode import Limits, Runtime
from codemode._core.util.redaction import Redactor
from codemode.workspace import Endpoint, Workspace
from codemode.workspace.shell import capture, command

pytestmark = pytest.mark.anyio
SECRET = "hunter2-correct-horse"


@pytest.fixture
async def sh(tmp_path):
    async with shell_in(tmp_path) as shell:
        yield shell


async def test_a_result_has_both_streams_in_order_and_the_exit_code(sh):
    result = await sh.run("echo one; echo two >&2; echo three; exit 3")
    assert (result["output"], result["exit_code"]) == ("one\ntwo\nthree\n", 3)
    assert set(result) == {"output", "exit_code", "wall_time_seconds", "chunk_id"}
    assert (await sh.run("kill -9 $$"))["exit_code"] == 137
    assert await sh.output("yes | head -n 1") == "y\n"


@once
async def test_workdir_and_shell(sh, tmp_path):
    (tmp_path / "a b").mkdir()
    assert await sh.output("pwd", workdir=None) == f"{tmp_path}\n"
    assert await sh.output("pwd", workdir="a b") == f"{tmp_path}/a b\n"
    assert await sh.output("pwd", workdir="/") == "/\n"
    assert (await sh.output("echo $0", shell="sh")).endswith("/sh\n")


@once
async def test_bad_arguments_say_what_is_wrong(sh, tmp_path):
    (tmp_path / "text").write_text("no program")
    (tmp_path / "text").chmod(0o755)
    for arguments, message in [
        ({"cmd": " "}, "cmd is blank"),
        ({"cmd": "echo \0"}, "NUL"),
        ({"cmd": "#" * 128_001}, "over the limit of 128,000"),
        ({"workdir": "missing"}, "'missing' is not a folder"),
        ({"workdir": "x" * 5000}, "is not a folder"),
        ({"workdir": "\0"}, "is not a folder"),
        ({"shell": "nosh"}, "There is no shell 'nosh'"),
        ({"shell": "\0"}, "There is no shell"),
        ({"shell": "./text"}, "did not start: [Errno 8]"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"timeout": 1}, "timeout"),
    ]:
        assert message in await sh.refusal("exec_command", **{"cmd": "true", **arguments})
    assert await sh.output("echo ok #".ljust(128_000, "x")) == "ok\n"


@once
@pytest.mark.parametrize("shell", ["bash", "sh"])
async def test_a_login_profile_is_read_but_adds_no_errors_and_loses_no_path(tmp_path, shell):
    (tmp_path / ".profile").write_text("echo cannot rehash >&2; PATH=/bin; greet() { echo hi; }")
    env = {"HOME": str(tmp_path), "PATH": "/venv/bin:/usr/bin"}
    async with shell_in(tmp_path, shell=shell, env=env) as sh:
        said = await sh.output("greet; echo $PATH $# >&2", login=True)
        assert said == "hi\n/venv/bin:/usr/bin:/bin 0\n"
        assert "yntax error" in (await sh.run("if then", login=True))["output"]
        assert (await sh.run("greet", login=False))["exit_code"] == 127


async def test_a_running_command_takes_input_and_gives_only_new_output(sh):
    first = await sh.run("read a; echo got $a; read b; echo got $b", yield_time_ms=0)
    assert "exit_code" not in first
    second = await sh.write(id := first["session_id"], "é\n")
    last = await sh.finish(id, "b\n")
    assert (second["output"] + last["output"], last["exit_code"]) == ("got é\ngot b\n", 0)
    again = await sh.write(id)
    assert again["exit_code"] == 1
    assert again["output"].startswith(f"Unknown session_id {id}")


@pytest.mark.parametrize("tty", [False, True])
async def test_control_c_interrupts_and_control_d_ends_the_input(sh, tmp_path, tty):
    id = await sh.start("echo $$ > pid; exec sleep 600", tty=tty)
    await pids_in(tmp_path / "pid")
    assert (await sh.finish(id, "\x03"))["exit_code"] == 130
    id = await sh.start("cat > copy", tty=tty)
    await sh.write(id, "line\n")
    assert (await sh.finish(id, "\x04"))["exit_code"] == 0
    assert (tmp_path / "copy").read_text() == "line\n"


async def test_a_terminal_is_given_on_request(sh):
    assert (await sh.run("test -t 0 || test -t 1"))["exit_code"] == 1
    assert await sh.output("stty size; echo asked > /dev/tty", tty=True) == "50 200\r\nasked\r\n"


async def test_long_input_arrives_whole_while_output_flows(sh, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_STALL_SECONDS", 30)
    id = await sh.start("head -c 1000000 | tee copy")
    assert (await sh.finish(id, "x" * 1_000_000))["exit_code"] == 0
    assert (tmp_path / "copy").stat().st_size == 1_000_000


async def test_input_that_is_not_read_fails_the_call_and_spares_the_command(sh, monkeypatch):
    monkeypatch.setattr(command, "_STALL_SECONDS", 0.05)
    id = await sh.start("sleep 600")
    message = await sh.refusal("write_stdin", session_id=id, chars="x" * 2_000_000)
    assert "of 2,000,000 bytes, and is not reading its input" in message
    assert (await sh.finish(id, "\x03"))["exit_code"] == 130


@once
async def test_input_after_the_end_gives_the_result(sh, tmp_path):
    id = await sh.start("until test -e go; do sleep 0.01; done; exec <&-; echo bye; touch went")
    (tmp_path / "go").touch()
    await eventually((tmp_path / "went").exists)
    result = await sh.finish(id, "late\n")
    assert (result["output"], result["exit_code"]) == ("bye\n", 0)


@once
async def test_long_output_keeps_its_start_and_its_end(sh):
    result = await sh.run("seq 1000000", max_output_tokens=25)
    assert result["output"].startswith("1\n2\n3\n")
    assert result["output"].endswith("999999\n1000000\n")
    assert "truncated" in result["output"]
    assert len(result["output"].encode()) == 100
    assert result["original_token_count"] == 6_888_896 // 4
    assert "original_token_count" not in await sh.run("printf 1234", max_output_tokens=1)


async def in_cell(sh, cmd, **options):
    arguments = json.dumps({"cmd": cmd, "login": False, "yield_time_ms": 30_000, **options})
    call = f"tools.exec_command({arguments})"
    return (await sh.session.exec(f"await {call}.catch(e => [e.message, e.data])")).value


@once
async def test_a_cell_gets_the_whole_output_or_an_error(sh):
    result = await in_cell(sh, "seq 400000", max_output_tokens=10)
    assert result["output"] == "".join(f"{n}\n" for n in range(1, 400_001))
    message, data = await in_cell(sh, r"printf 'caf\351'; exit 2")
    assert "is not UTF-8" in message
    assert (data["output"], data["exit_code"]) == ("caf\ufffd", 2)
    assert (await in_cell(sh, r"printf '\357\277\275\0'"))["output"] == "\ufffd\0"
    unknown = await sh.session.exec("await tools.write_stdin({session_id: 1})")
    assert "Unknown session_id 1" in unknown.error.message


@once
async def test_output_over_max_value_bytes_fails_the_call(tmp_path):
    limits = Limits(max_value_bytes=100_000)
    async with Runtime(Workspace(tmp_path, confine=False).tools(), limits=limits) as runtime:
        sh = Shell(runtime.session())
        assert len((await in_cell(sh, "printf %99000s"))["output"]) == 99_000
        message, data = await in_cell(sh, "seq 100000")
    assert "ran, but its output is over max_value_bytes (100,000)" in message
    assert (data["output"][-7:], data["exit_code"]) == ("100000\n", 0)


@once
async def test_a_line_that_a_terminal_would_cut_is_refused(sh, tmp_path):
    id = await sh.start("cat > copy", tty=True)
    assert "nothing was sent" in await sh.refusal("write_stdin", session_id=id, chars="x" * 4096)
    await sh.write(id, "x" * 4095 + "\n")
    await sh.finish(id, "\x04")
    assert (tmp_path / "copy").read_text() == "x" * 4095 + "\n"


@pytest.mark.parametrize("cmd", ["yes €", "cat /dev/urandom"])
async def test_endless_and_binary_output_stay_within_the_cap(sh, cmd):
    id, tokens = await sh.start(cmd), 0
    while tokens < 300_000:
        result = await sh.write(id, "x", max_output_tokens=10**9)
        assert len(result["output"].encode()) <= 1 << 20
        tokens = result.get("original_token_count", 0)
    assert (await sh.finish(id, "\x03"))["exit_code"] == 130


@once
async def test_a_character_or_a_secret_that_two_calls_split_comes_out_whole(tmp_path):
    async with shell_in(tmp_path, env={"MY_TOKEN": SECRET}) as sh:
        cmd = r"printf '\342\202'; read; printf '\254 hunter2-'; read; printf 'correct-horse.'"
        results = [await sh.run(cmd, shell="bash", yield_time_ms=0)]
        results.append(await sh.write(id := results[0]["session_id"], "\n"))
        results.append(await sh.finish(id, "\n"))
    assert "".join(result["output"] for result in results) == "€ [REDACTED]."


@given(
    st.lists(st.sampled_from([SECRET, "hunt", "€", " ", "horse"]), max_size=20),
    st.lists(st.tuples(st.integers(1, 60), st.booleans()), min_size=1),
    st.sampled_from([32, 1000]),
)
def test_no_split_or_cut_reveals_a_secret(words, steps, half):
    text = "".join(words)
    captured, rest, shown = capture.Capture(Redactor([SECRET], "#"), 2 * half), text.encode(), []
    for size, is_read in [*steps, (len(rest), False)]:
        captured.add(rest[:size])
        rest = rest[size:]
        if is_read:
            shown.append(captured.take(4000, is_last=False))
    shown.append(captured.take(4000, is_last=True))
    whole = "".join(excerpt.text for excerpt in shown)
    assert not set(re.sub("…truncated.*…", "", whole)) & set("2-c")  # Only the secret has these.
    if not any(excerpt.original_tokens for excerpt in shown):
        assert whole.count("€") == text.count("€")
        assert SECRET in text or whole == text


@once
async def test_the_hosts_secrets_are_withheld_and_masked(tmp_path, monkeypatch):
    withheld = ["A_API_KEY", "GITHUB_TOKEN", "PGPASSWORD", "npm_config__authToken", "MYSQL_PWD"]
    kept = ["MONKEY", "TOKENIZERS_PARALLELISM", "GIT_AUTHOR_NAME", "GIT_CONFIG_KEY_7"]
    for name in withheld:
        monkeypatch.setenv(name, SECRET)
    for name in kept:
        monkeypatch.setenv(name, "plain")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:swordfish99@db/app")
    monkeypatch.setenv("SSH_KEY_DIR", str(tmp_path))
    (tmp_path / ".env").write_text(f"{SECRET} swordfish99")
    async with shell_in(tmp_path, env={"CI": "1", "MONKEY": None, "GIVEN_TOKEN": "x" * 9}) as sh:
        seen = json.loads(
            await sh.output(python("import os,json;print(json.dumps({**os.environ}))"))
        )
        assert await sh.output("cat .env; pwd") == f"[REDACTED] [REDACTED]{tmp_path}\n"
    assert not {*withheld, "DATABASE_URL", "MONKEY"} & set(seen)
    assert [seen[name] for name in kept[1:]] == ["plain"] * 3
    assert (seen["CI"], seen["GIVEN_TOKEN"], seen["GIT_PAGER"]) == ("1", "[REDACTED]", "cat")


@once
async def test_a_secret_inside_another_variable_is_withheld(tmp_path, monkeypatch):
    holders = {"DB": "host=db password=made-up-1", "COPY": f"-x {SECRET}", "MY_TOKEN": SECRET}
    for name, value in {**holders, "AUTH_MODE": "disabled"}.items():
        monkeypatch.setenv(name, value)
    async with shell_in(tmp_path) as sh:
        assert await sh.output('echo "$DB$COPY$MY_TOKEN" $AUTH_MODE') == " disabled\n"


@once
async def test_the_mask_is_never_written_over_a_secret(tmp_path):
    (tmp_path / ".env").write_text(before := f"MY_TOKEN={SECRET}\n")

    def patch(body):
        return sh.session.call("apply_patch", f"*** Begin Patch\n{body}\n*** End Patch")

    async with shell_in(tmp_path, env={"MY_TOKEN": SECRET}) as sh:
        await sh.output("echo [REDACTED] > log")
        seen, id = await sh.output("cat .env"), await sh.start("cat >> .env")
        assert "stood for a secret" in await sh.refusal("exec_command", cmd=f"echo '{seen}' > .env")
        assert "stood for a secret" in await sh.refusal("write_stdin", session_id=id, chars=seen)
        assert not (await patch(f"*** Delete File: .env\n*** Add File: .env\n+{seen}")).success
        assert "is 'MY_TOKEN=[REDACTED]'" in (await patch("*** Update File: .env\n-MY=1")).output
        assert (await patch("*** Update File: log\n+REDACTED")).success
    assert (tmp_path / ".env").read_text() == before


@once
async def test_an_endpoints_key_reaches_no_command_under_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("INNOCENT", f"Bearer {SECRET}")
    (tmp_path / "file").write_text(SECRET)
    web = Endpoint("http://127.0.0.1:9", key=SECRET)
    async with shell_in(tmp_path, web=web, env={"GIVEN": SECRET}) as sh:
        assert await sh.output('printf "<$INNOCENT$GIVEN>"; cat file') == "<>[REDACTED]"


async def test_each_session_has_its_own_thread_id_and_its_own_commands(tmp_path):
    env = {"CODEX_THREAD_ID": "configured"}
    async with (
        Workspace(tmp_path, env=env, confine=False) as workspace,
        Runtime(workspace.tools()) as runtime,
        Runtime(workspace.tools()) as elsewhere,
    ):
        a, b = Shell(runtime.session("a")), Shell(runtime.session("b"))
        assert [await each.output("echo $CODEX_THREAD_ID") for each in (a, b, a)] == [
            "a\n",
            "b\n",
            "a\n",
        ]
        id = await a.start("read line; echo $line")
        for stranger in (b, Shell(elsewhere.session("a"))):
            assert "Commands to read: none" in (await stranger.write(id, "theirs\n"))["output"]
        assert (await Shell(runtime.session("a")).finish(id, "ours\n"))["output"] == "ours\n"
    assert env == {"CODEX_THREAD_ID": "configured"}
    assert os.environ.get("CODEX_THREAD_ID") not in ("a", "b")


async def test_direct_calls_overlap(sh):
    await sh.output("mkfifo meeting")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sh.output, "echo hello > meeting")
        assert await sh.output("cat meeting") == "hello\n"


def test_output_that_cannot_be_shown_is_not_searched():
    searched = []

    class Counting(Redactor):
        def text(self, text, *edges):
            searched.append(len(text))
            return super().text(text, *edges)

    captured = capture.Capture(Counting([SECRET]), 1 << 20)
    captured.add(b"first " + b"\xff" * 900_000 + f" {SECRET} last".encode())
    text, tokens, _ = captured.take(400, is_last=True)
    assert re.fullmatch(r"(?s)first .* \[redacted\] last", text)
    assert tokens > 900_000 / 4
    assert sum(searched) < 20_000
