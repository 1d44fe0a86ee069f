"""Chooses the tools to fuzz, and goes through them."""

import logging
import math
import random
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias, TypedDict, Unpack

from hypothesis.errors import HypothesisException, HypothesisWarning
from referencing.exceptions import Unresolvable

from codemode import CodemodeError, Limits, Provider, Tool, ToolError, ToolLike, sync
from codemode._core.catalog.names import alias_of
from codemode._core.catalog.toolsets import ProviderToolSets
from codemode._core.tools.function import as_tool
from codemode._core.util.spelling import nearest
from codemode._core.util.tasks import log
from codemode.integrations._standalone import converted
from codemode.testing.fuzzer._report import FuzzReport, ToolReport
from codemode.testing.fuzzer._search import Probe, Search, Watchdog
from codemode.testing.strategies import CannotGenerate

Progress: TypeAlias = Callable[[str, int, int], None]

_MAX_REASON = 300


class FuzzUsageError(CodemodeError, ValueError):
    """The tools or the options are wrong, and nothing was called."""


class _Options(TypedDict, total=False):
    providers: Iterable[Provider]
    seed: int | None
    examples: int
    only: str | Iterable[str] | None
    deps: Any
    timeout: float
    budget: float
    limits: Limits | None


def check_tools(
    tools: Iterable[ToolLike | Provider] = (), **options: Unpack[_Options]
) -> FuzzReport:
    """Fuzz the tools, with the options of `fuzz`. **It really calls their handlers.**

    The seed is 0 unless it is given, so that a test does the same every time.

    Raises:
        AssertionError: There are findings, or every tool was skipped.
    """
    __tracebackhide__ = True
    options.setdefault("seed", 0)
    report = fuzz(tools, **options)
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
    only: str | Iterable[str] | None = None,
    deps: Any = None,
    timeout: float = 2.0,
    budget: float = 30.0,
    limits: Limits | None = None,
    on_progress: Progress | None = None,
) -> FuzzReport:
    """Call each tool with generated arguments. It blocks, and **really calls the handlers**.

    Args:
        seed: Repeats an earlier run. `None` picks one.
        examples: Valid inputs for each tool. Half as many invalid ones follow.
        only: The names to fuzz. A destructive tool is skipped unless it is named here.
        timeout: Seconds for one call, for tools with no `timeout` of their own.
        budget: Seconds for one tool's valid inputs, shrinking included; again for invalid ones.
        on_progress: Gets a tool's name, the tools done and their total, before each example.
    """
    for name, value in {"examples": examples, "timeout": timeout, "budget": budget}.items():
        if not 0 < value < math.inf:
            raise FuzzUsageError(f"{name} must be a positive number, not {value!r}.")
    if not isinstance(examples, int):
        raise FuzzUsageError(f"examples must be a whole number, not {examples!r}.")
    seed = random.SystemRandom().randrange(2**32) if seed is None else seed
    given, watchdog = [*converted(tools), *providers], Watchdog(timeout)
    sources = [item for item in given if isinstance(item, Provider)]
    try:
        own = [as_tool(item) for item in given if not isinstance(item, Provider)]
        runtime = sync.Runtime(
            own, providers=sources, limits=limits, middleware=[watchdog], approver=_approve
        )
    except (TypeError, ValueError) as error:
        raise FuzzUsageError(str(error)) from error

    reports: list[ToolReport] = []
    with runtime, _quiet():
        offered = [
            tool
            for source in sources
            for tool in ProviderToolSets(source).available().by_name.values()
        ]
        chosen = _choose([*own, *offered], only)
        named = [] if only is None else chosen
        unnamed = (tool for tool in _choose([*own, *offered], None) if tool not in named)
        watchdog.off_limits = {tool.name for tool in unnamed if _reason_to_skip(tool)}
        for tool in chosen:
            if only is None and (reason := _reason_to_skip(tool)):
                reports.append(ToolReport(name=tool.name, reason=reason))
                continue
            watchdog.tool = tool
            tick = partial(on_progress or (lambda *_: None), tool.name, len(reports), len(chosen))
            try:
                probe = Probe(runtime, tool, deps)
                search = Search(probe, seed=seed, examples=examples, budget=budget, tick=tick)
                reports.append(search.run())
            except (CannotGenerate, ToolError) as error:
                reports.append(ToolReport(name=tool.name, reason=str(error)))
            except (HypothesisException, RecursionError, re.error, Unresolvable) as error:
                reason = f"Its schema is beyond the generator: {type(error).__name__}: {error}"
                reports.append(ToolReport(name=tool.name, reason=reason[:_MAX_REASON]))
    return FuzzReport(seed=seed, tools=tuple(reports))


def _reason_to_skip(tool: Tool) -> str | None:
    """Why the tool is too dangerous to call unasked."""
    if tool.destructive:
        return "It is marked destructive. To call it anyway, name it in `only` (--only)."
    if tool.approval:
        return "It needs approval. To call it anyway, name it in `only` (--only)."
    return None


async def _approve(*_: object) -> bool:
    """A tool that needs approval gets this far only if it was named."""
    return True


def _choose(tools: list[Tool], only: str | Iterable[str] | None) -> list[Tool]:
    by_name: dict[str, Tool] = {}
    for tool in tools:
        by_name.setdefault(tool.name, tool)  # As in dispatch, the first of a name wins.
    names = list(by_name) if only is None else [only] if isinstance(only, str) else list(only)
    if not names:
        raise FuzzUsageError("There are no tools to fuzz.")
    known = {alias_of(name): tool for name, tool in by_name.items()} | by_name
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
