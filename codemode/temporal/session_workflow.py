"""A session's workflows. The order of their commands is a stored format: see messages.py."""

from datetime import timedelta
from itertools import takewhile

from temporalio import workflow

from codemode.temporal.messages import (
    CHANGED,
    DESCRIBE,
    FULL,
    SESSION,
    STORED,
    Options,
    SessionStart,
    Write,
    check_version,
    digest,
    pack_state,
    unpack_state,
)

_IDLE_SECONDS = 30 * 24 * 3600
_MAX_CELLS_LISTED = 100


@workflow.defn(name=SESSION, sandboxed=False)
class SessionWorkflow:
    """What the cells of a session share: stored values, a list of each other, and turns."""

    @workflow.init
    def __init__(self, start: SessionStart) -> None:
        carried = unpack_state(start.carried)
        self._values: dict[str, tuple[str, int]] = carried.get("values", {})  # With its cost.
        self._cells: dict[str, tuple[str, float]] = carried.get("cells", {})  # State and expiry.
        self._turns: dict[str, str] = carried.get("turns", {})  # By cell, in order.
        self._updates = 0

    @workflow.run
    async def run(self, start: SessionStart) -> None:
        check_version(start.version)
        while not workflow.info().is_continue_as_new_suggested():
            seen, expiries = self._updates, [expiry for _, expiry in self._cells.values()]
            seconds = max([_IDLE_SECONDS, *(expiry - workflow.time() for expiry in expiries)])
            try:
                await workflow.wait_condition(lambda n=seen: self._updates != n, timeout=seconds)  # type: ignore[misc]
            except TimeoutError:
                self._values, self._cells = {}, {}  # A closed workflow still answers queries.
                return
        state = {"values": self._values, "cells": self._cells, "turns": self._turns}
        workflow.continue_as_new(SessionStart(pack_state(state)))

    @workflow.update
    def store(self, write: Write) -> str:
        self._updates += 1
        if write.only_if and digest(self.load(write.only_if[0])) != write.only_if[1]:
            return CHANGED
        values = {key: kept for key, kept in (self._values | write.values).items() if kept[0]}
        before, after = (sum(cost for _, cost in each.values()) for each in (self._values, values))
        if after > max(before, write.max_cost):
            return FULL
        self._values = values
        return STORED

    @workflow.update
    def list_cell(self, cell_id: str, state: str, keep_seconds: float) -> None:
        self._updates += 1
        now = workflow.time()
        self._turns.pop(cell_id, None)  # It has paused or ended.
        self._cells.pop(cell_id, None)
        self._cells[cell_id] = state, now + keep_seconds
        ended = [id for id, (state, _) in self._cells.items() if state == "ended"]
        expired = [id for id, (_, expiry) in self._cells.items() if expiry <= now]
        for id in ended[:-_MAX_CELLS_LISTED] + expired:
            self._cells.pop(id, None)

    @workflow.update
    def take_turn(self, cell_id: str, turn: str) -> list[str]:
        """Queue to make calls "shared" or "alone", or leave with "". Give the cells to wait for."""
        self._updates += 1
        if self._turns.get(cell_id) != turn:
            self._turns.pop(cell_id, None)
        if not turn:
            return []
        self._turns.setdefault(cell_id, turn)
        earlier = takewhile(lambda id: id != cell_id, self._turns)
        return [id for id in earlier if "alone" in (turn, self._turns[id])]

    @workflow.query
    def load(self, key: str) -> str:
        return self._values.get(key, ("", 0))[0]

    @workflow.query
    def cells(self, state: str) -> list[tuple[str, float]]:
        """Each with its expiry, in the order in which they came to be in this state."""
        return [(id, expiry) for id, (each, expiry) in self._cells.items() if each == state]


@workflow.defn(name=DESCRIBE, sandboxed=False)
class DescribeWorkflow:
    """Only a worker knows the tools, and only a workflow can ask one."""

    @workflow.run
    async def run(self, options: Options) -> str:
        seconds = timedelta(seconds=60)
        description: str = await workflow.execute_activity(
            DESCRIBE, options, result_type=str, schedule_to_close_timeout=seconds
        )
        return description
