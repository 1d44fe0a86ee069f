"""Sessions share the cap of memory storage fairly."""

import gc
import random
import time
import tracemalloc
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
    assert await fill(storage, "greedy", state) > 0.95 * CAP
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
    assert await storage.read("s", "1") is None
    assert await append(storage, 0, "x" * (CAP // 8), state="paused")


async def test_ended_journals_make_room_first_and_the_writers_own_before_others(storage):
    await store(storage, "quiet", "cart", b"1")
    await append(storage, 0, "result", state="ended", session="quiet")
    for name in map(str, range(20)):
        assert await append(storage, 0, "x" * (CAP // 4), name=name, state="paused")
        assert await append(storage, 1, "result", name=name, state="ended")
    with pytest.raises(StorageFull):
        await store(storage, "s", "too large", b"x" * CAP)
    assert await storage.names("s", "ended") == ["17", "18", "19"]
    assert await storage.names("quiet", "ended") == ["log"]
    await fill(storage, "s", "paused")
    assert await storage.names("quiet", "ended") == []
    assert await storage.load("quiet", "cart") == b"1"


async def test_among_many_small_sessions_the_longest_idle_go_but_no_approval(storage):
    await append(storage, 0, "question", state="paused")
    await store(storage, "s", "cart", b"1")
    for id in map(str, range(2000)):
        await store(storage, id, "cart", b"1")
    assert [await storage.has_values(id) for id in ("s", "0", "1999")] == [True, False, True]
    assert await storage.names("s", "paused") == ["log"]


async def test_a_larger_session_takes_the_room_of_those_idle_for_an_hour(storage, monkeypatch):
    for id in map(str, range(2000)):
        await store(storage, id, "cart", b"1")
    with pytest.raises(StorageFull):
        await store(storage, "s", "report", b"x" * 100_000)
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    await store(storage, "s", "report", b"x" * 100_000)
    assert await storage.has_values("1999")


async def test_approvals_that_have_expired_give_their_room_back(storage, monkeypatch):
    written = await fill(storage, "gone", "paused")
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert await fill(storage, "s", "paused") >= 0.99 * written


async def tiny_values(storage, n):
    await store(storage, "s", f"é{n}", b"%d" % n)


async def tiny_sessions(storage, n):
    await append(storage, 0, str(n), session=f"{n:0500}", state=["paused", "ended"][n % 2])


async def wide_text(storage, n):
    await append(storage, n, f"😀{n:0999}", state="held")


async def emptied_tables(storage, n):
    for value in b"1", b"":
        for key in range(1, 50 if n < 100 else 1):
            await store(storage, str(n), str(key), value)
        await append(storage, 0, str(n), session=str(n), state="paused")


@pytest.mark.parametrize("write", [tiny_values, tiny_sessions, wide_text, emptied_tables])
async def test_the_cap_is_in_real_bytes(storage, write):
    gc.collect()
    tracemalloc.start()
    try:
        with pytest.raises(StorageFull):
            for n in count():
                await write(storage, n)
        assert CAP / 8 < tracemalloc.get_traced_memory()[0] <= CAP
    finally:
        tracemalloc.stop()


async def test_whatever_sessions_do_approvals_stay_and_all_room_comes_back(storage):
    choose, pending = random.Random(0).choice, set()
    for _ in range(5000):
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
        assert storage._size <= CAP
        assert pending == {(s, n) for s in "abcdef" for n in await storage.names(s, "paused")}
    for session in "abcdef":
        await storage.delete(session)
    assert (storage._size, storage._ended_size) == (0, 0)
