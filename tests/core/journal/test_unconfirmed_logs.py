"""`Session.log` when a write fails, but may have landed."""

from contextlib import suppress

import anyio
import pytest

from codemode import LogInUse, Runtime, StorageError
from codemode._core.storage.base import NotWritten

pytestmark = pytest.mark.anyio


class Faults:
    """Spoils a runtime's next appends, each as the plan says."""

    def __init__(self, runtime):
        self.plan, self.is_down, self._late = [], False, []
        storage = runtime._settings.storage
        self._append, storage.append = storage.append, self._spoil

    async def _spoil(self, *arguments, **options):
        fault = self.plan.pop(0) if self.plan else "refused" if self.is_down else None
        while self._late and not fault:
            await self._late.pop()()
        match fault:
            case None:
                return await self._append(*arguments, **options)
            case "refused":
                raise NotWritten("down")
            case "reply lost":
                await self._append(*arguments, **options)
            case "late":
                self._late.append(lambda: self._append(*arguments, **options))
        raise StorageError("no answer")


UNCONFIRMED = pytest.mark.parametrize("fault", ["reply lost", "request lost", "late"])


@UNCONFIRMED
async def test_one_unconfirmed_write_at_any_step_goes_unnoticed(sqlite_url, fault):
    async with Runtime(storage=sqlite_url) as runtime:
        faults = Faults(runtime)
        for step in range(3):
            faults.plan = [*[None] * step, fault]
            async with runtime.session("s").log(str(step)) as log:
                await log.append(1, 2)
                await log.append(3)
                assert await log.read() == [1, 2, 3]
            assert await runtime.session("s").log(str(step)).read() == [1, 2, 3]


@UNCONFIRMED
@pytest.mark.parametrize(("following", "kept"), [(1, [1]), (2, [1, 2])])
async def test_the_next_append_settles_a_failed_one(sqlite_url, fault, following, kept):
    async with Runtime(storage=sqlite_url) as runtime, runtime.session("s").log("log") as log:
        Faults(runtime).plan = [fault, "refused"]
        with pytest.raises(StorageError) as raised:
            await log.append(1)
        assert not isinstance(raised.value, NotWritten)
        await log.append(following)
        assert await log.read() == await runtime.session("s").log("log").read() == kept


async def test_what_was_surely_not_written_is_not_sent_again(sqlite_url):
    async with Runtime(storage=sqlite_url) as runtime, runtime.session("s").log("log") as log:
        Faults(runtime).plan = ["refused"]
        with pytest.raises(NotWritten):
            await log.append(1)
        await log.append(2)
        assert await log.read() == [2]


@pytest.mark.parametrize("plan", [["reply lost"], [None, "reply lost"], [None, None]])
async def test_a_claim_is_released_once_storage_is_back(sqlite_url, plan):
    async with Runtime(storage=sqlite_url) as here, Runtime(storage=sqlite_url) as there:
        faults = Faults(here)
        faults.plan, faults.is_down = list(plan), True
        with suppress(StorageError):
            async with here.session("s").log("log") as log:
                await log.append(1)
        with pytest.raises(LogInUse):
            await there.session("s").log("log").__aenter__()
        faults.is_down = False
        while True:
            with suppress(LogInUse):
                async with there.session("s").log("log") as log:
                    assert await log.read() == [1] * (len(plan) - 1)
                    return
            await anyio.sleep(0.02)
