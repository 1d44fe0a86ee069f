"""Makes the same calls directly and from a cell, and gives the effects of each."""

import asyncio
import inspect
import json
from dataclasses import dataclass, field

ONE = [[1]]
THEN = [[0], [1]]
"""A call that goes wrong, and then one that does not."""
MANY = [[1, 2, 3, 4]]
IN_TURN = [[1], [2], [3], [4]]


@dataclass
class Effects:
    sent: list = field(default_factory=list)
    peak: int = 0
    ending: str = "done"
    """Or "approval", or the name of the error that ended the run."""
    notes: list = field(default_factory=list)
    """What hooks and the like have seen."""
    failure: Exception = field(default_factory=lambda: RuntimeError("down"), compare=False)
    width: int = field(default=1, compare=False)
    """Calls are held until this many have overlapped."""
    is_full: asyncio.Event = field(default_factory=asyncio.Event, compare=False, repr=False)
    running: int = field(default=0, compare=False)

    async def send(self, n):
        """0 fails, and -1 hangs."""
        if n == 0:
            raise self.failure
        if n == -1:
            await asyncio.Event().wait()
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            if self.running >= self.width:
                self.is_full.set()
            await asyncio.wait_for(self.is_full.wait(), 10)
            await asyncio.sleep(0.005)  # A call too many has time to start.
        finally:
            self.running -= 1
        self.sent = sorted([*self.sent, n])
        return n


def as_cell(steps, name="send"):
    """Each step is one `Promise.allSettled`, so the cell carries on past whatever it can catch."""
    calls = f"await Promise.allSettled(step.map(n => tools.{name}({{n}})))"
    return f"for (const step of {json.dumps(steps)}) {calls}"


async def compare(run, steps, *, sent=(), peak=None, ending="done", notes=(), settings):
    """`run(responses, effects, in_cell, **settings(effects))` gives the run's ending."""
    expected = Effects(list(sent), min(len(sent), 1) if peak is None else peak, ending, list(notes))
    for in_cell in False, True:
        effects = Effects(width=expected.peak)
        direct = [[("send", {"n": n}) for n in step] for step in steps]
        responses = [[("exec", {"code": as_cell(steps)})]] if in_cell else direct
        try:
            effects.ending = await run(responses, effects, in_cell, **settings(effects))
        except Exception as error:
            effects.ending = type(error).__name__
        assert effects == expected, "in a cell" if in_cell else "directly"


def case(covers, settings, steps=ONE, **expected):
    """`covers` names the SDK's settings that it is about."""
    return covers, settings, steps, expected


def unaccounted(cases, others, *sources):
    """The settings of these functions that neither a case nor the text `others` names."""
    known = {name for covers, *_ in cases for name in covers.split()} | set(others.split())
    lists = (inspect.signature(each).parameters if callable(each) else each for each in sources)
    return sorted({name for names in lists for name in names} - known - {"self"})
