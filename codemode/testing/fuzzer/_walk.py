"""Chooses each next step, and learns from the answers which values and orders get through.

A blind walk seldom gets five calls deep. So each sequence starts from one that got somewhere new.
"""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from codemode import Tool
from codemode.testing.fuzzer._faults import Subject
from codemode.testing.fuzzer._steps import (
    Call,
    Key,
    Link,
    Outcome,
    Path,
    Scalar,
    Step,
    calls_in,
    in_turn,
    links_to,
    scalars,
    with_value,
)
from codemode.testing.fuzzer._trial import Bench, Trial

# How often a step or a value is of each kind.
_REPEAT, _OVERLAP, _UNDO, _RECASE, _LATEST = 0.15, 0.1, 0.2, 0.05, 0.8
_INSERT, _PROVEN = 0.4, 0.4
_MAX_REFUSAL = 200
_SIZES = 3, 10, 100
_ORDINARY: tuple[Scalar, ...] = (1, 2, 3, 10, 100, 1000, "a", "b")
_ID_WORDS = frozenset({"id", "uuid", "key", "token", "ref", "handle"})


class Slot(NamedTuple):
    """A place in a tool's arguments or results, for every item of its lists."""

    tool: str
    source: str
    path: tuple[str, ...]


def _slot(tool: str, source: str, path: Path) -> Slot:
    parts = ("{}" if isinstance(part, Key) else part for part in path if not isinstance(part, int))
    return Slot(tool, source, tuple(parts))


_GENERATED = Slot("", "generated", ())


@lru_cache(maxsize=1 << 16)
def _likeness(wanted: Slot, offered: Slot) -> float:
    """From 1 up, how well the names say that a value belongs in an argument."""
    name, their_name = (_words(*slot.path[-1:]) for slot in (wanted, offered))
    noun, context = name - _ID_WORDS, _words(offered.tool, *offered.path)
    if noun and name == their_name:
        return 30
    if their_name - _ID_WORDS and not their_name & name:
        return 4 if their_name & _ID_WORDS else 1
    # `cart_id` takes the `id` of `create_cart`, as does the `id` of `close_cart`.
    if (noun or _words(wanted.tool)) & context:
        return 30 if their_name <= name | _ID_WORDS else 4
    is_handle = offered.source == "result" and their_name <= _ID_WORDS
    return 8 if is_handle else 1


@lru_cache(maxsize=1 << 12)
def is_id(path: Path) -> bool:
    return bool(_words(*_slot("", "", path).path[-1:]) & _ID_WORDS)


def _words(*names: str) -> frozenset[str]:
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", " ".join(names))
    return frozenset(word.lower().removesuffix("s") for word in found)


def wording_of(outcome: Outcome) -> frozenset[str]:
    """The words of a refusal, without those that it quotes from the arguments."""
    if outcome.success:
        return frozenset()
    quoted = _words(*(str(value) for _, value in scalars(outcome.input)))
    return _words(outcome.result[:_MAX_REFUSAL]) - quoted


class _Odds:
    """How often to give an argument its value from each source."""

    def __init__(self) -> None:
        self._tries: Counter[Hashable] = Counter()
        self._wins: dict[Hashable, float] = defaultdict(float)

    def add(self, wanted: Slot, source: Slot, win: float) -> None:
        for argument in wanted, wanted.path[-1:]:
            for key in (argument, source), argument:
                self._tries[key] += 1
                self._wins[key] += win

    def of(self, wanted: Slot, source: Slot, *, is_picky: bool) -> float:
        """`is_picky` says that a made-up value is unlikely to do."""
        is_made_up = not (source.tool or source.path)
        odds = (2 if is_picky else 12) if is_made_up else _likeness(wanted, source)
        # What has worked for an argument of this name in one tool is worth a try in another.
        return odds * self._luck(wanted, source) * math.sqrt(self._luck(wanted.path[-1:], source))

    def _luck(self, argument: Hashable, source: Slot) -> float:
        """Its wins, against those of an average source in as many tries."""
        rate = self._wins[argument] / (self._tries[argument] or 1)
        return (self._wins[argument, source] + 1) / (self._tries[argument, source] * rate + 1)


