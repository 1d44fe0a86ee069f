"""Brings a new worker to where a cell left off, running nothing on the way."""

import json
from collections import deque
from collections.abc import Iterator

from codemode.catalog.catalog import Catalog
from codemode.dispatch.dispatcher import Dispatch
from codemode.durable.results import fill_in
from codemode.durable.state import JournalState
from codemode.durable.writer import State
from codemode.report.render import preview
from codemode.sandbox.protocol import Call, Reject, Resolve
from codemode.tools import values


class Diverged(Exception):
    def __init__(self, difference: str) -> None:
        super().__init__(f"The replay diverged from the journal: {difference}. Nothing was run.")


class Replay:
    def __init__(self, past: JournalState, catalog: Catalog, state_before: State) -> None:
        self.state_before = state_before
        """What the cell goes back to if the replay fails."""
        self.past = past
        self.answers = deque(past.answers)
        self.stores_left = past.stores
        self.has_caught_up = False
        self._catalog = catalog
        self._asked = {asked.call: asked for asked in past.asked.values()}

    def trace(self) -> str:
        return json.dumps([len(self.past.ended), self.past.clock_reads, self.past.timers])

    def results(self) -> Iterator[Resolve | Reject]:
        for ended in self.past.ended.values():
            if ended.status == "ok":
                yield Resolve(ended.call, ended.value)
            else:
                yield Reject(ended.call, ended.message, ended.value)

    def recognises(self, call: Call) -> bool:
        """Whether the journal has this call. It must then be the same call."""
        if call.call > len(self.past.issued):
            return False
        before = self.past.issued[call.call - 1]
        if before.name != call.name or not _is_same(before.input, call.value):
            was, now = _shown(*before), _shown(call.name, call.value)
            raise Diverged(f"call {call.call} was {was}, and is now {now}")
        return True

    def catch_up(self, calls_made: int) -> None:
        if calls_made < len(self.past.issued):
            missing = _shown(*self.past.issued[calls_made])
            raise Diverged(f"call {calls_made + 1} was {missing}, and is now not made")
        self.has_caught_up = True

    def check_failure(self, calls_made: int, message: str) -> None:
        """A cell may have been about to fail when its host died, but not one that paused."""
        if self.state_before == "paused" or calls_made < len(self.past.issued):
            raise Diverged(f"the cell now fails after {calls_made} calls ({message[:200]})")
        self.has_caught_up = True

    def restore(self, number: int, dispatch: Dispatch) -> bool:
        """Fill in the record of a call that had ended, and say whether it had."""
        if (ended := self.past.ended.get(number)) is None:
            return False
        fill_in(dispatch.call, ended)
        dispatch.reply = ended.value
        return True

    def prepare(self, number: int, dispatch: Dispatch) -> None:
        """Tell a call that had not ended what is known of it."""
        past, asked = self.past, self._asked.get(number)
        if number in past.started:
            dispatch.may_have_run = True
            tool = self._catalog.find(asked.tool if asked else dispatch.call.name)
            if not (tool and tool.idempotent):
                dispatch.foregone = "unknown"
        if asked is None:
            return
        approval = past.approval(asked)
        if past.begun.is_direct:
            dispatch.call.input = approval.input
        if approval.id in past.decided:
            dispatch.decided, dispatch.denial = approval, past.denials.get(approval.id)
        else:
            dispatch.call.approval, dispatch.foregone = approval, "paused"


def _is_same(recorded: bytes, wire: bytes) -> bool:
    """A journal that has been through a file may spell the same JSON otherwise."""
    return recorded == wire or _respelt(recorded) == _respelt(wire)


def _respelt(wire: bytes) -> str:
    return repr(json.loads(wire or "{}", parse_int=float))


def _shown(name: str, wire: bytes) -> str:
    return f"{values.well_formed(name)}({preview(values.decode(wire)) if wire else ''})"
