import functools
import json
import signal
import subprocess
import sys
import time
import types
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
import pytest
from pydantic import AnyUrl, Field
from support import CODEMODE, add, echo, fail, hang, list_orders, panic

from codemode import Provider, Tool, ToolContext, ToolError, tool
from codemode.testing.fuzzer import check_tools, fuzz

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "buggy_shop.py")


def raw(schema, name="raw"):
    return Tool(name, "", schema, lambda args, ctx: None)


def test_each_kind_of_fault_in_one_call_is_found_with_minimal_inputs():
    def shipping(grams: Annotated[int, Field(ge=0)]) -> int:
        return 5 if grams < 1000 else "ask us"

    def receipt(lines: list[str]) -> dict[str, Any]:
        return {"more": lines.copy if len(lines) > 2 else None}

    @tool(timeout=0.25)
    async def wait_for(item: Literal["tea", "kettle"]) -> None:
        await anyio.sleep(60 * (item == "kettle"))

    typo = raw({"type": "object", "properties": {"count": {"type": "int"}}, "required": ["count"]})
    report = fuzz([shipping, receipt, wait_for, typo], seed=1, examples=40, timeout=30, steps=1)
    assert [(finding.kind, finding.cell) for finding in report.findings] == [
        ("bad_output", "await tools.shipping({grams: 1000})"),
        ("unserialisable", 'await tools.receipt({lines: ["", "", ""]})'),
        ("timeout", 'await tools.wait_for({item: "kettle"})'),
        ("invalid_input", "await tools.raw({count: 0.5})"),
    ]


def test_texts_and_fractions_shrink_but_no_address_does():
    hosts = set()

    async def ping(url: AnyUrl, note: str, share: float) -> None:
        hosts.add(url.host)
        assert not ("/" in note and share > 2.5)

    (finding,) = fuzz([ping], seed=0, timeout=30, steps=1).findings
    assert (finding.arguments["note"], finding.arguments["share"]) == ("/", 3)
    assert all(host.endswith(".example.com") for host in hosts)


def test_the_command_takes_the_hooks_and_does_not_fuzz_them(command, tmp_path):
    (tmp_path / "jar.py").write_text(
        "jar = []\ndef put() -> None: jar.append(1)\n"
        "def empty(): jar.clear()\ndef fits(): return len(jar) < 3"
    )
    hooks = ["--reset", "jar.py:empty", "--invariant", "jar.py:fits"]
    done = command("fuzz", "--tools", "jar.py", *hooks, "--steps", "4", "--examples", "5", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, "really calls" in done.stderr) == (1, True)
    assert [tool["name"] for tool in report["tools"]] == ["put"]
    assert [finding["cell"].count("tools.put") for finding in report["findings"]] == [3]


@pytest.mark.parametrize(
    ("flags", "code", "shown"),
    [
        (["--only", "list_products", "--examples", "2"], 0, "1 passed, 0 failed, 0 skipped"),
        (["--only", "refnd"], 2, "Did you mean refund?"),
        (["--examples", "0"], 2, "examples must be a positive number"),
    ],
)
def test_exit_codes(command, flags, code, shown):
    done = command("fuzz", "--tools", EXAMPLE, *flags)
    assert done.returncode == code
    assert shown in done.stdout + done.stderr


def test_ctrl_c_stops_a_long_run(tmp_path):
    (tmp_path / "noisy.py").write_text("def noisy(n: int): print('called', flush=True)")
    line = [CODEMODE, "fuzz", "--tools", "noisy.py", "--examples", "1000000", "--budget", "999"]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "called\n" in process.stderr
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=30)[1]
            assert process.returncode == 130
        finally:
            process.kill()


def test_the_command_line_loads_without_hypothesis():
    check = "import sys, codemode.cli.fuzz; sys.exit('hypothesis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.anyio
async def test_sound_tools_pass_inside_an_async_test():
    report = check_tools([add, echo, fail, list_orders], examples=15, timeout=30)
    assert [tool.status for tool in report.tools] == ["passed", "passed", "skipped", "passed"]
    assert f"None of its {report.tools[2].calls} calls got through" in report.skipped["fail"]
    assert report.tools[0].succeeded > 15


def test_a_failure_names_the_tool_the_exception_and_the_cell():
    with pytest.raises(AssertionError) as raised:
        check_tools([panic])
    title, exception, cell = str(raised.value).splitlines()[:3]
    assert (title, cell) == ("panic panicked", "  await tools.panic({})")
    assert exception.startswith("  KeyError: 'a secret' (support.py, line ")
    assert isinstance(raised.value.__cause__, KeyError)


def test_one_bug_does_not_hide_another():
    def two_bugs(n: int) -> float:
        return 1 / n + (0 if n < 50 else [][0])

    assert [f.arguments for f in fuzz([two_bugs], seed=0, timeout=30, steps=1).findings] == [
        {"n": 0},
        {"n": 50},
    ]


