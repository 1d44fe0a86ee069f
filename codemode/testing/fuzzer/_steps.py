"""A sequence of calls, whose arguments may name earlier results, and the cell that it prints as."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Literal, NamedTuple, TypeAlias

from codemode import Tool
from codemode._core.schema.typescript.printer import IDENTIFIER
from codemode.testing.strategies._cells import Code, call_source, literal

_MAX_DEPTH = 6
_MAX_ITEMS = 5
_MAX_FIELDS = 50
_ids = count()


class Key(NamedTuple):
    """In a path, an object's key at this position, in place of its value."""

    position: int


Path: TypeAlias = tuple[str | int | Key, ...]
Scalar: TypeAlias = str | int | float


class Link(NamedTuple):
    """Where a value in a call's arguments comes from."""

    source: Literal["result", "input", "constant"]
    value: Scalar
    """A constant's value. For the others, what it was when the link was made."""
    call: int = -1
    path: Path = ()
    recase: bool = False


@dataclass(frozen=True)
class Call:
    tool: Tool
    arguments: Any
    links: Mapping[Path, Link] = field(default_factory=dict)
    """They take the place of generated values in `arguments`."""
    id: int = field(default_factory=_ids.__next__)


class Step(NamedTuple):
    calls: tuple[Call, ...]
    """Two run at once."""
    then: Literal["repeat", "undo"] | None = None
    """How the claim of its one call is put to the test."""


Steps: TypeAlias = Sequence[Step]


class Outcome(NamedTuple):
    input: Any
    result: Any
    """The message, if it did not succeed."""
    success: bool
    reached_handler: bool = True


Outcomes: TypeAlias = Mapping[int, Outcome]
"""By the id of the call."""


def calls_in(steps: Steps) -> list[Call]:
    return [call for step in steps for call in step.calls]


def scalars(value: Any, path: Path = (), *, keys: bool = False) -> Iterator[tuple[Path, Scalar]]:
    """The strings and numbers near the top of a value. With `keys`, those of its maps too."""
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


def value_of(link: Link, outcomes: Outcomes) -> Scalar:
    """Raise `LookupError` if this run has no such value."""
    value: Any = link.value
    if link.source != "constant":
        outcome = outcomes[link.call]
        if link.source == "result" and not outcome.success:
            raise LookupError(link)
        value = _at(getattr(outcome, link.source), link.path)
    if isinstance(value, str) and isinstance(link.value, str):
        return value.upper() if link.recase else value
    if type(value) not in (int, float) or isinstance(link.value, str):
        raise LookupError(link)
    return value  # type: ignore[no-any-return]


def arguments_of(call: Call, outcomes: Outcomes) -> Any:
    return _with(call.arguments, {at: value_of(link, outcomes) for at, link in call.links.items()})


def _at(value: Any, path: Path) -> Any:
    for part in path:
        match value, part:
            case dict(), Key(position):
                value = list(value)[position]
            case (dict(), str()) | (list(), int()):
                value = value[part]
            case _:
                raise LookupError(part)
    return value


def _with(arguments: Any, changes: Mapping[Path, Any]) -> Any:
    holder = [copy.deepcopy(arguments)]
    for path, value in changes.items():
        parent = _at(holder, (0, *path)[:-1])
        parent[path[-1] if path else 0] = value
    return holder[0]


def together(sources: Sequence[str], how: str = "all") -> str:
    """One expression for calls that `call_source` wrote."""
    if len(sources) == 1:
        return sources[0]
    calls = "".join(f"  {source.removeprefix('await ')},\n" for source in sources)
    return f"await Promise.{how}([\n{calls}])"


def cell_of(steps: Steps, outcomes: Outcomes) -> str:
    """One cell that makes the calls as they were made, with variables for what they pass on."""
    links = [link for call in calls_in(steps) for link in call.links.values()]
    used = {link.call for link in links if link.source == "result"}
    names: dict[int, str] = {}
    lines = []

    def written(call: Call) -> str:
        passed = {
            path: Code(_expression(names[link.call], link))
            for path, link in call.links.items()
            if link.source == "result"
        }
        return call_source(call.tool.name, _with(outcomes[call.id].input, passed))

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


def _expression(variable: str, link: Link) -> str:
    for part in link.path:
        if isinstance(part, Key):
            variable = f"Object.keys({variable})[{part.position}]"
        elif isinstance(part, str) and IDENTIFIER.fullmatch(part):
            variable += f".{part}"
        else:
            variable += f"[{literal(part)}]"
    return variable + ".toUpperCase()" * link.recase
