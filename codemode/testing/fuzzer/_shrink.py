"""Cuts a failing sequence down to the fewest calls, with the simplest arguments."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from codemode._core.tools.values import MAX_SAFE_INTEGER
from codemode.testing.fuzzer._claims import Failure, failure_of
from codemode.testing.fuzzer._steps import (
    Link,
    Path,
    Step,
    Steps,
    calls_in,
    filled,
    in_turn,
    links_to,
    with_value,
)
from codemode.testing.fuzzer._trial import Bench
from codemode.testing.fuzzer._walk import is_id

_TRIES_OF_AN_OVERLAP = 3
_PLAIN = "", "a", 0, 1
_ADDRESS = re.compile(r"\w(\.|::?|://)\w", re.ASCII)  # A part of one could be somebody's own.


class Shrinker:
    def __init__(self, bench: Bench, failure: Failure, is_late: Callable[[], bool]) -> None:
        self.best = failure
        self._bench, self._is_late = bench, is_late
        self._tried: set[str] = set()

    def shrink(self) -> bool:
        """Give false, having changed nothing, if the failure does not reproduce."""
        previous, reproduces = None, self._fails(self.best.steps)
        while reproduces and previous is not self.best:
            previous, place = self.best, 0
            while any(map(self._fails, self._shorter())):
                pass
            while place < len(places := [*_places(self._arguments)][1:]) and not self._is_late():
                place += not any(map(self._fails, self._plainer(places, *places[place])))
        return reproduces

    @property
    def _arguments(self) -> list[Any]:
        return [call.arguments for call in calls_in(self.best.steps)]

    def _shorter(self) -> Iterator[Steps]:
        *setup, last = steps = self.best.steps
        yield from (self._mended([*rest, last]) for rest in _cuts(setup))
        yield from (with_value(steps, (at,), Step(step.calls)) for at, step in enumerate(steps))
        if len(last.calls) > 1:
            for one, other in last.calls, last.calls[::-1]:
                yield [*setup, *in_turn(one, other)]
                yield [*setup, Step((one, replace(one, id=other.id)))]

    def _mended(self, steps: Steps) -> Steps:
        """Write out what left-out calls gave. With no reset, it might work only in this process."""
        kept = {call.id: call.arguments for call in calls_in(steps)}

        def mend(link: Link) -> Any:
            is_lost = self._bench.reset and link.call not in kept
            return link.value(self.best.outcomes) if is_lost else link

        return _with_arguments(steps, filled([*kept.values()], mend))

    def _plainer(self, places: list[tuple[Path, Any]], path: Path, value: Any) -> Iterator[Steps]:
        """Simplify one value. Those that are equal to it may have to stay so."""
        equal = [at for at, other in places if repr(other) == repr(value)]
        for simple in self._in_place_of(value, path):
            # An id keeps its link, even where some constant happens to work too.
            is_unlinked = isinstance(value, Link) and not isinstance(simple, Link)
            for paths in equal, [path]:
                if not (is_unlinked and any(map(is_id, paths))):
                    given = reduce(partial(with_value, value=simple), paths, self._arguments)
                    yield _with_arguments(self.best.steps, given)

    def _in_place_of(self, given: Any, path: Path) -> Iterator[Any]:
        """Yield simpler values. A link to an earlier call is one, since it frees the later call."""
        _, steps, outcomes = self.best
        link = given if isinstance(given, Link) else None
        value, calls = link.value(outcomes) if link else given, calls_in(steps)
        named = next(
            c for at, c in enumerate(calls) if at == path[0] or (link and link.call == c.id)
        )
        for call in calls[: calls.index(named)]:
            for other, theirs in links_to(call, outcomes):
                is_alike = link and (call.tool, other.path) == (named.tool, link.path)
                if is_alike or (theirs == value and (link or value not in _PLAIN)):
                    yield other
        if link:
            yield replace(link, in_capitals=False)
            yield from (each for each in _PLAIN if type(each) is type(value) and each != value)
        else:
            yield from _simpler(value)

    def _fails(self, steps: Steps) -> bool:
        if not steps or repr(steps) in self._tried or self._is_late():
            return False
        self._tried.add(repr(steps))
        wanted = self.best.fault
        for _ in range(_TRIES_OF_AN_OVERLAP if len(steps[-1].calls) > 1 else 1):
            found = failure_of(trial := self._bench.play(steps))
            is_race = found and found.fault.kind == wanted.kind == "race"
            if found and (found.fault.cause == wanted.cause or is_race):
                self.best = found
                return True
            if len(trial.steps) < len(steps):
                break
        return False


def _with_arguments(steps: Steps, arguments: list[Any]) -> Steps:
    given = iter(arguments)
    return [
        Step(tuple(replace(call, arguments=next(given)) for call in calls), then)
        for calls, then in steps
    ]


def _places(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key], (*path, key))


def _simpler(value: Any) -> Iterator[Any]:
    """Yield simpler values of the same type, the boldest first. The schema may refuse them."""
    match value:
        case bool():
            yield False
        case int() | float():
            whole = int(value) if isinstance(value, int) or abs(value) <= MAX_SAFE_INTEGER else 0
            nearer = (whole - (whole >> bits) for bits in range(1, whole.bit_length() + 1))
            numbers = 0, 1, abs(value), whole, round(value, 1), value // 2**16, *nearer
            yield from (n for n in numbers if _complexity(n) < _complexity(value))
        case str() if not _ADDRESS.search(value):
            yield from (*_cuts(value), "a" * len(value), value.lower())
        case list() | bytes():
            yield from _cuts(value)
        case dict():
            yield from map(dict, _cuts(list(value.items())))


def _complexity(number: float) -> tuple[bool, int, float, bool]:
    is_fraction = number % 1 != 0
    return is_fraction, is_fraction * len(repr(number)), abs(number), number < 0


def _cuts(items: Any) -> Iterator[Any]:
    """Leave out all of the items, then each half, and so on down to each one."""
    size = len(items)
    while size:
        for at in reversed(range(0, len(items) - size + 1, size)):
            yield items[:at] + items[at + size :]
        size //= 2
