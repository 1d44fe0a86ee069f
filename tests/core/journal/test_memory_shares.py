"""Sessions share the cap of memory storage fairly."""

import random
import time
from contextlib import suppress
from itertools import count

import pytest
from databases import append

from codemode._core.storage import memory
from codemode._core.storage.base import StorageFull

pytestmark = pytest.mark.anyio

CAP = 4 << 20


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def storage(monkeypatch):
    monkeypatch.setattr(memory, "MAX_TOTAL_BYTES", CAP)
    return memory.MemoryStorage()


async def store(storage, session, key, value):
    await storage.store_all(session, {key: value}, max_bytes=1 << 40)


async def fill(storage, session, state):
    """Write ever smaller logs, or values, until nothing more fits. Give the bytes written."""
    names, total = map(str, count()), 0
    for size in CAP // 8, CAP // 64, 4096, 1:
        with suppress(StorageFull):
            for name in names:
                if state:
                    await append(storage, 0, "x" * size, name=name, state=state, session=session)
                else:
                    await store(storage, session, name, b"x" * size)
                total += size
    return total


@pytest.mark.parametrize("state", ["paused", "interrupted", "held", None])
async def test_the_greedy_session_is_refused_and_the_quiet_ones_lose_nothing(storage, state):
    await store(storage, "values", "cart", b"1")
    await append(storage, 0, "question", state="paused", session="asked")
    assert await fill(storage, "greedy", state) > 0.9 * CAP
    with pytest.raises(StorageFull, match=r"store\(key, undefined\)"):
        await store(storage, "greedy", "more", b"x" * 4096)
    await store(storage, "late", "cart", b"2")
    assert await append(storage, 0, "question", state="paused", session="late")
    assert [await storage.load(id, "cart") for id in ("values", "late")] == [b"1", b"2"]
    assert await storage.names("asked", "paused") == ["log"]


async def test_a_full_session_can_answer_an_approval_end_its_cell_and_go_on(storage):
    await fill(storage, "s", "paused")
    assert await append(storage, 1, "denied", name="0", state="running")
    assert await append(storage, 2, "result", name="0", state="ended")
    assert (await storage.read("s", "0", 1)).entries == ["denied", "result"]
    assert await append(storage, 1, "x" * 2 * CAP, name="1", state="ended")
    assert await append(storage, 0, "x" * (CAP // 8), state="paused")


async def test_ended_journals_make_room_and_values_never_do(storage):
    await store(storage, "quiet", "cart", b"1")
    for name in map(str, range(20)):
        assert await append(storage, 0, "x" * (CAP // 4), name=name, state="paused")
        assert await append(storage, 1, "result", name=name, state="ended")
    with pytest.raises(StorageFull):
        await store(storage, "s", "too large", b"x" * CAP)
    assert await storage.load("quiet", "cart") == b"1"


async def test_many_small_sessions_are_refused_at_the_cap_and_none_loses_a_value(storage):
    with pytest.raises(StorageFull):
        for last in count():
            await store(storage, str(last), "cart", b"x" * 3000)
    assert last > 0.6 * CAP / 3000
    assert all([await storage.has_values(str(id)) for id in range(last)])


async def test_approvals_that_have_expired_give_their_room_back(storage, monkeypatch):
    written = await fill(storage, "gone", "paused")
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert await fill(storage, "s", "paused") >= 0.99 * written


async def test_whatever_sessions_do_approvals_stay_and_all_room_comes_back(storage):
    choose, pending = random.Random(0).choice, set()
    for _ in range(1000):
        session, name, size = choose("abcdef"), choose("xyz"), choose([0, 1, 50_000, CAP // 5])
        state = choose(["running", "paused", "ended", "free", None])
        log = await storage.read(session, name)
        with suppress(StorageFull):
            if state is None:
                await store(storage, session, name, b"x" * size)
            elif await append(
                storage, len(log.entries) if log else 0, "x" * size,
                name=name, state=state, session=session,
            ):  # fmt: skip
                (pending.add if state == "paused" else pending.discard)((session, name))
        assert pending == {(s, n) for s in "abcdef" for n in await storage.names(s, "paused")}
    for session in "abcdef":
        await storage.delete(session)
    assert await fill(storage, "s", "paused") > 0.9 * CAP
