"""Snapshots of the state behind the tools, and how two of them differ."""

import dataclasses
import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from enum import Enum
from typing import Any

_ABSENT = object()
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
_short.maxlevel = 3


def frozen(state: Any) -> Any:
    """A copy made of dicts, tuples, frozensets and atoms, which later calls cannot change."""
    if isinstance(state, str | bytes | Enum | type):
        return state
    if isinstance(state, Mapping):
        return {key: frozen(value) for key, value in state.items()}
    if isinstance(state, Set):
        return frozenset(state)
    if dataclasses.is_dataclass(state):
        return {f.name: frozen(getattr(state, f.name)) for f in dataclasses.fields(state)}
    if hasattr(state, "__pydantic_fields__"):
        return frozen(dict(state))
    if isinstance(state, Iterable):
        return tuple(map(frozen, state))
    if getattr(state, "__dict__", None) and not callable(state):
        return frozen({key: value for key, value in vars(state).items() if key[0] != "_"})
    return "NaN" if state != state else state


def atoms(state: Any) -> Iterator[Hashable]:
    if isinstance(state, dict | tuple | frozenset):
        for part in state.items() if isinstance(state, dict) else state:
            yield from atoms(part)
    else:
        yield state


def masked(state: Any, is_kept: Callable[[Hashable], bool]) -> Hashable:
    """What is left to compare when other atoms count as equal.

    The order of a list is left out too, since it may follow those atoms, as in `ORDER BY id`.
    """
    if isinstance(state, dict):
        pairs = ((masked(key, is_kept), masked(value, is_kept)) for key, value in state.items())
        return dict, frozenset(Counter(pairs).items())
    if isinstance(state, tuple | frozenset):
        return tuple, frozenset(Counter(masked(part, is_kept) for part in state).items())
    return state if is_kept(state) else _ABSENT


def difference(one: Any, other: Any, view: Callable[[Any], Any]) -> tuple[str, str, str]:
    """The first place where two states differ under the `view`, and what each has there."""
    path = "snapshot()"
    while type(one) is type(other) and isinstance(one, dict | tuple):
        left, right = (s if isinstance(s, dict) else dict(enumerate(s)) for s in (one, other))
        gone, new = [k for k in left if k not in right], [k for k in right if k not in left]
        # Keys that take each other's place are fresh ids for the same things.
        partners = {key: key for key in left | right} | dict(zip(gone, new, strict=False))
        pairs = ((k, left.get(k, _ABSENT), right.get(partners[k], _ABSENT)) for k in partners)
        unlike = (p for p in pairs if p[0] not in new[: len(gone)] and _differ(*p[1:], view))
        if (found := next(unlike, None)) is None:
            break
        key, one, other = found
        path += f"[{_short.repr(key)}]"
    return path, _shown(one), _shown(other)


def _differ(one: Any, other: Any, view: Callable[[Any], Any]) -> bool:
    return one is _ABSENT or other is _ABSENT or bool(view(one) != view(other))


def _shown(state: Any) -> str:
    return "nothing" if state is _ABSENT else _short.repr(state)
