"""A database that is locked, frozen or flooded holds up no caller for long."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import anyio
import pytest
from databases import append, opened, until

from codemode import StorageError
from codemode._core.storage import sql
from codemode._core.storage.base import NotWritten

pytestmark = pytest.mark.anyio


@pytest.fixture
def hasty(monkeypatch):
    @contextmanager
    def shorten(seconds=0.3):
        with monkeypatch.context() as patch:
            patch.setattr(sql, "DEADLINE_SECONDS", seconds)
            patch.setattr(sql, "_CLOSE_SECONDS", seconds)
            yield

    return shorten


@contextmanager
def locked(sqlite_url):
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


async def fill_the_pool(storage):
    """Give the storage all the connections that it may have."""
    everyone = threading.Barrier(storage._database.connections)
    async with anyio.create_task_group() as group:
        for number in range(everyone.parties):
            group.start_soon(storage._read, lambda _: everyone.wait(30), str(number))


async def test_writes_that_wait_for_a_held_lock_fail_and_never_land(sqlite_url, hasty):
    async def refused(name):
        with pytest.raises(NotWritten, match=r"codemode\.db did not answer"):
            await append(storage, 0, "late", name=name)

    async with opened(sqlite_url) as storage:
        with locked(sqlite_url), hasty():
            async with anyio.create_task_group() as group:
                for name in "abcdef":
                    group.start_soon(refused, name)
        assert await append(storage, 0, "entry")
        assert await storage.names("s", "running") == ["log"]


async def test_a_cancelled_write_frees_its_thread_while_the_lock_is_held(sqlite_url):
    async with opened(sqlite_url) as storage:
        with locked(sqlite_url):
            with anyio.move_on_after(0.05) as scope:
                await append(storage, 0, "late")
            assert scope.cancelled_caught
            assert await storage.read("s", "log") is None


async def test_a_start_that_gives_up_can_be_tried_again(sqlite_url, hasty, tmp_path):
    async with opened(sqlite_url) as storage:
        await storage.aclose()
        with locked(sqlite_url), hasty():
            with anyio.move_on_after(0.05):
                await storage.start()
            with pytest.raises(StorageError, match="did not answer"):
                await storage.start()
        await storage.start()
        assert await append(storage, 0, "entry")
        assert len(list((tmp_path / "codemode.db-writers").iterdir())) == 1


async def test_a_full_disk_is_known_to_have_written_nothing(sqlite_url):
    async with opened(sqlite_url) as storage:
        await storage._read(lambda sql: sql.rows("PRAGMA max_page_count = 1"))
        with pytest.raises(NotWritten, match="full"):
            await append(storage, 0, "x" * 100_000)
        assert await storage.read("s", "log") is None


async def test_a_commit_without_an_answer_is_unconfirmed_and_can_be_settled(postgres_url, hasty):
    import psycopg

    slow_commit = """
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN PERFORM pg_advisory_xact_lock(hashtext(current_schema())); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON codemode_entries INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(hashtext(current_schema()))
    """
    async with opened(postgres_url) as storage:
        with psycopg.connect(postgres_url, autocommit=True) as admin, hasty(1):
            admin.execute(slow_commit)
            with pytest.raises(StorageError) as raised:
                await append(storage, 0, "entry")
        assert not isinstance(raised.value, NotWritten)
        assert not await append(storage, 0, "entry")
        assert (await storage.read("s", "log")).entries == ["entry"]


async def test_frozen_backends_cost_one_deadline_and_not_the_pool(cluster, hasty):
    async with opened(url := cluster.new_url()) as storage:
        await append(storage, 0, "first")
        await fill_the_pool(storage)
        with cluster.frozen(url) as backends:
            assert len(backends) >= 7
            with hasty(1.2), pytest.raises(NotWritten):
                await append(storage, 1, "late")
            await until(lambda: not storage._threads._running)
            assert await append(storage, 1, "second")
            await fill_the_pool(storage)
        assert (await storage.read("s", "log")).entries == ["first", "second"]


async def test_a_silent_server_fails_every_caller_and_serves_again_later(cluster, hasty):
    async def refused(session):
        with pytest.raises(NotWritten):
            await append(storage, 0, "late", session=session)

    async with opened(url := cluster.new_url()) as storage, opened(url) as other:
        with cluster.frozen(url, whole_server=True), hasty():
            threads = threading.active_count()
            async with anyio.create_task_group() as group:
                for number in range(50):
                    group.start_soon(refused, str(number))
            assert threading.active_count() <= threads + storage._database.connections + 2
            await other.aclose()
        assert await append(storage, 0, "entry")
        assert cluster.rows(url, "SELECT entry FROM codemode_entries") == [("entry",)]


EXITING_HOST = """
import sys, anyio
from codemode._core.storage import storage_at

async def main():
    await (storage := storage_at(sys.argv[1])).start()
    input("open\\n")
    for _ in range(3):
        with anyio.move_on_after(0.05):
            await storage.read("s", "log")

anyio.run(main)
"""


def test_the_interpreter_exits_while_the_server_is_frozen(cluster):
    url, pipe = cluster.new_url() + "&connect_timeout=600", subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", EXITING_HOST, url], stdin=pipe, stdout=pipe
    ) as host:
        assert host.stdout.readline() == b"open\n"
        with cluster.frozen(url, whole_server=True):
            host.communicate(b"\n", timeout=30)
    assert host.returncode == 0


async def test_a_flood_of_writes_does_not_go_ahead_of_another_session(sqlite_url):
    async def write(session, name):
        await append(storage, 0, "entry", session=session, name=name)
        order.append(session)

    order = []
    async with opened(sqlite_url) as storage:
        await append(storage, 0, "entry")
        async with anyio.create_task_group() as group:
            with locked(sqlite_url):
                for number in range(40):
                    group.start_soon(write, "greedy", str(number))
                await anyio.wait_all_tasks_blocked()
                group.start_soon(write, "quiet", "log")
                await anyio.wait_all_tasks_blocked()
    assert len(order) == 41 and order.index("quiet") < 10


async def test_a_session_whose_writes_are_stuck_leaves_connections_to_others(postgres_url):
    import psycopg

    async with opened(postgres_url) as storage:
        await append(storage, 0, "first", session="greedy")
        async with anyio.create_task_group() as group:
            with psycopg.connect(postgres_url) as admin:
                admin.execute("SELECT FROM codemode_logs FOR UPDATE")
                for _ in range(20):
                    group.start_soon(lambda: append(storage, 1, "next", session="greedy"))
                await anyio.wait_all_tasks_blocked()
                assert await append(storage, 0, "entry", session="quiet")
