"""Decides whether snapshots that differ show a false claim or a race, or only fresh values."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from codemode.testing.fuzzer._faults import Fault
from codemode.testing.fuzzer._states import atoms, difference, masked
from codemode.testing.fuzzer._steps import Outcomes, Steps, in_turn
from codemode.testing.fuzzer._trial import Bench, Change, Trial

View: TypeAlias = Callable[[Any], Any]
"""Gives the part of a snapshot that can be compared."""
Twins: TypeAlias = Sequence[tuple[Trial, Trial]]

_SMALLEST_TIMESTAMP = 10**9
_MORE_TWINS = 3
_UNCHECKED = "Some claims could not be checked. Leave out what is random, and reset the rest."
_CHANGED = {
    "not_read_only": "{} was {} before the call, and {} after it.",
    "not_idempotent": "{} was {} after one call, and {} after its repeat.",
    "bad_undo": "{} was {} before the call, and {} after its undo.",
}


class Failure(NamedTuple):
    fault: Fault
    steps: Steps
    outcomes: Outcomes


def failure_of(trial: Trial) -> Failure | None:
    """Judge a trial's last step. This may run others, so the trial must be over."""
    bench, fault = trial.bench, trial.fault
    is_overlap = bool(trial.steps) and len(trial.steps[-1].calls) > 1
    if trial.change:
        fault = _false_claim(bench, trial, trial.change) or fault
    elif is_overlap and bench.reset and (fault.kind == "invariant" if fault else bench.snapshot):
        fault = _fault_of_overlap(bench, trial)
    if trial.fault and not fault:  # Two calls at once broke what they would break in turn.
        return failure_of(trial.another([*trial.steps[:-1], *in_turn(*trial.steps[-1].calls)]))
    return Failure(fault, trial.steps, trial.outcomes) if fault else None


def check_snapshots(bench: Bench, steps: Steps) -> None:
    """Leave a note if the same sequence does not give the same snapshots twice."""
    _view(bench, [(bench.play(steps), bench.play(steps))])


def _false_claim(bench: Bench, trial: Trial, change: Change) -> Fault | None:
    fault, before, after = change
    if bench.reset:
        view = _view(bench, [(trial, trial.another(trial.steps))])
    elif fault.kind == "not_read_only" and bench.play([]).states[0] == after:
        view = _whole  # Nothing changes unless something is called.
    else:
        view = partial(masked, is_kept=_cannot_be_fresh)
    if view is None or view(before) == view(after):
        return None
    return fault._replace(message=_CHANGED[fault.kind].format(*difference(before, after, view)))


def _fault_of_overlap(bench: Bench, trial: Trial) -> Fault | None:
    *setup, (calls, _) = trial.steps
    did_nothing = not any(trial.outcomes[call.id].success for call in calls)
    if did_nothing and not trial.fault and trial.states[-1] == trial.states[-2]:
        return None
    orders = [[*setup, *in_turn(*order)] for order in (calls, calls[::-1])]
    if len({(call.tool.name, repr(trial.outcomes[call.id].input)) for call in calls}) == 1:
        del orders[1]
    serials = []
    for order in orders:
        serials.append(serial := trial.another(order))
        if serial.fault or len(serial.steps) < len(order):
            return None  # What fails in turn too is not the overlap's fault.
        if not trial.fault and serial.states[-1] == trial.states[-1]:
            return None
    return (_race(bench, trial, serials) if bench.snapshot else None) or trial.fault


def _race(bench: Bench, trial: Trial, serials: list[Trial]) -> Fault | None:
    first, second = trial.steps[-1].calls
    # Between two runs of each order, so that no tick of a clock can set the overlap apart.
    overlap = trial.another(trial.steps)
    view = _view(bench, [(serial, trial.another(serial.steps)) for serial in serials])
    if view is None or len(overlap.steps) < len(trial.steps):
        return None
    if any(view(serial.states[-1]) == view(overlap.states[-1]) for serial in serials):
        return None
    place, got, expected = difference(overlap.states[-1], serials[0].states[-1], view)
    message = f"No order of these calls gives this state: {place} is {got}, not {expected}."
    return Fault(first.tool.name, "race", message, second.tool.name)


def _view(bench: Bench, twins: Twins) -> View | None:
    """How to compare, given pairs of runs of one sequence. `None` if they are too unlike."""
    if not (unlike := [(a, b) for a, b in twins if a.states != b.states]):
        return _whole
    one, other = unlike[0]
    place, first, second = difference(one.states[-1], other.states[-1], _whole)
    said = f"The same sequence gave different snapshots: {place} was {first}, then {second}."
    if view := _without_fresh_values(twins):
        advice = "Such values, and the order of lists, were left out of the checks on claims."
        bench.notes.setdefault("snapshot", f"{said} {advice}")
    elif not bench.notes.get("snapshot", "").endswith(_UNCHECKED):
        # A clock that counts seconds spoils a pair now and then.
        again = ((one.another(one.steps), one.another(one.steps)) for _ in range(_MORE_TWINS))
        if not any(_without_fresh_values([pair]) for pair in again):
            bench.notes["snapshot"] = f"{said} {_UNCHECKED}"
    return view


def _without_fresh_values(twins: Twins) -> View | None:
    kept: set[Hashable] = set()
    for one, other in twins:
        kept |= set(atoms(tuple(one.states))) & set(atoms(tuple(other.states)))
    view = partial(masked, is_kept=kept.__contains__)
    is_steady = all(list(map(view, a.states)) == list(map(view, b.states)) for a, b in twins)
    return view if is_steady else None


def _whole(state: Any) -> Any:
    return state


def _cannot_be_fresh(atom: Hashable) -> bool:
    return isinstance(atom, int) and abs(atom) < _SMALLEST_TIMESTAMP
