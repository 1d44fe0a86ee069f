"""Runs one sequence against the tools, a step at a time, from a reset."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import anyio

from codemode import Limits, ToolCall, ToolContext, ToolError, sync
from codemode._core.tools.call import Next
from codemode._core.tools.saved import SavedTool
from codemode.testing.fuzzer._faults import Fault, Subject, TimedOut, reached_handler, summary_of
from codemode.testing.fuzzer._report import FindingKind, FuzzUsageError
from codemode.testing.fuzzer._states import frozen
from codemode.testing.fuzzer._steps import Outcome, Step, Steps, filled, together
from codemode.testing.places import raised_at
from codemode.testing.strategies import call_source

Hook = Callable[[], Any]

_NEVER_YIELD = Limits(yield_seconds=None)


class _OffLimits(ToolError):
    def __init__(self, name: str) -> None:
        reason = f"It calls {name}, which is destructive or needs approval"
        super().__init__(f"{reason}. To allow that, name both in `only` (--only).", fatal=True)


@dataclass(kw_only=True)
class Bench:
    """What all trials share."""

    runtime: sync.Runtime = field(init=False)
    deps: Any
    timeout: float
    reset: Hook | None
    snapshot: Hook | None
    invariant: Hook | None
    tick: Callable[[], None] = lambda: None
    """Called before each step. It may raise, to stop the run."""
    subjects: dict[str, Subject] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """By topic, what the reader should know of the run as a whole."""
    repeated: ToolCall | None = None

    async def middleware(self, call: ToolCall, ctx: ToolContext, next: Next) -> Any:
        """Limit each call. Repeat one as a crash would: with the same idempotency key."""
        subject = self.subjects.get(call.name)
        if subject and subject.is_off_limits:
            raise _OffLimits(call.name)
        if self.repeated and self.repeated.name == call.name:
            ctx = replace(ctx, call_id=self.repeated.id, resumed=True)
        seconds = (subject and subject.tool.timeout) or self.timeout
        with anyio.move_on_after(seconds) as scope:
            output = await next(call, ctx)
            # A handler that blocks the loop, or cannot be cancelled, comes back late.
            if anyio.current_time() < scope.deadline:
                return output
        raise TimedOut(f"No result within {seconds:g} s.")

    def run_hook(self, hook: Hook | None) -> Any:
        """Run an async one on the handlers' loop, whose connections it may share."""
        value = hook() if hook else None
        return self.runtime._call(_awaited, value) if inspect.isawaitable(value) else value

    def play(self, steps: Steps, *, in_cells: bool = True) -> "Trial":
        """Run the steps up to the first fault, or the first that lacks a value."""
        with Trial(self, in_cells=in_cells) as trial:
            for step in steps:
                if not trial.run(step) or trial.is_over:
                    break
        return trial


class Change(NamedTuple):
    """Two snapshots that a tool's claim says are equal, and are not."""

    fault: Fault
    before: Any
    after: Any


