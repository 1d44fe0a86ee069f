"""Looks for one tool's bugs, and shrinks each, within a time budget."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.errors import Flaky, Unsatisfiable

from codemode.testing.fuzzer._probe import Probe
from codemode.testing.fuzzer._report import Finding, ToolReport
from codemode.testing.strategies import arguments, invalid_arguments

_MAX_FINDINGS = 5
_VALID_PER_INVALID = 2


class _OutOfTime(BaseException):
    """Hypothesis would take an `Exception` for a failure, and shrink it."""


class _Found(Exception):
    pass


class Search:
    def __init__(
        self, probe: Probe, *, seed: int, examples: int, budget: float, tick: Callable[[], None]
    ) -> None:
        self._probe = probe
        self._seed = seed
        self._examples = examples
        self._budget = budget
        self._tick = tick
        self._findings: dict[Hashable, Finding] = {}

    def run(self) -> ToolReport:
        tool, verdicts = self._probe.tool, self._probe.verdicts
        is_complete = self._exhaust(arguments(tool), self._examples)
        refusals = [verdict.refusal for verdict in verdicts.values() if verdict.refusal]
        reached = len(verdicts) - len(refusals)
        if reached:
            self._exhaust(invalid_arguments(tool), max(1, self._examples // _VALID_PER_INVALID))
        if self._findings:
            reason = None
        elif not is_complete:
            reason = f"Its budget of {self._budget:g} s ran out after {reached} examples."
        elif refusals and not reached:
            reason = f"It refused all generated arguments: {refusals[0]}"
        else:
            reason = None if reached else "No generated arguments fitted its schema and types."
        findings = tuple(self._findings.values())
        return ToolReport(name=tool.name, examples=reached, findings=findings, reason=reason)

    def _exhaust(self, inputs: st.SearchStrategy[Any], examples: int) -> bool:
        """Search again after each finding, which may hide another. False if time ran out."""
        deadline = time.monotonic() + self._budget
        try:
            while len(self._findings) < _MAX_FINDINGS and self._find(inputs, examples, deadline):
                pass
        except (_OutOfTime, Flaky):
            # To Hypothesis, an example that stops before its draw is a flaky strategy.
            if time.monotonic() <= deadline:
                raise
            return False
        return True

    def _find(self, inputs: st.SearchStrategy[Any], examples: int, deadline: float) -> bool:
        known, target = set(self._findings), None

        @hypothesis.seed(self._seed)
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=examples,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @hypothesis.given(st.data())
        def attempt(data: st.DataObject) -> None:
            nonlocal target
            if time.monotonic() > deadline:  # Before the draw, which may reject without end.
                raise _OutOfTime
            self._tick()
            verdict = self._probe(data.draw(inputs))
            if verdict.finding and verdict.cause not in known and target in (None, verdict.cause):
                target = verdict.cause
                self._findings[target] = verdict.finding  # Each is simpler than the one before.
                raise _Found

        with suppress(_Found, Unsatisfiable):
            attempt()
        return target is not None
