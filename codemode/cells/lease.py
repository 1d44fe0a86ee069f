"""A cell's hold on one of `max_live_cells`, and on a worker."""

import signal

from codemode.cells.result import CellError
from codemode.dispatch.admission import FairSemaphore, Ticket, current_ticket
from codemode.sandbox.host.pool import Worker, WorkerPool, describe_exit
from codemode.sandbox.protocol import HostMessage, Start


class WorkerLease:
    def __init__(
        self, pool: WorkerPool, slots: FairSemaphore, session_id: str, start: Start
    ) -> None:
        self._pool, self._slots, self._start = pool, slots, start
        self._ticket = Ticket(session_id)
        self._has_slot = False
        self._used: list[Worker] = []
        self._listening: Worker | None = None  # The worker, until it is killed.
        self.worker: Worker | None = None

    def start_if_free(self) -> None:
        """With no `await`, so that the worker runs while the host sets up the rest of the cell."""
        self._has_slot = self._slots.try_enter(self._ticket)
        if self._has_slot and (worker := self._pool.take_now()):
            self._begin(worker)

    async def take_slot(self) -> bool:
        """False for a cell that a tool started, as all who hold a slot may be waiting for it."""
        if self._has_slot or self._slots.try_enter(self._ticket):
            return True
        if current_ticket.get():
            return False
        await self._slots.enter(self._ticket)
        return True

    async def running_worker(self) -> Worker:
        """One that had a head start can still be replaced, since nothing it said has been read."""
        if self.worker and self.worker.is_doomed():
            await self.release_worker()
        return self.worker or self._begin(await self._pool.take())

    def send(self, message: HostMessage) -> None:
        if self._listening:
            self._listening.send(message)

    async def flushed(self) -> None:
        if self._listening and self._listening.is_congested:
            await self._listening.flushed()

    def kill_worker(self) -> None:
        self._listening = None
        if self.worker:
            self.worker.kill()

    async def release_worker(self) -> int | None:
        """Give its exit code, if it was killed and the launcher can say."""
        self.kill_worker()
        worker, self.worker = self.worker, None
        return await worker.ended() if worker else None

    def leave(self) -> None:
        self._slots.leave(self._ticket)

    def dispose(self) -> None:
        """The tidying that can wait until the cell's result has been handed over."""
        for worker in self._used:
            worker.dispose()

    def cause_of_death(self, exit_code: int | None) -> CellError:
        if exit_code in (-signal.SIGPROF, -signal.SIGXCPU):
            return CellError(
                "timeout",
                f"The cell computed for longer than cpu_seconds ({self._start.cpu_seconds:g}). "
                "Look for a loop that never ends, or do less in one cell.",
            )
        how = describe_exit(exit_code)
        return CellError("crash", f"The cell's worker {how}. The next cell gets a new one.")

    def _begin(self, worker: Worker) -> Worker:
        worker.start(self._start)
        self.worker = self._listening = worker
        self._used.append(worker)
        return worker