class Trial:
    def __init__(self, bench: Bench, *, in_cells: bool) -> None:
        """A direct call is six times as quick as a cell, so the search uses them where it can."""
        self._in_cells = in_cells
        self.steps: list[Step] = []
        self.outcomes: dict[int, Outcome] = {}
        self.fault: Fault | None = None
        """Of the last step, as is `change`."""
        self.change: Change | None = None
        self.is_over = False
        """Whether no step may follow."""
        self.bench = bench
        self._ask("reset", bench.reset)
        self.states = [self._ask("snapshot", bench.snapshot)]
        """Each snapshot so far, from the one before the first step."""
        self._is_watched = self._starts_sound()
        self._session = bench.runtime.session(deps=bench.deps, limits=_NEVER_YIELD)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def another(self, steps: Steps) -> "Trial":
        """Run a sequence in the same way, to compare with this one."""
        return self.bench.play(steps, in_cells=self._in_cells)

    def filled(self, arguments: Any) -> Any:
        return filled(arguments, lambda link: link.value(self.outcomes))

    def run(self, step: Step) -> bool:
        """Give false, having called nothing, if a value that it names is missing in this run."""
        try:
            inputs = [self.filled(call.arguments) for call in step.calls]
        except LookupError:
            return False
        self.bench.tick()
        self.fault = self.change = None
        tool, before = step.calls[0].tool, self.states[-1]
        first, cell_id = self._send(step, inputs)
        after = self._look()
        if not self.fault and tool.read_only and len(step.calls) == 1:
            self._expect(tool.name, "not_read_only", before, after)
        self._check_invariant(tool.name)
        if self.fault or not self.outcomes[step.calls[0].id].success:
            step = Step(step.calls)
        elif step.then == "repeat":
            self._repeat(step, inputs, first, after)
        elif step.then == "undo":
            self._undo(tool.name, cell_id, before)
        self.steps.append(step)
        # A result that only breaks its schema leaves the state sound, and may hold an id.
        is_broken = self.fault is not None and self.fault.kind != "bad_output"
        is_final = tool.final and self.outcomes[step.calls[0].id].success
        self.is_over = is_broken or is_final or len(step.calls) > 1 or step.then == "undo"
        return True

    def _send(self, step: Step, inputs: list[Any]) -> tuple[ToolCall | None, str]:
        """Give the record of the first call, and the id of its cell."""
        tools = [call.tool for call in step.calls]
        needs_cell = len(tools) > 1 or step.then == "undo" or isinstance(tools[0], SavedTool)
        if tools[0].callers != "model" and (
            self._in_cells or needs_cell or tools[0].callers == "cell"
        ):
            sources = list(map(call_source, [tool.name for tool in tools], inputs))
            cell = self._session.exec(together(sources, "allSettled"))
            made, cell_id = cell.calls, cell.cell_id
            barred = (c.exception.message for c in made if isinstance(c.exception, _OffLimits))
            refusal = next(barred, cell.text if len(made) < len(tools) else None)
        else:
            made, cell_id, refusal = [self._session.call(tools[0].name, inputs[0])], "", None
        for at, (call, given) in enumerate(zip(step.calls, inputs, strict=True)):
            subject = self.bench.subjects[call.tool.name]
            subject.calls += 1
            if refusal:
                self.outcomes[call.id] = Outcome(given, refusal, False, reached_handler=False)
                continue
            subject.succeeded += made[at].success
            outcome = Outcome(given, made[at].output, made[at].success, reached_handler(made[at]))
            self.outcomes.setdefault(call.id, outcome)  # Links are to a repeat's first result.
            self.fault = self.fault or subject.breach(made[at])
        return next(iter(made), None), cell_id

    def _repeat(self, step: Step, inputs: list[Any], first: ToolCall | None, once: Any) -> None:
        self.bench.repeated = first
        self._send(step, inputs)
        self.bench.repeated = None
        twice = self._look()
        if not self.fault:
            self._expect(step.calls[0].tool.name, "not_idempotent", once, twice)
        self._check_invariant(step.calls[0].tool.name)

    def _undo(self, name: str, cell_id: str, before: Any) -> None:
        undone = self._session.undo(cell_id)
        if failed := next((call for call in undone.calls if not call.success), None):
            error = failed.exception
            said = summary_of(error) if error else failed.output
            self.fault = Fault(name, "bad_undo", f"Its undo failed: {said}", "failed", error)
        elif undone.calls:
            self._expect(name, "bad_undo", before, self._look())
        else:
            self.bench.notes["undo"] = f"The undo of {name} was not checked: {undone.text}"

    def _expect(self, tool: str, kind: FindingKind, before: Any, after: Any) -> None:
        if before != after:
            self.change = Change(Fault(tool, kind, ""), before, after)

    def _look(self) -> Any:
        self.states.append(self._ask("snapshot", self.bench.snapshot))
        return self.states[-1]

    def _ask(self, name: str, hook: Hook | None) -> Any:
        try:
            value = self.bench.run_hook(hook)
            return frozen(value) if name == "snapshot" else None
        except Exception as error:
            raise FuzzUsageError(f"{name}() raised {summary_of(error)}") from error

    def _starts_sound(self) -> bool:
        """No tool is to blame for an invariant that failed before its call."""
        bench = self.bench
        if (breach := self._breach("")) is None:
            return True
        if not any(subject.calls for subject in bench.subjects.values()):
            message = f"The invariant fails before any call: {breach.message}"
            raise FuzzUsageError(message) from breach.exception
        advice = "`reset` must restore all state" if bench.reset else "Give `reset` (--reset)"
        bench.notes["invariant"] = (
            f"The invariant stayed broken, so later sequences were not held to it. {advice}."
        )
        return False

    def _check_invariant(self, tool: str) -> None:
        if self._is_watched and not (self.fault and self.fault.kind != "bad_output"):
            self.fault = self._breach(tool) or self.fault

    def _breach(self, tool: str) -> Fault | None:
        try:
            holds = self.bench.run_hook(self.bench.invariant)
            if holds is None or holds:
                return None
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # What `pytest.fail` raises is no `Exception`.
            return Fault(tool, "invariant", summary_of(error), raised_at(error), error)
        return Fault(tool, "invariant", f"invariant() gave {holds!r}.")


async def _awaited(pending: Any) -> Any:
    return await pending
