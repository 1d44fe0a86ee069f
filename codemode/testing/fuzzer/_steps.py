"""A sequence of calls, whose arguments may name earlier results, and the cell that it prints as."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Literal, NamedTuple, TypeAlias

from codemode import Tool
from codemode._core.tools.values import map_leaves, walk
from codemode.testing.strategies._cells import Code, call_source, member

_MAX_DEPTH = 6
_MAX_ITEMS = 5
_MAX_FIELDS = 50


class Key(NamedTuple):
    """In a path, an object's key at this position, in place of its value."""

    position: int


Path: TypeAlias = tuple[str | int | Key, ...]
Scalar: TypeAlias = str | int | float


@dataclass(frozen=True)
class Call:
    tool: Tool
    arguments: Any
    """They may hold `Link`s."""
    id: int = field(default_factory=count().__next__)


class Step(NamedTuple):
    calls: tuple[Call, ...]
    """Two run at once."""
    then: Literal["repeat", "undo"] | None = None
    """How the claim of its one call is put to the test."""


class Outcome(NamedTuple):
    input: Any
    result: Any
    """The message, if it did not succeed."""
    success: bool
    reached_handler: bool = True


Steps: TypeAlias = Sequence[Step]
Outcomes: TypeAlias = Mapping[int, Outcome]
"""By the id of the call."""


@dataclass(frozen=True)
class Link:
    """Stands for a part of an earlier call's result, which may differ from run to run."""

    call: int
    path: Path
    is_text: bool
    in_capitals: bool = False

    def value(self, outcomes: Outcomes) -> Any:
        """Raise `LookupError` if this run has no such value."""
        outcome = outcomes[self.call]
        value = dict(scalars(outcome.result, keys=True))[self.path]
        if not outcome.success or isinstance(value, str) != self.is_text:
            raise LookupError(self)
        return str(value).upper() if self.in_capitals else value

    def source(self, variable: str) -> Code:
        for part in self.path:
            if isinstance(part, Key):
                variable, part = f"Object.keys({variable})", part.position
            variable += member(part)
        return Code(variable + ".toUpperCase()" * self.in_capitals)


def calls_in(steps: Steps) -> list[Call]:
    return [call for step in steps for call in step.calls]


def in_turn(*calls: Call) -> list[Step]:
    return [Step((call,)) for call in calls]


def filled(arguments: Any, fill: Callable[[Link], Any]) -> Any:
    return map_leaves(arguments, lambda leaf: fill(leaf) if isinstance(leaf, Link) else leaf)


def with_value(whole: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    copy = whole.copy()
    copy[path[0]] = with_value(whole[path[0]], path[1:], value)
    return copy


def scalars(value: Any, path: Path = (), *, keys: bool = False) -> Iterator[tuple[Path, Scalar]]:
    """Yield the strings and numbers near the top of a value. With `keys`, those of its maps too."""
    if type(value) in (str, int, float):
        yield path, value
    elif len(path) < _MAX_DEPTH and isinstance(value, list | tuple):
        for at, item in enumerate(value[:_MAX_ITEMS]):
            yield from scalars(item, (*path, at), keys=keys)
    elif len(path) < _MAX_DEPTH and isinstance(value, dict):
        # JavaScript puts keys such as "7" first, so positions would differ there.
        is_map = keys and len(set(map(type, value.values()))) == 1
        if is_map and not any(isinstance(key, str) and key.isdigit() for key in value):
            for at, key in enumerate(islice(value, _MAX_ITEMS)):
                yield from scalars(key, (*path, Key(at)))
        for key, item in islice(value.items(), _MAX_FIELDS):
            # A key with digits is likely an id, which the next run will not have.
            if isinstance(key, str) and not (keys and re.search(r"\d.*\d", key)):
                yield from scalars(item, (*path, key), keys=keys)


def links_to(call: Call, outcomes: Outcomes) -> Iterator[tuple[Link, Scalar]]:
    if (outcome := outcomes[call.id]).success:
        for path, value in scalars(outcome.result, keys=True):
            yield Link(call.id, path, isinstance(value, str)), value


def together(sources: Sequence[str], how: str = "all") -> str:
    """Write one expression for calls that `call_source` wrote."""
    if len(sources) == 1:
        return sources[0]
    calls = "".join(f"  {source.removeprefix('await ')},\n" for source in sources)
    return f"await Promise.{how}([\n{calls}])"


def cell_of(steps: Steps, outcomes: Outcomes) -> str:
    """Write one cell that makes the calls, with variables for what they pass on."""
    given = [call.arguments for call in calls_in(steps)]
    used = {each.call for each in walk(given) if isinstance(each, Link)}
    names: dict[int, str] = {}
    lines = []

    def written(call: Call) -> str:
        arguments = filled(call.arguments, lambda link: link.source(names[link.call]))
        return call_source(call.tool.name, arguments)

    for step in steps:
        first, succeeded = step.calls[0], all(outcomes[call.id].success for call in step.calls)
        line = together(list(map(written, step.calls)), "all" if succeeded else "allSettled")
        if first.id in used:
            noun = (re.findall("[A-Za-z][a-z]*", first.tool.name) or ["result"])[-1].lower()
            names[first.id] = f"{noun}{len(names) + 1}"
        elif not succeeded and step is not steps[-1]:
            line += ".catch(() => {})"
        if first.tool.callers == "model":
            line = f"/* Only the model may make this call, directly. */ {line}"
        lines.append(f"const {names[first.id]} = {line}" if first.id in used else line)
        if step.then == "repeat":
            lines.append(line)
    ending = " // Then undo this call." if steps[-1].then == "undo" else ""
    return ";\n".join(lines) + ending
