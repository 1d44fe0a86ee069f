"""The test kit and the fuzzer take each framework's own tools."""

import subprocess
from dataclasses import dataclass

import pytest
import warm

from codemode import ToolError
from codemode.testing import Fake, check_tools


def average(prices: list[int]) -> float:
    """The mean."""
    return sum(prices) / len(prices)


def wipe() -> None:
    """Erase everything."""
    raise AssertionError("This needs approval.")


def openai():
    agents = pytest.importorskip("agents")

    def who(ctx: agents.RunContextWrapper[str]) -> str:
        return ctx.context

    wrap = agents.function_tool
    return wrap(average), wrap(who), wrap(wipe, needs_approval=True)


def pydantic():
    pydantic_ai = pytest.importorskip("pydantic_ai")

    def who(ctx: pydantic_ai.RunContext[str]) -> str:
        return ctx.deps

    gated = pydantic_ai.FunctionToolset([wipe], requires_approval=True)
    return pydantic_ai.Tool(average), who, gated


def langchain():
    tools = pytest.importorskip("langchain.tools")

    def who(runtime: tools.ToolRuntime[str]) -> str:
        """The caller."""
        return runtime.context

    return tools.tool(average), tools.tool(who)


frameworks = pytest.mark.parametrize("tools_of", [openai, pydantic, langchain])


@frameworks
def test_a_cell_calls_them_or_their_fakes(tools_of, run_cell):
    real, who, *gated = tools_of()
    cell = "[await tools.average({prices: [1, 2]}), await tools.who()]"
    assert run_cell(cell, [real, who], deps="ann").value == [1.5, "ann"]
    fake = Fake(real, returns=9)
    assert run_cell(cell, [fake, who], deps="bob").value == [9, "bob"]
    assert fake.calls == [{"prices": [1, 2]}]
    if gated:
        assert run_cell("tools.wipe()", gated).status == "paused"


@frameworks
def test_the_fuzzer_finds_a_crash_and_skips_what_needs_approval(tools_of):
    with pytest.raises(AssertionError, match=r"tools.average\({prices: \[\]}\)") as failure:
        check_tools(tools_of(), examples=5, deps="ann", timeout=30)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert "1 passed, 1 failed" in str(failure.value)


def test_the_command_finds_them_in_a_file(tmp_path):
    pytest.importorskip("pydantic_ai")
    source = "import pydantic_ai\nkit = pydantic_ai.FunctionToolset()\n"
    (tmp_path / "kit.py").write_text(source + "@kit.tool_plain\ndef _a(n: int): return 1 / n\n")
    command = [
        warm.CODEMODE,
        "fuzz",
        "--tools",
        tmp_path / "kit.py",
        "--examples",
        "5",
        "--seed",
        "0",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stdout


def test_a_class_that_only_shares_a_frameworks_name_is_an_argument(run_cell):
    @dataclass
    class RunContext:
        n: int

    def read(given: RunContext, more: int) -> int:
        raise ToolError(f"got {given.n}")

    assert run_cell("tools.read({given: {n: 1}, more: 2})", [read]).calls[0].output == "got 1"
