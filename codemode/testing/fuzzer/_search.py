"""Looks for bugs: in each tool's calls alone, and then in sequences of all of them."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import HypothesisException

from codemode import ToolError
from codemode.testing.fuzzer._claims import Failure, check_snapshots, failure_of
from codemode.testing.fuzzer._examples import examples_of
from codemode.testing.fuzzer._faults import Subject, one_line
from codemode.testing.fuzzer._report import Finding
from codemode.testing.fuzzer._shrink import Shrinker
from codemode.testing.fuzzer._steps import Call, calls_in, cell_of, in_turn
from codemode.testing.fuzzer._trial import Bench, Trial
from codemode.testing.fuzzer._walk import Walk, wording_of
from codemode.testing.places import defined_at
from codemode.testing.strategies import CannotGenerate, arguments, invalid_arguments

_MAX_FINDINGS = 5
_VALID_PER_INVALID = 2
_STEPS_PER_EXAMPLE = 15
_SERIALISE = 'To keep them apart, give the tool concurrency="exclusive", or use a lock.'


class Search:
    def __init__(self, bench: Bench, *, seed: int, examples: int, budget: float) -> None:
        self._bench, self._seed, self._examples, self._budget = bench, seed, examples, budget
        self._known: list[Failure] = []
        self._shrinking_seconds = 0.0

    def try_alone(self, subject: Subject) -> None:
        try:
            is_late = self._timer()
            for trial in self._each_alone(subject, arguments(subject.tool), self._examples):
                (outcome,) = trial.outcomes.values()
                subject.reached += outcome.reached_handler
                subject.answers.setdefault(wording_of(outcome), outcome.result)
                if outcome.reached_handler and not trial.is_over:
                    subject.examples.append(outcome.input)
            if is_late():
                spent = f"Its budget of {self._budget:g} s ran out"
                subject.reason = f"{spent} after {subject.reached} examples."
            elif not subject.calls:
                subject.reason = "No generated arguments fitted its schema and types."
            elif subject.reached:
                count = max(1, self._examples // _VALID_PER_INVALID)
                list(self._each_alone(subject, invalid_arguments(subject.tool), count))
        except (CannotGenerate, ToolError) as error:
            subject.reason = str(error)
        except (HypothesisException, RecursionError, re.error) as error:
            said = f"{type(error).__name__}: {error}"
            subject.reason = one_line(f"Its schema is beyond the generator: {said}")

    def try_sequences(self, length: int, on_progress: Callable[[int, int], None]) -> None:
        bench, is_late = self._bench, self._timer()
        walk = Walk(bench, self._seed, length)
        done, total = 0, _STEPS_PER_EXAMPLE * self._examples * len(walk.subjects)
        bench.tick = lambda: on_progress(min(done, total), total)
        while done < total and walk.subjects:
            if is_late():
                spent = f"The budget of {self._budget:g} s ran out"
                bench.notes["budget"] = f"{spent} after {done:,} of {total:,} steps of sequences."
                break
            with Trial(bench, in_cells=False) as trial:
                for step in walk.steps(trial):
                    done += 1
                    if not trial.run(step) or trial.is_over or self._is_news(trial):
                        break
            self._examine(trial)
        if bench.snapshot and bench.reset:
            check_snapshots(bench, walk.longest)

    def _timer(self) -> Callable[[], bool]:
        """Give a function that says if a budget is spent. Shrinking has budgets of its own."""
        deadline = time.monotonic() - self._shrinking_seconds + self._budget
        return lambda: time.monotonic() - self._shrinking_seconds > deadline

    def _each_alone(
        self, subject: Subject, inputs: st.SearchStrategy[Any], count: int
    ) -> Iterator[Trial]:
        is_late = self._timer()
        for given in islice(examples_of(inputs, self._seed), count):
            if is_late() or subject.is_stuck:
                return
            self._examine(trial := self._bench.play(in_turn(Call(subject.tool, given))))
            yield trial

    def _is_news(self, trial: Trial) -> bool:
        """Say whether the last step is worth judging, which ends the sequence."""
        fault = trial.change.fault if trial.change else trial.fault
        return fault is not None and not self._is_known(Failure(fault, trial.steps, trial.outcomes))

    def _is_known(self, failure: Failure) -> bool:
        is_full = len(self._bench.subjects[failure.fault.tool].findings) >= _MAX_FINDINGS
        return is_full or any(_explains(known, failure) for known in self._known)

    def _examine(self, trial: Trial) -> None:
        """Report the failure that a trial has ended in, if it has and that is a new one."""
        failure = None if trial.change and not self._is_news(trial) else failure_of(trial)
        if not failure or self._is_known(failure):
            return
        began, shrinker = time.monotonic(), Shrinker(self._bench, failure, self._timer())
        reproduced, best = shrinker.shrink(), shrinker.best
        self._shrinking_seconds += time.monotonic() - began
        # A clock's tick, or a handler that was left running, can change a snapshot once.
        is_of_snapshots = best.fault.kind in ("race", "not_read_only", "not_idempotent", "bad_undo")
        if (reproduced or not is_of_snapshots) and not self._is_known(best):
            self._known.append(best)
            self._bench.subjects[best.fault.tool].findings.append(self._finding(best, reproduced))

    def _finding(self, failure: Failure, reproduced: bool) -> Finding:
        fault, steps, outcomes = failure
        call = next(call for call in steps[-1].calls if call.tool.name == fault.tool)
        message = one_line(fault.message)
        if not re.search(r"line \d+", message):
            message += defined_at(call.tool)
        if len(steps[-1].calls) > 1 and reproduced:
            message += f" It takes calls that overlap. {_SERIALISE}"
        if not reproduced:
            message += " It did not reproduce, so it depends on earlier calls or on chance."
            message += "" if self._bench.reset else " Give `reset` (--reset) to find out which."
        return Finding(
            tool=fault.tool,
            kind=fault.kind,
            message=message,
            arguments=outcomes[call.id].input,
            cell=cell_of(steps, outcomes),
            reproduced=reproduced,
            exception=fault.exception,
        )


def _explains(known: Failure, new: Failure) -> bool:
    """Say whether a failure is most likely a bug that has been found already."""
    ours, theirs = ({call.tool.name for call in each.steps[-1].calls} for each in (known, new))
    if known.fault.kind == "race":  # A tool that races with itself races with others too.
        is_overlap = len(new.steps[-1].calls) > 1
        return is_overlap and new.fault.kind in ("race", "invariant") and ours <= theirs
    if known.fault.cause != new.fault.cause:
        return False
    # One invariant catches many bugs, so these differ by the call that leads up to them too.
    leading = Counter(call.tool.name for call in calls_in(known.steps)[-2:])
    made = Counter(call.tool.name for call in calls_in(new.steps))
    return known.fault.kind != "invariant" or leading <= made
