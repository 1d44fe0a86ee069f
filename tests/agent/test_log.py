"""`Session.log` on its own."""

import anyio
import pytest

from codemode import Runtime, StorageError

pytestmark = pytest.mark.anyio


async def test_entries_outlast_the_runtime_and_stay_apart(database_url):
    entries = [{"a": [1, None]}, "#1 \0\n\ud800", 2**70]
    async with Runtime(storage=database_url) as runtime:
        for entry in entries:
            async with runtime.session("chat").log("mine") as log:
                await log.append(entry)
    async with Runtime(storage=database_url) as runtime:
        session = runtime.session("chat")
        assert await session.log("mine").read() == entries
        assert await session.log("mine").read(start=1) == entries[1:]
        assert await session.log("other").read() == []
        assert await runtime.session("other").log("mine").read() == []


async def test_a_claim_keeps_others_out_from_its_start_to_its_end(database_url):
    async with Runtime(storage=database_url) as here, Runtime(storage=database_url) as there:
        async with here.session("chat").log("mine") as log:
            for runtime in here, there:
                with pytest.raises(RuntimeError, match="is in use"):
                    await runtime.session("chat").log("mine").__aenter__()
            await log.append(1)
            assert await there.session("chat").log("mine").read() == [1]
        async with there.session("chat").log("mine") as theirs:
            await theirs.append(2)
        assert await log.read() == [1, 2]


async def test_appends_at_once_are_all_kept(sqlite_url):
    async with Runtime(storage=sqlite_url) as runtime:
        async with runtime.session("chat").log("mine") as log, anyio.create_task_group() as group:
            for number in range(10):
                group.start_soon(log.append, number)
        assert sorted(await runtime.session("chat").log("mine").read()) == list(range(10))


async def test_a_mistake_is_named_and_saves_nothing():
    async with Runtime() as runtime:
        session = runtime.session("chat")
        with pytest.raises(TypeError, match="name is a string"):
            session.log(None)
        with pytest.raises(RuntimeError, match="Claim the log first"):
            await session.log("mine").append(1)
        async with session.log("mine") as log:
            with pytest.raises(TypeError, match="not JSON serializable"):
                await log.append(1, object())
            assert await log.read() == []
            await session.delete()
            with pytest.raises(StorageError, match="was deleted"):
                await log.append(1)
        assert await log.read() == []
