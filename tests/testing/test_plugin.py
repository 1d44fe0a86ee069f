"""Each test starts a pytest of its own, which finds the plugin as a user's would."""

import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "testing"
TOOLS = """
import pytest

def double(n: int):
    return 2 * n

@pytest.fixture
def cell_tools():
    return [double]
"""


@pytest.fixture
def run_pytest(pytester):
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    return lambda *options: pytester.runpytest_subprocess(
        "-Werror", "-p", "no:hypothesispytest", "-p", "no:langsmith_plugin", *options, timeout=50
    )


def test_the_example_passes(pytester, run_pytest):
    shutil.copytree(EXAMPLE, pytester.path / "example", ignore=shutil.ignore_patterns("__*"))
    pytester.makepyprojecttoml('[tool.pytest.ini_options]\nrequired_plugins = ["not-installed"]')
    run_pytest("example", "-p", "no:asyncio").assert_outcomes(passed=3)


def test_a_cell_file_with_no_tools_is_told_of_the_fixture(pytester, run_pytest):
    pytester.makefile(".cell.js", doubling="await tools.double({n: 2})")
    run_pytest().stdout.fnmatch_lines(["*`cell_tools` fixture in conftest.py*"])


def test_it_imports_only_what_is_used(pytester, run_pytest):
    pytester.makefile(".cell.js", widget="not a cell")
    pytester.makepyfile("""
        import sys, pytest

        def test_unused():
            assert "pytest_codemode" in sys.modules
            assert not {"codemode", "pydantic", "hypothesis"} & set(sys.modules)

        def test_without_the_extra(request):
            sys.modules.update(hypothesis=None, hypothesis_jsonschema=None, jsonschema=None)
            from codemode.testing import Fake
            assert request.getfixturevalue("run_cell")("1 + 1").value == 2
            with pytest.raises(ImportError, match="'testing' extra"):
                from codemode.testing import strategies
    """)
    run_pytest("-o", "codemode_cell_files=").assert_outcomes(passed=2)


def test_one_launcher_serves_every_kind_of_test(pytester, run_pytest):
    pytester.makepyfile("""
        import anyio, anyio.lowlevel, pytest, subprocess
        from codemode import ToolContext

        launchers = []

        @pytest.fixture(autouse=True)
        def count_launchers(monkeypatch):
            def start(*args, popen=subprocess.Popen, **options):
                process = popen(*args, **options)
                if "boot.py" in str(process.args):  # Importing trio runs ldconfig.
                    launchers.append(process)
                return process
            monkeypatch.setattr(subprocess, "Popen", start)

        async def check_loop(arun_cell):
            ours = anyio.lowlevel.current_token()
            async def on_our_loop():
                return anyio.lowlevel.current_token() == ours
            assert (await arun_cell("await tools.on_our_loop()", [on_our_loop])).value is True

        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
        async def test_anyio(arun_cell, anyio_backend):
            await check_loop(arun_cell)

        @pytest.mark.asyncio
        async def test_pytest_asyncio(arun_cell):
            await check_loop(arun_cell)

        def test_sync(run_cell):
            def who(ctx: ToolContext):
                return ctx.deps
            source = "store('k', 1); yield_control(); await tools.who()"
            assert run_cell(source, [who], deps="ada").value == "ada"
            assert run_cell("[load('k') ?? 0, ALL_TOOLS]").value == [0, []]

        def test_repeatable(run_cell):
            a, b, c = (run_cell("Math.random()", seed=seed).value for seed in (1, 1, 2))
            assert a == b != c
            source = "await new Promise(r => setTimeout(r, 864e5)); new Date().toISOString()"
            assert run_cell(source, virtual_clock=True).value.startswith("2026-01-02T00:00")

        def test_a_dead_launcher_is_replaced(run_cell):
            [launcher] = launchers
            launcher.kill()
            launcher.wait()
            assert (run_cell("1").value, run_cell("2").value, len(launchers)) == (1, 2, 2)

        @pytest.mark.asyncio
        async def test_cells_may_nest(arun_cell):
            async def inner():
                return (await arun_cell("7")).value
            assert (await arun_cell("await tools.inner()", [inner])).value == 7
    """)
    run_pytest().assert_outcomes(passed=7)