def test_a_tool_with_no_timeout_gets_one():
    assert [finding.kind for finding in fuzz([hang], timeout=0.05).findings] == ["timeout"]


def test_a_seed_repeats_single_calls_and_none_is_made_twice():
    def calls(seed):
        seen = []

        def note(n: int, ctx: ToolContext[list]) -> None:
            ctx.deps.append(n)

        check_tools([note], seed=seed, examples=15, deps=seen, timeout=30, steps=1)
        return seen

    first = calls(1)
    assert first == calls(1) != calls(2)
    assert len(set(first)) == len(first)


def test_a_destructive_tool_of_a_provider_runs_only_when_named():
    class Disk(Provider):
        wipes = 0

        @tool(destructive=True)
        async def wipe(self) -> None:
            await anyio.lowlevel.checkpoint()
            self.wipes += 1

        def described_tools(self):
            return [self.wipe]

    disk = Disk()
    with pytest.raises(AssertionError, match=r"(?s)No tool was checked.*destructive"):
        check_tools([disk])
    assert disk.wipes == 0
    check_tools(providers=[disk], only="wipe", steps=1)
    assert disk.wipes == 1


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        ({"$ref": "#/$defs/gone"}, "#/$defs/gone"),
        ({"type": "boolean", "not": {"type": "boolean"}}, "No generated arguments"),
        ({"type": "string", "pattern": r"^\p{Script=Greek}$"}, "beyond the generator"),
    ],
)
def test_a_hopeless_schema_is_skipped_with_the_reason(field, reason):
    report = fuzz([raw({"properties": {"a": field}, "required": ["a"]})], examples=5)
    assert report.tools[0].status == "skipped"
    assert reason in report.skipped["raw"]


def test_a_fraction_of_examples_is_a_mistake_and_no_fault_of_the_schema():
    with pytest.raises(ValueError, match="examples must be a whole number"):
        fuzz([add], examples=2.5)


def test_running_out_of_time_is_no_pass():
    assert "budget" in fuzz([add], budget=1e-9).skipped["add"]


def test_it_generates_arguments_for_real_catalogs(corpus):
    tools = [
        raw(listed["inputSchema"], f"{path.stem}.{listed['name']}")
        for path in sorted((corpus / "catalogs").glob("*.json"))
        for listed in json.loads(path.read_text("utf-8"))["tools"]
    ]
    report = check_tools(tools, examples=2, timeout=30, steps=1)
    print(report)
    assert len(report.skipped) <= 0.02 * len(tools)


def test_a_slow_tool_runs_out_of_budget_and_its_schema_is_not_blamed():
    calls = []

    def slow(n: int) -> None:
        calls.append(n)
        if len(calls) == 2:
            time.sleep(1)

    reason = fuzz([slow], seed=0, budget=1, timeout=30, steps=1).skipped["slow"]
    assert reason == f"Its budget of 1 s ran out after {len(calls)} examples."


def test_a_seed_gives_the_same_inputs_whatever_is_imported(tmp_path, monkeypatch):
    def inputs():
        seen = []

        async def note(text: str, n: int) -> None:
            seen.append((text, n))

        fuzz([note], seed=3, examples=60, steps=2, timeout=30)
        return seen

    before, module = inputs(), types.ModuleType("settings")
    module.__file__ = "/srv/shop/settings.py"  # Hypothesis ignores files of tests.
    source = f"WORDS = {[f'word{n}' for n in range(200)]}\nSIZES = {list(range(7000, 7200))}"
    monkeypatch.setitem(sys.modules, "settings", module)
    monkeypatch.setattr("inspect.getsource", lambda _: source)
    monkeypatch.chdir(tmp_path)
    assert inputs() == before


@pytest.mark.parametrize(
    ("status", "verdict"), [(500, "failed"), (503, "skipped"), (404, "skipped")]
)
def test_of_a_servers_errors_only_500_is_a_panic(status, verdict):
    def get() -> None:
        raise ToolError(f"HTTP {status}", {"status": status})

    assert fuzz([get], examples=2).tools[0].status == verdict


def test_a_panic_is_placed_in_the_tool_and_not_in_its_decorator_or_a_library():
    wrapper = {"functools": functools}
    source = "def logged(f): return functools.wraps(f)(lambda **given: f(**given))"
    exec(compile(source, "logs.py", "exec"), wrapper)

    def parse() -> None:
        json.loads("")

    (finding,) = fuzz([tool(wrapper["logged"](parse), name="read")], steps=1).findings
    assert finding.message.endswith(f"(test_fuzzer.py, line {parse.__code__.co_firstlineno + 1})")
