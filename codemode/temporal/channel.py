"""The connection between a running cell and its workflow.

The cell's journal, its calls and its results all go down one ordered stream. So a write to the
journal need not be waited for: whatever could depend on it arrives after it. One exchange with the
workflow then serves a whole call.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
from temporalio.client import WorkflowHandle, WorkflowUpdateFailedError, WorkflowUpdateStage

from codemode import StorageError
from codemode._core.interface import Ended, NotWritten, parse
from codemode.temporal.messages import BATCH_CHARACTERS, Exchange, Inbound, packed
from codemode.temporal.rpc import NotFound, with_retries

# After an outcome, the cell usually posts more. Polling at once would waste an exchange.
_QUIET_SECONDS, _BUSY_SECONDS = 0.1, 0.005


class Replaced(StorageError):
    """The workflow has given the cell to another host, continued as new, or closed."""


class Channel:
    """Sends what was posted in updates, each of which also waits for outcomes and requests."""

    def __init__(self, handle: WorkflowHandle[Any, Any], epoch: int) -> None:
        self._handle, self._epoch = handle, epoch
        self._outbox: deque[list[str]] = deque()
        self._posted = self._accepted = 0
        self._awaited: dict[str, anyio.Event] = {}
        self._outcomes: dict[str, str] = {}
        self._requests: set[str] = set()
        self._wanted, self._progress = anyio.Event(), anyio.Event()
        self._dependents: set[anyio.CancelScope] = set()
        self._querying = anyio.Lock()
        self.is_closed = False

    @contextmanager
    def while_open(self) -> Iterator[None]:
        """For a request to another workflow. If this worker is stopping, none may ever answer."""
        with anyio.CancelScope() as scope:
            self._dependents.add(scope)
            if self.is_closed:
                scope.cancel()
            try:
                yield
            finally:
                self._dependents.remove(scope)
        if scope.cancelled_caught:
            raise Replaced

    def close(self) -> None:
        self.is_closed = True
        self._progress.set()
        for scope in self._dependents:
            scope.cancel()

    def commit(self, lines: Sequence[str], state: str) -> None:
        """Add to the journal. The workflow then drops the outcomes of the calls that have ended."""
        text = "".join(f"{line}\n" for line in lines)
        for start in range(0, len(text), BATCH_CHARACTERS):
            self._post("packed", packed(text[start : start + BATCH_CHARACTERS]))
        ended = [each.call for each in parse(lines, "this cell") if isinstance(each, Ended)]
        keys = (key_of(number, is_decided) for number in ended for is_decided in (False, True))
        self._post("commit", state, *keys)

    def respond(self, request_id: str, result: str) -> None:
        self._post("response", request_id, result)

    async def flush(self) -> None:
        """Return once all that was posted is in the workflow's history."""
        posted = self._posted
        while self._accepted < posted and not self.is_closed:
            self._wanted.set()
            await self._progress.wait()
        if self.is_closed:
            raise NotWritten("Another host has taken the cell.")

    async def outcome(self, key: str, *order: str) -> str:
        """The workflow runs a call once for each key, however many hosts ask."""
        self._post("call", key, *order)
        self._awaited[key] = anyio.Event()
        self._wanted.set()
        try:
            await self._awaited[key].wait()
            return self._outcomes[key]
        finally:
            self._outcomes.pop(key, None)
            self._awaited.pop(key)

    async def run(self, requests: Mapping[str, str], serve: Callable[[str, str], None]) -> None:
        """Exchange messages until cancelled or `Replaced`. Each request is served once."""
        try:
            async with anyio.create_task_group() as listening:
                await self._take(Inbound(requests=dict(requests)), serve)
                number = 0
                with anyio.move_on_after(_QUIET_SECONDS):
                    await self._wanted.wait()
                while True:
                    number += 1
                    self._wanted = anyio.Event()
                    result, count = await self._send(number)
                    listening.start_soon(self._listen, result, self._wanted, serve)
                    await anyio.lowlevel.checkpoint()  # A refusal shows only in the result.
                    self._accepted += count
                    self._progress.set()
                    self._progress = anyio.Event()
                    await self._wanted.wait()
        except* (NotFound, WorkflowUpdateFailedError) as closed:
            raise Replaced from closed
        finally:
            self.close()

    def _post(self, *message: str) -> None:
        """It goes with the next exchange, whenever that is."""
        self._outbox.append(list(message))
        self._posted += 1

    async def _send(self, number: int) -> tuple[Callable[[], Awaitable[Inbound]], int]:
        """Give a way to the exchange's result, and how many messages it took."""
        messages: list[list[str]] = []
        size = 0
        while self._outbox:
            if (size := size + sum(map(len, self._outbox[0]))) > BATCH_CHARACTERS and messages:
                self._wanted.set()
                break
            messages.append(self._outbox.popleft())
        awaited = [key for key in self._awaited if key not in self._outcomes]
        update = await with_retries(
            partial(
                self._handle.start_update,
                "exchange",
                Exchange(self._epoch, messages, awaited, sorted(self._requests)),
                id=f"exchange-{self._epoch}-{number}",
                result_type=Inbound,
                wait_for_stage=WorkflowUpdateStage.ACCEPTED,
            )
        )
        return update.result, len(messages)

    async def _listen(
        self,
        result: Callable[[], Awaitable[Inbound]],
        wanted: anyio.Event,
        serve: Callable[[str, str], None],
    ) -> None:
        await self._take(await with_retries(result), serve)
        is_busy = len(self._awaited) > len(self._outcomes)
        await anyio.sleep(_BUSY_SECONDS if is_busy else _QUIET_SECONDS)
        wanted.set()

    async def _take(self, inbound: Inbound, serve: Callable[[str, str], None]) -> None:
        if inbound.is_replaced:
            raise Replaced
        for id in inbound.requests.keys() - self._requests:
            self._requests.add(id)
            serve(id, inbound.requests[id])
        known = self._outcomes.keys()
        self._note({key: text for key, text in inbound.outcomes.items() if key not in known})
        if "" in inbound.outcomes.values():
            async with self._querying:  # A server holds only one query for a busy workflow.
                while long := [key for key, text in self._outcomes.items() if not text]:
                    self._note(await with_retries(partial(self._handle.query, "outcomes", long)))

    def _note(self, outcomes: Mapping[str, str]) -> None:
        for key, text in outcomes.items():
            if key in self._awaited:
                self._outcomes[key] = text
                if text:
                    self._awaited[key].set()


def key_of(call_number: int, is_decided: bool) -> str:
    """A call that needs approval is two activities: one that asks, and one after the decision."""
    return f"{call_number} decided" if is_decided else str(call_number)
