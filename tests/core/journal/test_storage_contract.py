"""What every storage must do, and what the durable ones must do besides."""

import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import anyio
import pytest
from databases import append, opened

from codemode import Runtime, StorageError
from codemode._core.storage import schema, sql
from codemode._core.storage.base import StoreFull

pytestmark = pytest.mark.anyio

ODD = "a'; --\0\ud83d" + "é" * 5000


@pytest.fixture(params=[None, "sqlite_url", "postgres_url", "pgbouncer_url"])
def url(request):
    return request.param and request.getfixturevalue(request.param)


async def test_values_are_kept_apart_replaced_and_deleted(url):
    async with opened(url) as storage:
        for session, key, value in ("s", "k", b"1"), ("s", "k", b"2"), (ODD, ODD, b"\0\xff"):
            await storage.store_all(session, {key: value}, max_bytes=10_000)
        assert [await storage.load(*at) for at in [("s", "k"), (ODD, ODD), (ODD, "k")]] == [
            b"2",
            b"\0\xff",
            b"",
        ]
        await storage.store_all("s", {"k": b""}, max_bytes=1)
        assert await storage.load("s", "k") == b""
        assert [await storage.has_values(id) for id in ("s", ODD, "other")] == [False, True, False]


async def test_a_write_past_the_budget_changes_nothing(url):
    async with opened(url) as storage:
        for _ in range(3):
            await storage.store_all("s", {"k": b"x" * 35}, max_bytes=100)
        with pytest.raises(StoreFull):
            await storage.store_all("s", {"k": b"y" * 36}, max_bytes=100)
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
        await storage.store_all("s", {"k": b"1"}, max_bytes=100)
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
        await storage.store_all("s", {"k": b"1"}, max_bytes=100)
    with monkeypatch.context() as later:
        step = ["UPDATE codemode_values SET value = key"]
        for dialect, steps in schema.MIGRATIONS.items():
            later.setitem(schema.MIGRATIONS, dialect, [*steps, step])
        async with opened(database_url) as storage:
            assert await storage.load("s", "k") == b"k"
    with pytest.raises(StorageError, match=r"has format \d.*Upgrade"):
        await Runtime(storage=database_url).__aenter__()


async def test_what_has_expired_is_erased(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sql, "VALUE_SECONDS", -1)
    async with opened(sqlite_url) as storage:
        await storage.store_all("s", {"k": b"1"}, max_bytes=100)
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


async def test_an_old_sqlite_is_refused_at_the_start(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StorageError, match=r"needs SQLite 3\.35 or later.*3\.34\.1"):
        await Runtime(storage=sqlite_url).__aenter__()
    assert list(tmp_path.iterdir()) == []


def foreign_database(_):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE users (name)")
        return database.serialize()


DAMAGE = {
    "text": lambda data: b"no database" * 100,
    "one byte": lambda data: data[:1],
    "half": lambda data: data[: len(data) // 2],
    "short": lambda data: data[:-100],
    "overwritten": lambda data: data[:8192] + b"\xff" * 8192 + data[16384:],
    "foreign": foreign_database,
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_bad_file_is_refused_by_name_and_left_as_it_is(sqlite_url, tmp_path, damage):
    async with opened(sqlite_url) as storage:
        await storage.store_all("s", {"k": b"1" * 50_000}, max_bytes=100_000)
    data = DAMAGE[damage]((tmp_path / "codemode.db").read_bytes())
    (folder := tmp_path / "copy").mkdir()
    (file := folder / "bad.db").write_bytes(data)
    with pytest.raises(StorageError, match=r"bad\.db"):
        await Runtime(storage=f"sqlite:///{file}").__aenter__()
    assert (file.read_bytes(), list(folder.iterdir())) == (data, [file])


async def test_a_path_may_start_at_home_and_its_folder_must_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    async with opened("sqlite:///~/é 100%#.db"):
        assert (tmp_path / "é 100%#.db").stat().st_size
    with pytest.raises(StorageError, match=r"missing/x\.db.*create its folder"):
        await Runtime(storage="sqlite:///~/missing/x.db").__aenter__()


FORKING_HOST = """
import os, sys
from codemode import sync

runtime = sync.Runtime(storage=sys.argv[1])
runtime.session("s").exec("store('n', 1)")
(began, has_begun), (closed, has_closed) = os.pipe(), os.pipe()
if not (child := os.fork()):
    runtime.session("s").exec("store('n', load('n') + 1)")
    os.write(has_begun, b"!")
    os.read(closed, 1)
    runtime.session("s").exec("store('n', load('n') + 1)")
    os._exit(0)
os.read(began, 1)
runtime.session("s").exec("store('n', load('n') + 1)")
runtime.close()
os.write(has_closed, b"!")
os.waitpid(child, 0)
with runtime:
    print(runtime.session("s").exec("load('n')").value)
"""


def test_a_forked_host_keeps_its_writes_after_its_parent_has_closed(database_url):
    assert subprocess.check_output([sys.executable, "-c", FORKING_HOST, database_url]) == b"4\n"


async def test_a_server_with_careless_defaults_still_gives_text_and_durable_commits(postgres_url):
    careless = "%20-cclient_encoding%3DSQL_ASCII%20-csynchronous_commit%3Doff"
    async with opened(postgres_url + careless) as storage:
        await append(storage, 0, "entry")
        assert await storage.read("s", "log") == (["entry"], "running", "us")
        setting = await storage._read(lambda sql: sql.rows("SHOW synchronous_commit"))
    assert setting == [("on",)]


async def test_lost_connections_are_replaced(postgres_url):
    import psycopg

    async with opened(postgres_url + "&application_name=victim") as storage:
        with psycopg.connect(postgres_url) as admin:
            victims = "FROM pg_stat_activity WHERE application_name = 'victim'"
            assert admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {victims}").fetchall()
        assert await append(storage, 0, "entry")


@pytest.mark.parametrize(
    "bad",
    [
        *("path.db", "sqlite://", "mysql://me:hunter2@host", 7, "postgresql://me:hunter2@["),
        *(f"postgresql://me:1{odd}hunter2@host/db" for odd in ("@", "/", "%", "@a/")),
    ],
)
def test_a_bad_url_raises_without_its_password(bad):
    with pytest.raises(ValueError, match="storage") as raised:
        Runtime(storage=bad)
    assert "hunter2" not in str(raised.value)
