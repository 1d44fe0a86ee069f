"""Cuts a failing sequence down to the fewest calls, with the simplest arguments."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from codemode.testing.fuzzer._claims import fault_of
from codemode.testing.fuzzer._faults import Fault
from codemode.testing.fuzzer._steps import (
    Call,
    Link,
    Outcomes,
    Path,
    Step,
    Steps,
    calls_in,
    cell_of,
    scalars,
    value_of,
)
from codemode.testing.fuzzer._trial import Bench
from codemode.testing.fuzzer._walk import is_id, likeness, offers, slot_of

_TRIES_OF_AN_OVERLAP = 3


class Failure(NamedTuple):
    fault: Fault
    steps: Steps
    outcomes: Outcomes

    @property
    def cell(self) -> str:
        return cell_of(self.steps, self.outcomes)


Simplify = Callable[[Call, Callable[[Any], bool]], None]
"""Offers a check ever simpler arguments for a call, for as long as it gives true."""


class Shrinker:
    def __init__(self, bench: Bench, failure: Failure, is_late: Callable[[], bool]) -> None:
        self.best = failure
        self._bench, self._is_late = bench, is_late
        self._tried: dict[str, Failure | None] = {}

    def reproduces(self) -> bool:
        return self._fails(self.best.steps)

    def shrink(self, simplify: Simplify) -> None:
        self._shorten()
        for call in calls_in(self.best.steps):
            if current := next((c for c in calls_in(self.best.steps) if c.id == call.id), None):
                self._simplify(current, simplify)
        self._shorten()

    def _shorten(self) -> None:
        while not self._is_late() and any(map(self._fails, self._simpler(self.best))):
            pass

    def _simplify(self, call: Call, simplify: Simplify) -> None:
        steps = self.best.steps
        # Calls with the same arguments may have to keep them the same.
        twins = [
            c for c in calls_in(steps) if c.tool is call.tool and c.arguments == call.arguments
        ]
        if twins[0] is not call:
            return

        def fails(arguments: Any) -> bool:
            paths, changed = dict(scalars(arguments)), steps
            for twin in twins:
                links = {path: link for path, link in twin.links.items() if path in paths}
                changed = _swapped(changed, replace(twin, arguments=arguments, links=links))
            return self._fails(changed)

        simplify(call, fails)

    def _simpler(self, failure: Failure) -> Iterator[Steps]:
        _, steps, outcomes = failure
        *setup, last = steps
        size = len(setup)
        while size:
            for at in reversed(range(0, len(setup) - size + 1, size)):
                yield from self._without(failure, setup[at : at + size])
            size //= 2
        for at, step in enumerate(steps):
            if step.then:
                yield [*steps[:at], Step(step.calls), *steps[at + 1 :]]
        if len(last.calls) > 1:
            for one, other in last.calls, last.calls[::-1]:
                yield [*setup, Step((one,)), Step((other,))]
                if (one.tool, one.arguments, one.links) != (
                    other.tool,
                    other.arguments,
                    other.links,
                ):
                    yield [*setup, Step((one, replace(one, id=other.id)))]
        for call in calls_in(steps):
            for path, link in call.links.items():
                for links in _plainer(call, path, link, outcomes):
                    yield _swapped(steps, replace(call, links=links))

    def _without(self, failure: Failure, removed: Steps) -> Iterator[Steps]:
        """What named a removed call takes an equal value, or a like one, or goes with it."""
        gone = {call.id for call in calls_in(removed)}
        seen = []
        for how in "equal", "like", "none":
            kept: list[Step] = []
            for step in failure.steps:
                if step.calls[0].id not in gone:
                    calls = [self._relinked(call, kept, failure, how) for call in step.calls]
                    if all(calls):
                        kept.append(step._replace(calls=tuple(filter(None, calls))))
            if kept and kept[-1].calls[0].id == failure.steps[-1].calls[0].id and kept not in seen:
                seen.append(kept)
                yield kept

    def _relinked(self, call: Call, earlier: Steps, failure: Failure, how: str) -> Call | None:
        left = {each.id for each in calls_in(earlier)}
        names = {each.id: each.tool.name for each in calls_in(failure.steps)}
        links = dict(call.links)
        for path, link in call.links.items():
            if link.source == "constant" or link.call in left:
                continue
            value = value_of(link._replace(recase=False), failure.outcomes)
            wanted = slot_of(call.tool.name, "input", path)
            was = slot_of(names[link.call], link.source, link.path)
            found = [
                (likeness(wanted, slot), offer)
                for slot, offer in offers(earlier, failure.outcomes)
                if (offer.value == value if how == "equal" else slot == was)
            ]
            if found and how != "none":
                links[path] = max(found, key=lambda each: each[0])[1]._replace(recase=link.recase)
            # With no reset, an id would still work when written out, but only in this process.
            elif how == "equal" and (self._bench.reset or link.source == "input"):
                links[path] = Link("constant", value, recase=link.recase)
            else:
                return None
        return replace(call, links=links)

    def _fails(self, steps: Steps) -> bool:
        key = repr(steps)
        if key not in self._tried:
            self._tried[key] = None if self._is_late() else self._attempt(steps)
        self.best = self._tried[key] or self.best
        return self._tried[key] is not None

    def _attempt(self, steps: Steps) -> Failure | None:
        wanted = self.best.fault
        for _ in range(_TRIES_OF_AN_OVERLAP if len(steps[-1].calls) > 1 else 1):
            trial = self._bench.play(steps)
            fault = fault_of(self._bench, trial)
            if fault and (fault.cause == wanted.cause or fault.kind == wanted.kind == "race"):
                return Failure(fault, trial.steps, trial.outcomes)
            if len(trial.steps) < len(steps):
                break
        return None


def _plainer(call: Call, path: Path, link: Link, outcomes: Outcomes) -> Iterator[dict[Path, Link]]:
    """An id keeps its link, even where some constant happens to work too."""
    others = {at: each for at, each in call.links.items() if at != path}
    if link.recase:
        yield others | {path: link._replace(recase=False)}
    value = value_of(link, outcomes)
    if link.source != "result" or not is_id(path):
        yield others
        if not isinstance(value, str) and link != (one := Link("constant", 1)):
            yield others | {path: one}


def _swapped(steps: Steps, call: Call) -> Steps:
    return [
        step._replace(calls=tuple(call if each.id == call.id else each for each in step.calls))
        for step in steps
    ]
