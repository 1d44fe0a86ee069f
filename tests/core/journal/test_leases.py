"""Who owns a log in PostgreSQL, through outages, poolers and an upgrade."""

import gc
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from databases import append, opened, until
from support import Held

from codemode import Runtime
from codemode._core.storage import lease, storage_at

pytestmark = pytest.mark.anyio

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
TERMINATE = """
    SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'codemode'
"""


@pytest.fixture
def anyio_backend():
    """Leases are kept by threads, so the event loop plays no part."""
    return "asyncio"


@pytest.fixture
def url(cluster, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.5)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_GRACE_SECONDS", 0.5)
    return cluster.new_url()


@pytest.fixture
def second_url(cluster, url):
    """The same database, for a user who can be shut out."""
    cluster.rows(url, "CREATE ROLE second SUPERUSER LOGIN")
    yield url.replace("postgres@", "second@")
    cluster.rows(url, "DROP ROLE second")


@contextmanager
def shut_out(cluster, url):
    cluster.rows(url, "ALTER ROLE second NOLOGIN")
    cluster.rows(url, TERMINATE + " AND usename = 'second'")
    yield
    cluster.rows(url, "ALTER ROLE second LOGIN")


def outlast_a_lease(cluster, url):
    """Block until a lease that nobody renews from now on has been deleted."""
    cluster.rows(url, "INSERT INTO codemode_leases VALUES (1, now())")
    while cluster.rows(url, "SELECT 1 FROM codemode_leases WHERE writer = 1"):
        time.sleep(0.1)


async def writer_of(reader):
    return (await reader.read("s", "log")).writer


async def test_a_lease_outlasts_lost_connections_and_a_blocked_event_loop(cluster, url):
    impatient = url + "&options=-cidle_session_timeout%3D30"
    async with opened(url) as reader, opened(impatient) as writer:
        await append(writer, 0, "first")
        assert cluster.rows(url, TERMINATE)
        assert await writer_of(reader) == "alive"
        outlast_a_lease(cluster, url)
        assert await writer_of(reader) == "alive"
        assert await append(writer, 1, "second")


async def test_a_restart_longer_than_a_lease_takes_nothing_from_the_last_to_reconnect(
    cluster, url, second_url
):
    async with opened(url) as reader, opened(second_url) as writer:
        await append(writer, 0, "first")
        with shut_out(cluster, url):
            cluster.stop()
            time.sleep(lease.LEASE_SECONDS)
            cluster.start()
            async with opened(url) as newcomer:
                assert [await writer_of(reader), await writer_of(newcomer)] == ["alive"] * 2
        assert await append(writer, 1, "second")


async def test_an_outage_without_a_restart_does_not_count_either(cluster, url, second_url):
    async with opened(url) as reader, opened(second_url) as writer:
        await append(writer, 0, "first")
        with shut_out(cluster, url):
            with cluster.frozen(url, whole_server=True):
                time.sleep(lease.LEASE_SECONDS)
            ((thawed,),) = cluster.rows(url, "SELECT now()")
            renewed = f"SELECT 1 FROM codemode_leases WHERE renewed > '{thawed}'"
            await until(lambda: cluster.rows(url, renewed))
            assert await writer_of(reader) == "alive"


async def test_a_replica_that_is_cut_off_loses_its_lease_and_is_fenced(cluster, url, second_url):
    async with opened(url) as reader, opened(second_url) as writer:
        await append(writer, 0, "first")
        with shut_out(cluster, url):
            outlast_a_lease(cluster, url)
            assert await writer_of(reader) == "gone"
            assert await append(reader, 1, "taken")
        assert not await append(writer, 1, "late")
        await until(lambda: len(cluster.rows(url, "SELECT 1 FROM codemode_leases")) == 2)


async def test_a_new_replica_finds_at_once_what_a_long_dead_machine_left(cluster, url):
    async with opened(url) as storage:
        await append(storage, 0, "first")
    cluster.rows(url, "INSERT INTO codemode_leases SELECT writer, '2020-01-01' FROM codemode_logs")
    is_settled = "SELECT 1 WHERE pg_postmaster_start_time() < now() - interval '1.5 s'"
    await until(lambda: cluster.rows(url, is_settled))
    async with opened(url) as reader:
        assert await writer_of(reader) == "gone"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_storage_that_is_dropped_unclosed_stops_renewing(cluster, url):
    async with opened(url) as reader:
        await (writer := storage_at(url)).start()
        await append(writer, 0, "first")
        del writer
        outlast_a_lease(cluster, url)
        assert await writer_of(reader) == "gone"
    gc.collect()  # Its connection warns now, and not in another test.


HOLDER = """
import os, sys, anyio
from codemode._core.storage import storage_at

async def hold():
    await storage.start()
    await storage.append("s", "log", 0, ["first"], state="running", keep_seconds=60)

storage = storage_at(sys.argv[1])
anyio.run(hold)
os.fork()
os.write(1, b"holding\\n")
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.parametrize("kind", ["sqlite_url", "pgbouncer_url"])
async def test_a_killed_process_is_gone_at_once_though_its_fork_lives(kind, request):
    url = request.getfixturevalue(kind)
    async with opened(url) as reader:
        with subprocess.Popen([sys.executable, "-c", HOLDER, url], **PIPES) as holder:
            assert [holder.stdout.readline(), holder.stdout.readline()] == ["holding\n"] * 2
            assert await writer_of(reader) == "alive"
            holder.kill()
            holder.wait()
            assert await writer_of(reader) == "gone"


async def test_replicas_behind_pgbouncer_keep_their_cells_and_leave_nothing_set(pgbouncer_url):
    import psycopg

    held = Held()
    async with (
        Runtime([held.tool], storage=pgbouncer_url) as here,
        Runtime([held.tool], storage=pgbouncer_url) as there,
    ):
        cell_id = (await here.session("s").exec("yield_control(); tools.held()")).cell_id
        await held.entered.wait()
        for _ in range(8):  # The driver would prepare a statement after five.
            assert await there.session("s").interrupted() == []
            await there.session("s").exec("store('n', (load('n') ?? 0) + 1)")
        held.release.set()
        assert (await here.session("s").wait(cell_id)).value == "released"
        assert (await here.session("s").exec("load('n')")).value == 8
        left = """
            SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
                AND name <> 'client_encoding'
            UNION ALL SELECT name FROM pg_prepared_statements
            UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory'
        """
        with psycopg.connect(pgbouncer_url) as one, psycopg.connect(pgbouncer_url) as other:
            assert one.execute(left).fetchall() == other.execute(left).fetchall() == []