def _offers(trial: Trial) -> dict[tuple[Slot, bool], dict[int, list[Scalar | Link]]]:
    """Gather values for arguments: by their slot and whether they are text, and then by call."""
    found: list[tuple[Slot, int, Scalar, Scalar | Link]] = []
    for call in _successes(trial):
        name = call.tool.name
        found += [(_slot(name, "input", at), call.id, v, v) for at, v in scalars(call.arguments)]
        links = links_to(call, trial.outcomes)
        found += [(_slot(name, "result", link.path), call.id, v, link) for link, v in links]
    # What the state starts with, such as the names of accounts, may be in no result.
    start = scalars(trial.states[0] if trial.bench.reset else None, keys=True)
    found += [(_slot("", "state", at), 0, value, value) for at, value in start]
    found += [(Slot("", "ordinary", ()), 0, value, value) for value in _ORDINARY]
    offers: Any = defaultdict(lambda: defaultdict(list))
    for slot, call_id, value, offer in found:
        offers[slot, isinstance(value, str)][call_id].append(offer)
    return dict(offers)


def _successes(trial: Trial) -> list[Call]:
    return [call for call in calls_in(trial.steps) if trial.outcomes[call.id].success]


class Walk:
    def __init__(self, bench: Bench, seed: int, steps: int) -> None:
        self._bench, self._max_steps = bench, steps
        self._random = random.Random(seed)
        self._starts: dict[str, dict[Hashable, list[Step]]] = defaultdict(dict)
        """By last tool, the shortest sequence that succeeded for each thing that it did."""
        self._needs: dict[str, set[str]] = {}
        """The tools that had always succeeded before this one did."""
        self._proven: dict[str, list[Any]] = defaultdict(list)
        self._odds = _Odds()
        self._chosen: dict[int, list[tuple[Slot, Slot]]] = {}
        """By call, where each of its values came from."""

    @property
    def subjects(self) -> list[Subject]:
        return [s for s in self._bench.subjects.values() if s.examples and not s.is_stuck]

    @property
    def longest(self) -> list[Step]:
        starts = (start for of_tool in self._starts.values() for start in of_tool.values())
        return max(starts, key=len, default=[])

    def steps(self, trial: Trial) -> Iterator[Step]:
        """The steps of one sequence. The caller runs each before it takes the next."""
        self._chosen.clear()
        last_tool = self._random.choice([None, *self._starts])
        start = self._random.choice(list(self._starts[last_tool].values())) if last_tool else []
        # Some bugs need a call between two that usually follow each other.
        is_cut = len(start) > 1 and self._random.random() < _INSERT
        cut = self._random.randrange(1, len(start)) if is_cut else len(start)
        plan = [*start[:cut], *[None] * is_cut, *start[cut:]]
        for planned in plan + [None] * (self._max_steps - len(plan)):
            yield planned or self._next(trial, may_end=len(trial.steps) >= len(plan))
            if len(trial.steps) > cut:
                self._learn(trial)

    def _next(self, trial: Trial, *, may_end: bool) -> Step:
        bench, chance = self._bench, self._random.random
        done = _successes(trial)
        writes = [c for c in done if not (c.tool.read_only or bench.subjects[c.tool.name].is_stuck)]
        if writes and chance() < (_REPEAT if may_end else 0.5):
            call = _again(writes[-1] if chance() < 0.5 else self._random.choice(writes))
        else:
            call = self._call(self._tool(done), trial)
        tool = call.tool
        if not may_end:
            return Step((call,))
        if chance() < _OVERLAP and not tool.read_only and len(trial.steps) + 2 <= self._max_steps:
            other = _again(call) if chance() < 0.6 else self._call(self._tool(done), trial)
            if _may_overlap(tool) and _may_overlap(other.tool):
                return Step((call, other))
        if bench.snapshot and tool.undo and tool.callers != "model" and chance() < _UNDO:
            return Step((call,), "undo")
        if bench.snapshot and tool.idempotent and not tool.read_only and chance() < 0.5:
            return Step((call,), "repeat")
        return Step((call,))

    def _tool(self, done: list[Call]) -> Tool:
        names = {call.tool.name for call in done}

        def weight(tool: Tool) -> float:
            if tool.name not in self._needs:
                return 1
            if not self._needs[tool.name] <= names:
                return 0.15
            # A call that needs no other soon has nothing new to show.
            is_stale = tool.name in names and not self._needs[tool.name]
            return (0.5 if tool.read_only else 1) * (0.4 if is_stale else 1)

        tools = [subject.tool for subject in self.subjects]
        return self._random.choices(tools, list(map(weight, tools)))[0]

    def _call(self, tool: Tool, trial: Trial) -> Call:
        random, proven = self._random, self._proven[tool.name]
        subject, offers, chosen = self._bench.subjects[tool.name], _offers(trial), []
        given = random.choice(proven if proven and random.random() < _PROVEN else subject.examples)
        works_alone = frozenset() in subject.answers
        for path, value in scalars(given):
            # Choose a value of the same type, by its name and by how such choices have fared.
            wanted, is_text = _slot(tool.name, "input", path), isinstance(value, str)
            is_picky = not works_alone and (is_text or is_id(path))
            slots = [_GENERATED, *(slot for slot, has_text in offers if has_text == is_text)]
            odds = [self._odds.of(wanted, slot, is_picky=is_picky) for slot in slots]
            if (source := random.choices(slots, odds)[0]) is not _GENERATED:
                changed = with_value(given, path, self._pick(offers[source, is_text], is_text))
                if not subject.input.accepts(trial.filled(changed)):
                    self._odds.add(wanted, source, 0)
                    continue
                given = changed
            chosen.append((wanted, source))
        self._chosen[(call := Call(tool, given)).id] = chosen
        return call

    def _pick(self, by_call: Mapping[int, list[Scalar | Link]], is_text: bool) -> Scalar | Link:
        random, groups = self._random, list(by_call.values())
        # Mostly the latest, so that a sequence stays with one cart.
        offer = random.choice(groups[-1] if random.random() < _LATEST else random.choice(groups))
        if not (is_text and random.random() < _RECASE):
            return offer
        return replace(offer, in_capitals=True) if isinstance(offer, Link) else str(offer).upper()

    def _learn(self, trial: Trial) -> None:
        last = trial.steps[-1].calls[0]
        name, outcome = last.tool.name, trial.outcomes[last.id]
        success, usual = outcome.success, self._bench.subjects[name].answers
        # A refusal in other words than the usual ones has most likely passed the first check.
        is_further = outcome.reached_handler and wording_of(outcome) not in usual
        for wanted, source in self._chosen.get(last.id, ()):
            self._odds.add(wanted, source, 1 if success else 0.2 * is_further)
        if not success:
            return
        *earlier, _ = done = _successes(trial)
        names = {call.tool.name for call in earlier}
        self._needs[name] = self._needs.get(name, names) & names
        self._proven[name].append(outcome.input)
        is_dead_end = last.tool.final or (last.tool.read_only and self._needs[name])
        if is_dead_end or len(done) > self._max_steps - 2:
            return
        # New means after another write, with or without an effect, or with another size of amount.
        previous = next((c.tool.name for c in reversed(earlier) if not c.tool.read_only), None)
        numbers = [n for _, n in scalars(outcome.input) if not isinstance(n, str)]
        size = sum(max(numbers, default=0) >= least for least in _SIZES)
        news = previous, trial.states[-1] != trial.states[-2], size
        known = self._starts[name].get(news)
        if known is None or len(done) <= len(known):
            self._starts[name][news] = in_turn(*done)


def _may_overlap(tool: Tool) -> bool:
    return tool.concurrency != "exclusive" and tool.callers != "model" and not tool.final


def _again(call: Call) -> Call:
    return Call(call.tool, call.arguments)