def test_a_failure_shows_its_own_cells(pytester, run_pytest):
    pytester.makepyfile(r"""
        import anyio, pytest
        from codemode.testing import Fake

        def double(n: int):
            return 2 * n

        def test_passes(run_cell):
            assert run_cell("'unrelated'").success

        def test_fails(run_cell):
            source = "text('\\x1b[2J' + await tools.double({n: 2}))\nnull.x"
            assert run_cell(source, [double]).success

        @pytest.mark.parametrize("answers", [[], [lambda _: pytest.fail("from a handler")]])
        def test_a_cell_cannot_swallow_a_failure(run_cell, answers):
            run_cell("await tools.double({n: 1}).catch(_ => 0)", [Fake(double, sequence=answers)])

        def test_the_runner_lives_on(run_cell):
            assert run_cell("1").value == 1

        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["trio"])
        async def test_cancelled(arun_cell, anyio_backend):
            async def stall():
                scope.cancel()
                await anyio.sleep_forever()
            with anyio.CancelScope() as scope:
                await arun_cell("await tools.stall()", [stall])
            assert not scope.cancelled_caught
    """)
    result = run_pytest()
    result.assert_outcomes(passed=2, failed=4)
    result.stdout.fnmatch_lines(
        [
            "*- Cell 1 of 1 -*",
            ">  2 | null.x",
            "Status: failed",
            "Output:",
            r"  \x1b[[]2J4",
            '  double({"n": 2}) -> ok: 4',
            "E * has no answer for call 1*",
            "E * from a handler",
            "Status: did not end",
            "  stall({}) -> cancelled",
        ]
    )
    assert "unrelated" not in result.stdout.str()
    assert "\x1b" not in result.stdout.str()


def test_a_failure_that_is_swallowed_fails_the_test_and_shows_its_cells(pytester, run_pytest):
    pytester.makepyfile("""
        import pytest
        from concurrent.futures import ThreadPoolExecutor
        from codemode.agent import Agent
        from codemode.testing import Fake, ScriptedModel

        def double(n: int): ...

        @pytest.mark.asyncio
        async def test_agent(acell_runtime):
            model = ScriptedModel([("exec", "await tools.double({n: 2})"), "Done."])
            async with Agent(model, acell_runtime([Fake(double, sequence=[])])) as agent:
                await agent.run("Double 2.")

        def test_in_a_thread(cell_runtime):
            with ThreadPoolExecutor() as threads:
                threads.submit(cell_runtime([Fake(double, sequence=[])]).run, "tools.double({n:3})")
    """)
    result = run_pytest()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["E * has no answer for call 1*", '  double({"n": 2}) -> aborted*'])


def test_cell_files_that_pass(pytester, run_pytest):
    pytester.makeconftest(
        TOOLS + "@pytest.fixture(params=[1, 2])\ndef cell_options(request):\n"
        "    return {'seed': request.param, 'virtual_clock': True}"
    )
    cells = {
        "bare": "1",
        "trailing": "await tools.double({n: 2}) // expect: 4",
        "block": '/*\n * expect-call: double({"n": 1})\n * expect-call: double\n */\n'
        "await tools.double({n: 1}); await tools.double({n: 5})",
        "in_a_string": "`\n// expect: 1\n`",
        "error": "// expect-error: boom\n// expect-output: é\ntext('é'); throw Error('boom')",
        "syntax": "// expect-error: syntax\nlet = = (",
        "pragma": '// @exec: {"yield_time_ms": 0}\n// expect: 2026\nnew Date().getFullYear()',
        "clock": "// virtual-clock: 1999-05-01\n// expect: 1999\nnew Date().getFullYear()",
    }
    pytester.makefile(".cell.js", **cells)
    (pytester.path / "WIDE.CELL.JS").write_text(cells["error"], "utf-16", newline="\r\n")
    run_pytest("-o", "python_functions=it_*").assert_outcomes(passed=2 * (len(cells) + 1))


def test_cell_files_that_fail_say_why(pytester, run_pytest):
    pytester.makeconftest(TOOLS)
    cells = [
        ("throw Error('boom')", "The cell failed with script: *boom*"),
        ("true // expect: 1", "Expected the value 1, got true."),
        ("// expect-error: boom\n1", 'Expected an error with "boom", got none.'),
        ("// expect-error: bang\nthrow Error('boom')", 'Expected an error with "bang", got *boom*'),
        (
            "// expect-output: b\n// expect-output: a\ntext('a'); text('b')",
            'Expected the line "a"*',
        ),
        ("// expect-calls: 0\nawait tools.double({n: 1})", "Expected 0 calls, got 1."),
        ("/* expect-call: double */", "Call 1: expected double, got no call."),
        ("\n1\n// expects: 1", "*.cell.js:2: *unknown. The comments are: expect, *"),
        ("// expect 2\n1", "*needs a colon*"),
        ("// expect: {a: 1}", "*takes JSON*"),
        ("// expect: 1\n// expect: 2", "*given twice*"),
        ("// seed: x", "*whole number*"),
        ("// virtual-clock: noon", "*a time such as*"),
    ]
    pytester.makefile(".cell.js", **{f"c{n:02}": cell for n, (cell, _) in enumerate(cells)})
    (pytester.path / "latin.cell.js").write_bytes(b"'\xe9'")
    result = run_pytest()
    result.assert_outcomes(failed=len(cells) + 1)
    result.stdout.fnmatch_lines([*(message for _, message in cells), "*Save it as UTF-8."])
