"""Drives a runtime through any steps, and checks what must hold however they interleave."""

import json
import os
import signal
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import anyio.lowlevel
from plans import Plan
from support import children, eventually, is_running, short

from codemode import Session

_QUIET_SECONDS = 0.004  # Only shapes the schedule: no check depends on it.


@dataclass(eq=False)
class Cell:
    name: str
    session: Session
    plan: Plan
    results: list = field(default_factory=list)
    is_watched: bool = False
    was_terminated: bool = False
    may_have_been_killed: bool = False
    was_dropped: bool = False
    """Its `exec` was cancelled or its session closed, so only events tell of it."""

    @property
    def is_over(self):
        return self.was_dropped or any(result.status != "running" for result in self.results)


@dataclass(eq=False)
class Pending:
    """An `exec`, `wait` or direct call that has not come back."""

    cell: Cell | None
    lines_to_live: int | None = None
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    done: anyio.Event = field(default_factory=anyio.Event)


class Machine:
    def __init__(self, runtime, witness, tasks, strangers, *, slow_listener):
        listener = self._hear_slowly if slow_listener else self._hear
        self.sessions = [runtime.session(on_event=listener) for _ in range(2)]
        self._witness, self._tasks, self._strangers = witness, tasks, strangers
        self._cells, self._pending, self._events = [], [], []
        self._direct = {}
        self._provided = {}  # The provider's version when each call began.
        self.processes = set()

    # Steps.

    async def exec(self, session, plan, patience, cancel_at_line):
        self._cells.append(cell := Cell(f"cell{len(self._cells)}", self.sessions[session], plan))
        source = f"// @exec: {json.dumps({'yield_time_ms': patience * 1000})}\n"
        source += plan.source(cell.name)

        async def run():
            try:
                cell.results.append(await cell.session.exec(source, call_id=cell.name))
            except anyio.get_cancelled_exc_class():
                cell.was_dropped = True
                raise
            finally:
                self._check_unwound(cell)

        self._begin(Pending(cell, cancel_at_line), run)

    async def wait(self, pick, patience, cancel_at_line):
        if cell := _one_of([c for c in self._live() if not c.is_watched], pick):
            self._begin(
                Pending(cell, cancel_at_line), lambda: self._look(cell, yield_seconds=patience)
            )

    async def interrupt(self, pick):
        """Let a cell go on, and cancel each wait for it just as it prints, and perhaps yields."""
        if not (cell := _one_of([c for c in self._live() if not c.is_watched], pick)):
            return
        for _ in cell.plan.batches:
            if cell.is_over or cell.is_watched:
                return
            await self._look(cell, yield_seconds=0)
            if not cell.is_over:
                self._begin(Pending(cell, lines_to_live=1), lambda: self._look(cell))
                for key in self._witness.held.copy():
                    self._witness.release(key)
                await self.pause("settle")

    async def terminate(self, pick):
        if not (cell := _one_of([c for c in self._live() if c.results], pick)):
            return
        for pending in [pending for pending in self._pending if pending.cell is cell]:
            await _cancel(pending)
        if not cell.is_over:
            (other,) = set(self.sessions) - {cell.session}
            refused = await other.wait(cell.results[0].cell_id, terminate=True)
            assert "Unknown cell ID" in refused.error.message
            cell.was_terminated = True
            await self._look(cell, terminate=True)
            assert cell.is_over

    async def cancel(self, pick):
        if pending := _one_of(self._pending, pick):
            await _cancel(pending)

    async def call(self, session, tool):
        self._direct[key := f"direct{len(self._direct)}"] = None

        async def run():
            self._direct[key] = await self.sessions[session].call(tool, {"key": key}, call_id=key)

        self._begin(Pending(None), run)

    async def release(self, pick):
        if key := _one_of(sorted(self._witness.held.copy()), pick):
            self._witness.release(key)

    async def provide(self, version):
        self._witness.version = version

    async def kill(self, whom, pick):
        launchers = sorted(set(children()) - self._strangers)
        workers = [worker for launcher in launchers for worker in children(launcher)]
        self.processes.update(launchers, workers)
        if whom == "one worker":
            workers = [_one_of(workers, pick)] if workers else []
        if whom == "launcher" and not workers:
            return  # It is still starting, and a start that fails is the caller's to hear of.
        victims = launchers if whom == "launcher" else workers
        for pid in victims:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for cell in self._live():
            cell.may_have_been_killed = True
        await eventually(lambda: not any(map(is_running, {*victims, *workers})))

    async def pause(self, pace):
        if pace == "tick":
            await anyio.lowlevel.checkpoint()
        heard = None
        while pace == "settle" and heard != len(self._events):
            heard = len(self._events)
            await anyio.sleep(_QUIET_SECONDS)

    # Endings.

    async def drain(self):
        """Let every cell come to its own end."""
        self._witness.release_all()
        while self._pending:
            await self._pending[0].done.wait()
        for cell in self._live():
            while not cell.is_over:
                await self._look(cell)

    async def walk_away(self):
        """Close the sessions on whatever is running."""
        while self._pending:
            await _cancel(self._pending[0])
        for session in self.sessions:
            await session.aclose()
        for cell in self._live():
            cell.was_dropped = True
            self._check_unwound(cell)

    # Checks.

    def check(self):
        witness, started, ended = self._witness, defaultdict(list), {}
        assert not witness.overlaps, "an exclusive tool did not run alone"
        assert not witness.running, "a handler outlived the runtime"
        assert set(witness.runs.values()) <= {1}, "a call ran twice"
        for event in self._events:
            if event.kind == "call_started":
                started[event.call.input["key"]].append(event.call)
            elif event.kind == "call_ended":
                key = event.call.input["key"]
                assert key not in ended, "a call ended twice"
                ended[key] = event.call
        assert set(witness.runs) <= set(started) <= set(ended), "a call was forgotten"
        assert all(len(calls) == 1 for calls in started.values()), "a call started twice"
        for key, call in ended.items():
            self._check_record(key, call)
        for key, call in self._direct.items():
            assert call is None or call == ended[key]
        for cell in self._cells:
            self._check_cell(cell, ended)

    def _check_record(self, key, call):
        has_run, version = key in self._witness.runs, self._provided.get(key)
        if call.status == "not_started":
            assert not has_run, f"{call} did run"
        elif call.name == "strict" or (call.name == "provided" and version is None):
            assert (call.status, has_run) == ("failed", False), f"{call} was not refused"
        elif call.status == "cancelled":
            assert call.name != "uncancellable", f"{call} was not waited for"
            assert has_run or call.name == "alone_in_thread", f"{call} never ran"
        else:
            expected = {
                "fail": ("failed", key),
                "panic": ("aborted", "aborted"),
                "provided": ("ok", f"{key}{version}"),
            }
            assert key in self._witness.finished, f"{call} never finished"
            assert (call.status, call.output) == expected.get(call.name, ("ok", key))

    def _check_cell(self, cell, ended):
        planned = cell.plan.calls(cell.name)
        made = [(ended[key], batch) for _, key, batch in planned if key in ended]
        assert [(short(call.id), call.name) for call, _ in made] == [
            (f"{cell.name}/code-{number}", tool)
            for number, (tool, _, _) in enumerate(planned[: len(made)], 1)
        ]
        heard = [e.text for e in self._events if e.kind == "output" and e.call_id == cell.name]
        lines = [line for result in cell.results for line in result.output.splitlines()]
        numbers = [str(number) for number in range(len(cell.plan.batches))]
        assert heard[: len(numbers)] == numbers[: len(heard)], "output is out of order"
        assert all(batch < len(heard) for _, batch in made), "output before a call was lost"
        if cell.was_dropped:
            assert lines == heard[: len(lines)]
            return
        assert lines == heard, "output was lost or doubled"
        recorded = [call for result in cell.results for call in result.calls]
        assert sorted(recorded, key=_number) == [call for call, _ in made], "records differ"

        last = cell.results[-1]
        if last.status == "terminated":
            assert cell.was_terminated, "it ended though nobody ended it"
        elif last.error and last.error.kind == "crash":
            assert cell.may_have_been_killed, last.text
        elif cell.plan.ending == "throw":
            assert last.error and "planned" in last.error.message, last.text
            assert heard == numbers and len(made) == len(planned)
        else:
            assert last.status == "completed", last.text
            assert heard[:-1] == numbers and len(made) == len(planned)
            assert last.value == {
                call.input["key"]: call.output if call.success else None
                for call, batch in made
                if cell.plan.batches[batch].is_awaited
            }

    def _check_unwound(self, cell):
        if cell.is_over:
            running = set(self._witness.running.copy()) - self._witness.in_threads
            assert not [key for key in running if key.startswith(f"{cell.name}.")], "still running"

    # Plumbing.

    def _live(self):
        return [cell for cell in self._cells if not cell.is_over]

    async def _look(self, cell, **options):
        cell.results.append(await cell.session.wait(cell.results[0].cell_id, **options))
        self._check_unwound(cell)

    def _begin(self, pending, work):
        async def run():
            with pending.scope:
                await work()
            if pending.cell:
                pending.cell.is_watched = False
            self._pending.remove(pending)
            pending.done.set()

        if pending.cell:
            pending.cell.is_watched = True
        self._pending.append(pending)
        self._tasks.start_soon(run)

    def _hear(self, event):
        self._events.append(event)
        if event.kind == "call_started":
            self._provided[event.call.input["key"]] = self._witness.version
        for pending in self._pending if event.kind == "output" else ():
            if pending.lines_to_live and pending.cell.name == event.call_id:
                pending.lines_to_live -= 1
                if not pending.lines_to_live:
                    pending.scope.cancel()

    async def _hear_slowly(self, event):
        await anyio.lowlevel.checkpoint()
        self._hear(event)


async def _cancel(pending):
    pending.scope.cancel()
    await pending.done.wait()


def _one_of(choices, pick):
    return choices[pick % len(choices)] if choices else None


def _number(call):
    return int(call.id.rpartition("-")[2])
