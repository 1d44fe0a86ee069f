"""Looks for bugs: in each tool's calls alone, and then in sequences of all of them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import HypothesisException
from referencing.exceptions import Unresolvable

from codemode import Tool, ToolError
from codemode.testing.fuzzer._claims import check_snapshots, fault_of
from codemode.testing.fuzzer._examples import Budget, explore
from codemode.testing.fuzzer._faults import Contract, Fault
from codemode.testing.fuzzer._report import Finding, ToolReport
from codemode.testing.fuzzer._shrink import Failure, Shrinker
from codemode.testing.fuzzer._steps import Call, Step, calls_in
from codemode.testing.fuzzer._trial import Bench, Trial
from codemode.testing.fuzzer._walk import Walk, wording_of
from codemode.testing.places import defined_at
from codemode.testing.strategies import CannotGenerate, arguments, call_source, invalid_arguments

_MAX_FINDINGS = 5
_VALID_PER_INVALID = 2
_STEPS_PER_EXAMPLE = 15
_MAX_MESSAGE = 300
_SERIALISE = 'To keep them apart, give the tool concurrency="exclusive", or use a lock.'


@dataclass
class _Subject:
    """All that is known of one tool."""

    valid: st.SearchStrategy[Any] = field(default_factory=st.nothing)
    invalid: st.SearchStrategy[Any] = field(default_factory=st.nothing)
    sent: set[str] = field(default_factory=set)
    """Each cell that called it alone."""
    examples: list[Any] = field(default_factory=list)
    """The valid arguments that did no harm alone."""
    reached: int = 0
    refusal: str = ""
    wordings: set[frozenset[str]] = field(default_factory=set)
    reason: str | None = None
    is_stuck: bool = False
    """It has timed out, and each further call could take as long."""
    findings: list[Finding] = field(default_factory=list)


class Search:
    def __init__(self, bench: Bench, *, seed: int, examples: int, budget: float) -> None:
        self._bench, self._seed, self._examples, self._budget = bench, seed, examples, budget
        self._subjects: dict[str, _Subject] = {}
        self._known: list[Failure] = []

    def try_alone(self, tool: Tool) -> None:
        subject = self._subjects[tool.name] = _Subject()
        try:
            self._bench.contracts[tool.name] = Contract(tool)
            subject.valid, subject.invalid = arguments(tool), invalid_arguments(tool)
            if not self._send_each(tool, subject.valid, self._examples):
                spent = f"Its budget of {self._budget:g} s ran out"
                subject.reason = f"{spent} after {subject.reached} examples."
            elif not subject.sent:
                subject.reason = "No generated arguments fitted its schema and types."
            elif subject.reached:
                self._send_each(tool, subject.invalid, max(1, self._examples // _VALID_PER_INVALID))
        except (CannotGenerate, ToolError) as error:
            subject.reason = str(error)
        except (HypothesisException, RecursionError, re.error, Unresolvable) as error:
            reason = f"Its schema is beyond the generator: {type(error).__name__}: {error}"
            subject.reason = reason[:_MAX_MESSAGE]

    def try_sequences(self, length: int, on_progress: Callable[[int, int], None]) -> None:
        bench, subjects = self._bench, self._subjects
        examples = {
            name: s.examples for name, s in subjects.items() if s.examples and not s.is_stuck
        }
        usual = {name: subject.wordings for name, subject in subjects.items()}
        walk, budget = Walk(bench, examples, usual, self._seed, length), Budget(self._budget)
        done, total = 0, _STEPS_PER_EXAMPLE * self._examples * len(examples)
        bench.tick = lambda: on_progress(min(done, total), total)
        while done < total and examples and not budget.is_spent():
            with Trial(bench, in_cells=False) as trial:
                for step in walk.steps(trial):
                    done += 1
                    if not trial.run(step) or trial.is_over or self._is_news(trial):
                        break
            if failure := self._judge(trial):
                with budget.paused():
                    self._report(failure)
                if subjects[failure.fault.tool].is_stuck:
                    examples.pop(failure.fault.tool, None)
        if done < total and examples:
            bench.notes["budget"] = (
                f"The budget of {self._budget:g} s ran out after {done:,} of {total:,} steps "
                "of sequences."
            )
        if bench.snapshot and bench.reset:
            check_snapshots(bench, walk.longest)

    def report_on(self, name: str) -> ToolReport:
        subject, bench = self._subjects[name], self._bench
        reason = subject.reason
        if not reason and not bench.successes[name]:
            reason = f"None of its {bench.calls[name]:,} calls got through: {subject.refusal}"
        return ToolReport(
            name=name,
            examples=subject.reached,
            calls=bench.calls[name],
            succeeded=bench.successes[name],
            findings=tuple(subject.findings),
            reason=None if subject.findings else reason,
        )

    def _send_each(self, tool: Tool, inputs: st.SearchStrategy[Any], examples: int) -> bool:
        """Give false if the time ran out."""
        subject, is_late = self._subjects[tool.name], Budget(self._budget).is_spent
        failures: dict[Any, Failure] = {}
        has_timed_out = False

        def send(given: Any) -> bool:
            nonlocal has_timed_out
            if (source := call_source(tool.name, given)) in subject.sent:
                return False
            subject.sent.add(source)
            trial = self._bench.play([Step((call := Call(tool, given),))])
            if failure := self._judge(trial):
                failures.setdefault(failure.fault.cause, failure)
                has_timed_out = failure.fault.kind == "timeout"
            if inputs is subject.valid:
                outcome = trial.outcomes[call.id]
                subject.reached += outcome.reached_handler
                subject.wordings.add(wording_of(outcome))
                if not outcome.success and not subject.refusal:
                    subject.refusal = _one_line(outcome.result)
                if outcome.reached_handler and not trial.is_over:
                    subject.examples.append(given)
            return False

        self._explore(inputs, send, examples, lambda: has_timed_out or is_late())
        was_in_time = not is_late()
        for failure in failures.values():
            self._report(failure)
        return was_in_time

    def _explore(
        self,
        inputs: st.SearchStrategy[Any],
        fails: Callable[[Any], bool],
        examples: int,
        is_late: Callable[[], bool],
    ) -> None:
        explore(inputs, fails, seed=self._seed, examples=examples, is_late=is_late)

    def _is_news(self, trial: Trial) -> bool:
        """Whether the last step is worth judging, which ends the sequence."""
        if trial.change:
            suspect = Fault(trial.steps[-1].calls[0].tool.name, trial.change.kind, "")
            return not self._is_known(Failure(suspect, trial.steps, trial.outcomes))
        fault = trial.fault
        return fault is not None and not self._is_known(Failure(fault, trial.steps, trial.outcomes))

    def _judge(self, trial: Trial) -> Failure | None:
        if not trial.steps or (trial.change and not self._is_news(trial)):
            return None
        fault = fault_of(self._bench, trial)
        *setup, last = trial.steps
        if trial.fault and not fault:  # Two calls at once broke what they would break in turn.
            return self._judge(trial.another([*setup, *(Step((call,)) for call in last.calls)]))
        failure = fault and Failure(fault, trial.steps, trial.outcomes)
        return failure if failure and not self._is_known(failure) else None

    def _is_known(self, failure: Failure) -> bool:
        is_full = len(self._subjects[failure.fault.tool].findings) >= _MAX_FINDINGS
        return is_full or any(_explains(known, failure) for known in self._known)

    def _report(self, failure: Failure) -> None:
        if self._is_known(failure):
            return
        is_late = Budget(self._budget).is_spent
        shrinker = Shrinker(self._bench, failure, is_late)

        def simplify(call: Call, fails: Callable[[Any], bool]) -> None:
            # The same seed comes to the same arguments again, unless simpler ones fail first.
            subject, oracle = (
                self._subjects[call.tool.name],
                self._bench.contracts[call.tool.name].input,
            )
            inputs = subject.valid if oracle.accepts(call.arguments) else subject.invalid
            self._explore(inputs, fails, self._examples, is_late)

        if reproduced := shrinker.reproduces():
            shrinker.shrink(simplify)
        elif failure.fault.kind in ("race", "not_read_only", "not_idempotent", "bad_undo"):
            return  # A clock's tick, or a handler that was left running, can do that once.
        if not self._is_known(best := shrinker.best):
            self._known.append(best)
            subject = self._subjects[best.fault.tool]
            subject.findings.append(self._finding(best, reproduced))
            subject.is_stuck |= best.fault.kind == "timeout"

    def _finding(self, failure: Failure, reproduced: bool) -> Finding:
        fault, last = failure.fault, failure.steps[-1]
        call = next(call for call in last.calls if call.tool.name == fault.tool)
        message = _one_line(fault.message)
        if not re.search(r"line \d+", message):
            message += defined_at(call.tool)
        if len(last.calls) > 1 and reproduced:
            message += f" It takes calls that overlap. {_SERIALISE}"
        if not reproduced:
            message += " It did not reproduce, so it depends on earlier calls or on chance."
            message += "" if self._bench.reset else " Give `reset` (--reset) to find out which."
        return Finding(
            tool=fault.tool,
            kind=fault.kind,
            message=message,
            arguments=failure.outcomes[call.id].input,
            cell=failure.cell,
            reproduced=reproduced,
            exception=fault.exception,
        )


def _explains(known: Failure, new: Failure) -> bool:
    """Whether a failure is most likely a bug that has been found already."""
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


def _one_line(message: str) -> str:
    line = " ".join(message.split())
    half = _MAX_MESSAGE // 2
    return line if len(line) <= _MAX_MESSAGE else f"{line[:half]}…{line[-half:]}"
