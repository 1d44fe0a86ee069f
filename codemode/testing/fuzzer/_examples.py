"""Has Hypothesis draw a tool's arguments, from a seed and from nothing else."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Any

import hypothesis
from hypothesis import strategies as st

_MAX_MISSES = 100
_BYTES_PER_ATTEMPT, _MAX_BYTES = 32, 4096
_SIMPLEST = bytes(4096)


def examples_of(inputs: st.SearchStrategy[Any], seed: int) -> Iterator[Any]:
    """Yield different values, the simplest first, until there seem to be no more.

    A run of `@given` would mix in constants from whatever modules are imported, and has no setting
    for that. So it gets bytes of ours. Once the random ones run out, zeros end the value simply.
    """
    drawn: dict[str, Any] = {}

    @hypothesis.settings(database=None, verbosity=hypothesis.Verbosity.quiet)
    @hypothesis.given(inputs)
    def keep(value: Any) -> None:
        drawn[repr(value)] = value

    draw = keep.hypothesis.fuzz_one_input  # type: ignore[attr-defined]
    chance, last_new = random.Random(seed), 0
    for attempt in count():
        known = len(drawn)
        draw(chance.randbytes(min(attempt * _BYTES_PER_ATTEMPT, _MAX_BYTES)) + _SIMPLEST)
        if len(drawn) > known:
            last_new = attempt
            yield next(reversed(drawn.values()))
        elif attempt - last_new > _MAX_MISSES:
            return
