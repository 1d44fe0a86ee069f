"""Chooses the tools to fuzz, and goes through them."""

import logging
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from hypothesis.errors import HypothesisWarning

from codemode import Limits, Provider, ToolLike, sync
from codemode._core.catalog.names import alias_of
from codemode._core.catalog.toolsets import ProviderToolSets
from codemode._core.tools.function import as_tool
from codemode._core.util.spelling import nearest
from codemode._core.util.tasks import log
from codemode.integrations._standalone import converted
from codemode.testing.fuzzer._faults import Subject
from codemode.testing.fuzzer._report import FuzzReport, FuzzUsageError
from codemode.testing.fuzzer._search import Search
from codemode.testing.fuzzer._trial import Bench, Hook

Progress: TypeAlias = Callable[[str, int, int], None]

_NO_RESET = (
    "With no `reset` (--reset), no race was looked for, and repeats and undos were checked only "
    "for changes to the snapshot's shape, flags and counts."
)


def check_tools(
    tools: Iterable[ToolLike | Provider] = (), *, seed: int | None = 0, **options: Any
) -> FuzzReport:
    """Fuzz the tools, with the options of `fuzz`. **It really calls their handlers.**

    The seed is 0 unless it is given, so that a test does the same every time.

    Raises:
        AssertionError: There are findings, or every tool was skipped.
    """
    __tracebackhide__ = True
    report = fuzz(tools, seed=seed, **options)
    if findings := report.findings:
        panics = (finding.exception for finding in findings if finding.kind == "panic")
        raise AssertionError(str(report)) from next(panics, None)
    if len(report.skipped) == len(report.tools):
        raise AssertionError(f"No tool was checked.\n\n{report}")
    return report


def fuzz(
    tools: Iterable[ToolLike | Provider] = (),
    *,
    providers: Iterable[Provider] = (),
    seed: int | None = None,
    examples: int = 100,
    steps: int = 12,
    reset: Hook | None = None,
    snapshot: Hook | None = None,
    invariant: Hook | None = None,
    only: str | Iterable[str] | None = None,
    deps: Any = None,
    timeout: float = 2.0,
    budget: float = 30.0,
    limits: Limits | None = None,
    on_progress: Progress | None = None,
) -> FuzzReport:
    """Call the tools alone, and then in sequences. It blocks, and **really calls the handlers**.

    `reset`, `snapshot` and `invariant` take no arguments. A sync one runs in the caller's thread,
    and an async one on the asyncio loop of the handlers, which is the fuzzer's own.

    Args:
        seed: Repeats an earlier run. `None` picks one.
        examples: Valid inputs for each tool. Half as many invalid ones follow, and fifteen times
            as many steps of sequences.
        steps: The most calls in a sequence. With 1, each call is made alone.
        reset: Puts the state back as it began, before each sequence.
        snapshot: Gives the state, as data to compare. It turns on the checks of claims and races.
        invariant: Runs after each step, and fails by giving false or by raising.
        only: The names to fuzz. A destructive tool is skipped unless it is named here.
        timeout: Seconds for one call, for tools with no `timeout` of their own.
        budget: Seconds for one tool's valid inputs. Its invalid ones, the sequences as a whole and
            the shrinking of each finding get as many again.
        on_progress: Before each step, gets a tool's name, the tools done and their total; later,
            "sequences", the steps done and their total.
    """
    counts = {"examples": examples, "steps": steps}
    for name, value in (counts | {"timeout": timeout, "budget": budget}).items():
        if not 0 < value < math.inf:
            raise FuzzUsageError(f"{name} must be a positive number, not {value!r}.")
        if name in counts and not isinstance(value, int):
            raise FuzzUsageError(f"{name} must be a whole number, not {value!r}.")
    hooks: dict[str, Any] = {"reset": reset, "snapshot": snapshot, "invariant": invariant}
    for name, hook in hooks.items():
        if not (hook is None or callable(hook)):
            raise FuzzUsageError(f"{name} must be a function, not a {type(hook).__name__}.")
    seed = random.SystemRandom().randrange(2**32) if seed is None else seed
    bench, given = Bench(deps=deps, timeout=timeout, **hooks), [*converted(tools), *providers]
    sources = [item for item in given if isinstance(item, Provider)]
    try:
        own = [as_tool(item) for item in given if not isinstance(item, Provider)]
        bench.runtime = sync.Runtime(
            own, providers=sources, limits=limits, middleware=[bench.middleware], approver=_approve
        )
    except (TypeError, ValueError) as error:
        raise FuzzUsageError(str(error)) from error

    search = Search(bench, seed=seed, examples=examples, budget=budget)
    progress = on_progress or (lambda *_: None)
    if snapshot and not reset:
        bench.notes["reset"] = _NO_RESET
    with bench.runtime, _quiet():
        offered = (ProviderToolSets(source).available().by_name.values() for source in sources)
        for tool in chain(own, *offered):
            bench.subjects.setdefault(tool.name, Subject(tool))  # As in dispatch, the first wins.
        chosen = _choose(bench.subjects, only)
        for subject in bench.subjects.values():
            tool = subject.tool
            if (tool.destructive or tool.approval) and (only is None or subject not in chosen):
                why = "is marked destructive" if tool.destructive else "needs approval"
                subject.reason = f"It {why}. To call it anyway, name it in `only` (--only)."
                subject.is_off_limits = True
        for done, subject in enumerate(chosen):
            if not subject.is_off_limits:
                bench.tick = partial(progress, subject.tool.name, done, len(chosen))
                search.try_alone(subject)
        if steps > 1:
            search.try_sequences(steps, partial(progress, "sequences"))
    reports = tuple(subject.report() for subject in chosen)
    return FuzzReport(seed=seed, tools=reports, notes=tuple(bench.notes.values()))


async def _approve(*_: object) -> bool:
    """A tool that needs approval gets this far only if it was named."""
    return True


def _choose(by_name: dict[str, Subject], only: str | Iterable[str] | None) -> list[Subject]:
    names = list(by_name) if only is None else [only] if isinstance(only, str) else list(only)
    if not names:
        raise FuzzUsageError("There are no tools to fuzz.")
    known = {alias_of(name): each for name, each in by_name.items()} | by_name
    for name in names:
        if name not in known:
            advice = f" Did you mean {guess}?" if (guess := nearest(name, by_name)) else ""
            raise FuzzUsageError(f"There is no tool named {name!r}.{advice}")
    return list(dict.fromkeys(known[name] for name in names))


@contextmanager
def _quiet() -> Iterator[None]:
    """Shrinking one panic would log hundreds of tracebacks."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "panicked in call" not in str(record.msg)

    log.addFilter(is_shown)
    try:
        with warnings.catch_warnings(action="ignore", category=HypothesisWarning):
            yield
    finally:
        log.removeFilter(is_shown)
