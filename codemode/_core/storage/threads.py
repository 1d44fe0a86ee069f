"""Runs a database driver's blocking calls in threads, fairly among sessions, and gives up on them.

A caller that is cancelled or out of time does not wait for its thread. It abandons the attempt,
which interrupts the driver and forbids the commit. The threads are daemons, so that one which is
stuck in the kernel does not keep the interpreter from exiting.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from codemode._core.storage.base import StorageError
from codemode._core.util.tasks import new_signal, threadsafe_caller

_IDLE_SECONDS = 10

T = TypeVar("T")


class Attempt:
    """One try at a transaction, shared by the thread that makes it and whoever waits for it."""

    def __init__(self) -> None:
        self.is_abandoned = False
        self.is_committing = False
        """If it is false once the attempt has failed or been abandoned, nothing can land."""
        self._interrupt: Callable[[], None] | None = None
        self._lock = threading.Lock()

    def abandon(self) -> None:
        with self._lock:
            self.is_abandoned = True
            if self._interrupt:
                self._interrupt()

    @contextmanager
    def interrupted_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """`interrupt` is called from another thread, and must not block."""
        with self._lock:
            self.check()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None

    def begin_commit(self) -> None:
        with self._lock:
            self.check()
            self.is_committing = True

    def check(self) -> None:
        if self.is_abandoned:
            raise StorageError("Storage is closed, or did not answer in time.")


@contextmanager
def attempt_within(seconds: float) -> Iterator[Attempt]:
    """For a thread that no task waits for."""
    attempt = Attempt()
    timer = threading.Timer(seconds, attempt.abandon)
    timer.daemon = True
    timer.start()
    try:
        yield attempt
    finally:
        timer.cancel()


class Job(Future[T]):
    def __init__(self, work: Callable[[Attempt], T]) -> None:
        super().__init__()
        self.attempt = Attempt()
        self._work = work

    def run(self) -> None:
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(self._work(self.attempt))
            except BaseException as error:
                self.set_exception(error)

    def abandon(self) -> None:
        self.attempt.abandon()
        self.cancel()

    async def wait(self, deadline: float) -> bool:
        """Say whether it has run to its end. The deadline is on the event loop's clock."""
        is_done, call_soon = new_signal(), threadsafe_caller()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The event loop has ended.
                call_soon(is_done.set)

        self.add_done_callback(wake)
        with anyio.CancelScope(deadline=deadline):
            await is_done.wait()
        return self.done() and not self.cancelled()


class Threads:
    """Sessions take turns, and none has more than half of the threads, if there are several."""

    def __init__(self, count: int) -> None:
        self._max_threads, self._share = count, (count + 1) // 2
        self._threads = 0
        self._queues = OrderedDict[str, OrderedDict[Job[Any], None]]()  # In the order of turns.
        self._unfinished: set[Job[Any]] = set()
        self._running = Counter[str]()
        self._is_stopped = False
        self._changed = threading.Condition()

    def submit(self, session_id: str, job: Job[Any]) -> None:
        with self._changed:
            if self._threads < min(self._max_threads, len(self._unfinished) + 1):
                self._add_thread()
            self._queues.setdefault(session_id, OrderedDict())[job] = None
            self._unfinished.add(job)
            self._changed.notify()
        job.add_done_callback(partial(self._forget, session_id))

    def stop(self) -> None:
        """Abandon every job. From now on a thread ends as soon as it has nothing to do."""
        with self._changed:
            self._is_stopped = True
            for job in list(self._unfinished):
                job.abandon()
            self._changed.notify_all()

    def _add_thread(self) -> None:
        try:
            threading.Thread(target=self._serve, name="codemode storage", daemon=True).start()
            self._threads += 1
        except RuntimeError as error:
            if not self._threads:
                raise StorageError(f"Storage cannot be used: {error}.") from error

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_stopped or self._whose_turn() is not None, _IDLE_SECONDS
            )
            if (session_id := self._whose_turn()) is None:
                self._threads -= 1
                return False
            queue = self._queues.pop(session_id)
            job, _ = queue.popitem(last=False)
            if queue:
                self._queues[session_id] = queue
            self._running[session_id] += 1
        job.run()
        with self._changed:
            self._running -= Counter([session_id])
        return True

    def _whose_turn(self) -> str | None:
        return next((id for id in self._queues if self._running[id] < self._share), None)

    def _forget(self, session_id: str, job: Any) -> None:
        with self._changed:
            self._unfinished.discard(job)
            if (queue := self._queues.get(session_id)) and job in queue:
                del queue[job]
                if not queue:
                    del self._queues[session_id]
