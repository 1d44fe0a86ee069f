"""What every storage must do, and what the durable ones must do besides."""

import sqlite3
import stat
from contextlib import asynccontextmanager, closing

import anyio
import pytest

from codemode import Runtime, StorageError
from codemode.storage import schema, sql, storage_at
from codemode.storage.base import StoreFull

pytestmark = pytest.mark.anyio

ODD = "a'; --\0\ud83d" + "é" * 5000


@asynccontextmanager
async def opened(url):
    storage = storage_at(url)
    await storage.start()
    try:
        yield storage
    finally:
        await storage.aclose()


@pytest.fixture(params=[None, "sqlite_url", "postgres_url"])
def url(request):
    return request.param and request.getfixturevalue(request.param)


async def append(storage, position, *entries, name="log", state="running", keep=60):
    return await storage.append("s", name, position, entries, state=state, keep_seconds=keep)


async def test_values_are_kept_apart_replaced_and_deleted(url):
    async with opened(url) as storage:
        for session, key, value in ("s", "k", b"1"), ("s", "k", b"2"), (ODD, ODD, b"\0\xff"):
            await storage.store(session, key, value, max_bytes=10_000)
        assert [await storage.load(*at) for at in [("s", "k"), (ODD, ODD), (ODD, "k")]] == [
            b"2",
            b"\0\xff",
            b"",
        ]
        await storage.store("s", "k", b"", max_bytes=1)
        assert await storage.load("s", "k") == b""


async def test_a_write_past_the_budget_changes_nothing(url):
    async with opened(url) as storage:
        for _ in range(3):
            await storage.store("s", "k", b"x" * 35, max_bytes=100)
        with pytest.raises(StoreFull):
            await storage.store("s", "k", b"y" * 36, max_bytes=100)
        assert await storage.load("s", "k") == b"x" * 35


@pytest.mark.parametrize("position", [0, 1])
async def test_of_several_writers_at_one_position_one_wins(url, position):
    winners = []

    async def race(entry):
        if await append(storage, position, entry, state=entry):
            winners.append(entry)

    async with opened(url) as storage:
        if position:
            await append(storage, 0, "first")
        async with anyio.create_task_group() as group:
            for entry in "abcdef":
                group.start_soon(race, entry)
        assert not await append(storage, 5, "gap")
        assert await storage.read("s", "log", position) == (winners, winners[0], "us")
    assert len(winners) == 1


async def test_logs_are_listed_by_state_expire_and_are_deleted(url):
    async with opened(url) as storage:
        for name, state, keep in (
            ("b", "paused", 60),
            ("a", "paused", 60),
            ("old", "paused", -1),
            ("c", "ended", 60),
        ):
            await append(storage, 0, "{}", name=name, state=state, keep=keep)
        await storage.store("s", "k", b"1", max_bytes=100)
        assert (await storage.names("s", "paused"), await storage.names("t", "paused")) == (
            ["b", "a"],
            [],
        )
        assert await storage.read("s", "old") is None
        assert not await append(storage, 1, "{}", name="old")
        assert await append(storage, 0, "{}", name="old")
        await storage.delete("s")
        assert (await storage.read("s", "a"), await storage.load("s", "k")) == (None, b"")
        assert await append(storage, 0, "{}", name="a")


async def test_a_writer_is_alive_until_it_closes(database_url):
    async with opened(database_url) as reader:
        async with opened(database_url) as writer:
            await append(writer, 0, "entry")
            assert await reader.read("s", "log") == (["entry"], "running", "alive")
        assert await reader.read("s", "log") == (["entry"], "running", "gone")


async def test_replicas_may_create_the_tables_at_once(database_url):
    async def replica(n):
        async with opened(database_url) as storage:
            await append(storage, 0, "{}", name=str(n))

    async with anyio.create_task_group() as group:
        for n in range(4):
            group.start_soon(replica, n)
    async with opened(database_url) as storage:
        assert sorted(await storage.names("s", "running")) == list("0123")


async def test_an_older_database_is_migrated_and_a_newer_one_refused(database_url, monkeypatch):
    async with opened(database_url) as storage:
        await storage.store("s", "k", b"1", max_bytes=100)
    with monkeypatch.context() as later:
        step = ["UPDATE codemode_values SET value = key"]
        later.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, step])
        async with opened(database_url) as storage:
            assert await storage.load("s", "k") == b"k"
    with pytest.raises(StorageError, match=r"has format 2.*Upgrade"):
        await Runtime(storage=database_url).__aenter__()


async def test_what_has_expired_is_erased(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sql, "VALUE_SECONDS", -1)
    async with opened(sqlite_url) as storage:
        await storage.store("s", "k", b"1", max_bytes=100)
        await append(storage, 0, "{}", keep=-1)
        assert await storage.load("s", "k") == b""
    async with opened(sqlite_url) as storage:
        await storage.delete("another")
    with closing(sqlite3.connect(tmp_path / "codemode.db")) as database:
        query = "SELECT 1 FROM codemode_values UNION ALL SELECT 1 FROM codemode_entries"
        assert database.execute(query).fetchall() == []


async def test_a_sqlite_file_is_private_to_its_owner(sqlite_url, tmp_path):
    async with Runtime(storage=sqlite_url) as runtime:
        await runtime.session("s").exec("store('k', 1)")
        assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")} == {0}


async def test_a_corrupt_file_is_refused_by_name_and_left_as_it_is(sqlite_url, tmp_path):
    (file := tmp_path / "codemode.db").write_bytes(b"no database" * 100)
    with pytest.raises(StorageError, match=r"codemode\.db"):
        await Runtime(storage=sqlite_url).__aenter__()
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (b"no database" * 100, [file])


async def test_lost_connections_are_replaced(postgres_url):
    import psycopg

    async with opened(postgres_url + "&application_name=victim") as storage:
        with psycopg.connect(postgres_url) as admin:
            victims = "FROM pg_stat_activity WHERE application_name = 'victim'"
            assert admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {victims}").fetchall()
        assert await append(storage, 0, "entry")


@pytest.mark.parametrize(
    "bad", ["path.db", "sqlite://", "mysql://me:hunter2@host", "postgresql://me:hunter2@[", 7]
)
def test_a_bad_url_raises_without_its_password(bad):
    with pytest.raises(ValueError, match="storage") as raised:
        Runtime(storage=bad)
    assert "hunter2" not in str(raised.value)
