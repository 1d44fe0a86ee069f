"""codemode's pytest plugin.

pytest loads this in every project of the environment, so it stands outside the `codemode` package
and imports that only once a test asks for it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

try:
    import pytest
except ModuleNotFoundError:
    from codemode._core.util.extras import needs_extra

    with needs_extra("testing"):
        raise

if TYPE_CHECKING:
    from codemode import CellResult, ToolLike
    from codemode.testing.runner import CellRunner
    from codemode.testing.runtimes import BlockingCellRuntime, CellRuntime, Runtimes

__all__: list[str] = []

_RUNNER: pytest.StashKey[CellRunner] = pytest.StashKey()
_RUNTIMES: pytest.StashKey[Runtimes] = pytest.StashKey()


@pytest.fixture(scope="session")
def _cell_runner(pytestconfig: pytest.Config) -> Iterator[CellRunner]:
    from codemode.testing.runner import CellRunner

    runner = pytestconfig.stash[_RUNNER] = CellRunner()
    yield runner
    runner.close()


@pytest.fixture(scope="session")
def run_cell(_cell_runner: CellRunner) -> Callable[..., CellResult]:
    """`run_cell(source, tools=(), **options)` runs a cell to its end, and gives its result."""
    return _cell_runner.run


@pytest.fixture(scope="session")
def arun_cell(_cell_runner: CellRunner) -> Callable[..., Awaitable[CellResult]]:
    """`run_cell` for async tests. Async handlers run on the test's own event loop."""
    return _cell_runner.arun


@pytest.fixture
def _cell_runtimes(
    _cell_runner: CellRunner, tmp_path_factory: pytest.TempPathFactory, request: Any
) -> Iterator[Runtimes]:
    from codemode.testing.runtimes import Runtimes

    storage = f"sqlite:///{tmp_path_factory.mktemp('codemode') / 'cells.db'}"
    runtimes = Runtimes(_cell_runner.launchers, _cell_runner.printout, storage)
    request.node.stash[_RUNTIMES] = runtimes
    yield runtimes
    runtimes.close()


@pytest.fixture
def cell_runtime(_cell_runtimes: Runtimes) -> Callable[..., BlockingCellRuntime]:
    """`cell_runtime(tools=(), **options)` gives a blocking runtime, with `calls` and `crash()`."""
    return _cell_runtimes.make_blocking


@pytest.fixture
def acell_runtime(_cell_runtimes: Runtimes) -> Callable[..., CellRuntime]:
    """`cell_runtime` for async tests. It gives a `Runtime` on the test's own event loop."""
    return _cell_runtimes.make


@pytest.fixture
def cell_tools() -> list[ToolLike]:
    """The tools of `*.cell.js` files. Override it in a conftest.py."""
    return []


@pytest.fixture
def cell_options() -> dict[str, Any]:
    """The options of `run_cell` for `*.cell.js` files. Override it in a conftest.py."""
    return {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "codemode_cell_files",
        "Patterns of JavaScript files to run as codemode cells. Leave it empty to run none.",
        type="args",
        default=["*.cell.js"],
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    patterns = parent.config.getini("codemode_cell_files")
    if any(Path(str(file_path).lower()).match(pattern.lower()) for pattern in patterns):
        return CellFile.from_parent(parent, path=file_path)
    return None


class CellFile(pytest.Module):
    """Poses as a module with one test, so that fixtures and their parameters work as ever."""

    def _getobj(self) -> ModuleType:
        def test_cell(
            _cell_runner: CellRunner, cell_tools: list[ToolLike], cell_options: dict[str, Any]
        ) -> None:
            from codemode.testing.cell_files import check_file

            if faults := check_file(self.path, _cell_runner, cell_tools, cell_options):
                pytest.fail(faults, pytrace=False)

        # Reports then give the cell's file as the test's place.
        test_cell.__code__ = test_cell.__code__.replace(
            co_filename=str(self.path), co_firstlineno=1
        )
        module = ModuleType(self.path.name)
        vars(module).update(__file__=str(self.path), test_cell=test_cell)
        return module

    def funcnamefilter(self, name: str) -> bool:
        return name == "test_cell"  # Whatever `python_functions` is set to.


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """This runs once the test itself has passed."""
    __tracebackhide__ = True
    runtimes = item.stash.get(_RUNTIMES, None)
    if runtimes and (failure := runtimes.swallowed_failure()):
        raise failure


@pytest.hookimpl(hookwrapper=True)  # The older form, which pytest 7 can load too.
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if runner := item.config.stash.get(_RUNNER, None):
        if report.failed:
            report.sections.extend(runner.printout.sections())
        if report.when == "teardown":
            runner.printout.clear()
