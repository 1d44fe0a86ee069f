"""Times contenders in turns, so that a noisy machine affects them alike."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

Work = Callable[[], Awaitable[Any]]

_PAUSE_SECONDS = 0.005
_SETTLE_SECONDS = 0.05  # Or what one does in the background would count against the next.
_ENOUGH_SAMPLES, _ENOUGH_MILLISECONDS = 3, 8000
_ONCE_IS_ENOUGH = 10_000  # Milliseconds.


async def medians(
    contenders: Sequence[Work], *, expect: Any, rounds: int, in_a_row: int = 1
) -> list[float]:
    """Give each contender's median in milliseconds. The first round is a warm-up.

    One that is very slow sits out the later rounds.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for work, times in zip(contenders, samples, strict=True):
            has_enough = (
                len(times) >= in_a_row + _ENOUGH_SAMPLES or sum(times[:1]) > _ONCE_IS_ENOUGH
            )
            if has_enough and sum(times) > _ENOUGH_MILLISECONDS:
                continue
            await asyncio.sleep(_SETTLE_SECONDS)
            for _ in range(in_a_row):
                await asyncio.sleep(_PAUSE_SECONDS)
                began = time.perf_counter()
                answer = await work()
                times.append((time.perf_counter() - began) * 1000)
                if answer != expect:
                    raise AssertionError(f"Expected {expect!r}, got {answer!r}")
    return [statistics.median(times[in_a_row:] or times) for times in samples]


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
