"""Has Hypothesis draw a tool's arguments, and shrink them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants


class _OutOfTime(BaseException):
    """Hypothesis would take an `Exception` for a failure, and shrink it."""


class _Found(Exception):
    pass


def explore(
    inputs: st.SearchStrategy[Any],
    fails: Callable[[Any], bool],
    *,
    seed: int,
    examples: int,
    is_late: Callable[[], bool],
) -> None:
    """Try the seed's examples until one `fails`, and from then on ever simpler ones."""
    errors: list[Exception] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(st.data())
    def attempt(data: st.DataObject) -> None:
        if is_late():  # Before the draw, which may reject without end.
            raise _OutOfTime
        given = data.draw(inputs)
        try:
            has_failed = fails(given)
        except Exception as error:
            errors.append(error)
            raise _OutOfTime from None
        if has_failed:
            raise _Found

    # To Hypothesis, an example that stops before its draw is a flaky strategy.
    with _without_local_constants(), suppress(_Found, _OutOfTime, Flaky, Unsatisfiable):
        attempt()
    if errors:
        raise errors[0]


class Budget:
    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def is_spent(self) -> bool:
        return time.monotonic() > self._deadline

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._deadline += time.monotonic() - began


@contextmanager
def _without_local_constants() -> Iterator[None]:
    """Hypothesis draws constants from whatever modules are imported, and has no setting for it."""
    with patch.multiple(providers, _get_local_constants=Constants, CONSTANTS_CACHE={}):
        yield
