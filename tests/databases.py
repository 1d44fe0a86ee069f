"""Fixtures that give a new, empty database of each kind, and servers that a test may disturb."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
import pytest

from codemode._core.storage import storage_at

# Neither server runs as root.
OWNER = {"user": "postgres", "cwd": "/"} if os.getuid() == 0 else {}


@asynccontextmanager
async def opened(url):
    storage = storage_at(url)
    await storage.start()
    try:
        yield storage
    finally:
        await storage.aclose()


async def append(storage, position, *entries, name="log", state="running", keep=60, session="s"):
    return await storage.append(session, name, position, entries, state=state, keep_seconds=keep)


async def until(is_so):
    """For what happens in a server or a thread, where a test can put no gate."""
    with anyio.fail_after(30):
        while not is_so():
            await anyio.sleep(0.01)


@pytest.fixture
def postgres_url():
    if not (server := os.environ.get("CODEMODE_POSTGRES")):
        pytest.skip("needs CODEMODE_POSTGRES, the URL of a PostgreSQL database to test in")
    import psycopg

    schema = _new_name()
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {schema}")
        yield f"{server}{'&' if '?' in server else '?'}options=-csearch_path%3D{schema}"
        admin.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/codemode.db"


@pytest.fixture(params=["sqlite_url", "postgres_url"])
def database_url(request):
    return request.getfixturevalue(request.param)


class Cluster:
    """A PostgreSQL server on a Unix socket, for tests that stop or freeze it."""

    def __init__(self, programs, folder):
        self._programs, self.folder = programs, folder
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")

    def start(self):
        options = f"-h '' -k {self.folder} -p 5432 -c fsync=off"
        self._run("pg_ctl", "-l", f"{self.folder}/log", "-o", options, "-w", "start")

    def stop(self):
        self._run("pg_ctl", "-m", "fast", "-w", "stop")

    def new_url(self, port=5432):
        self.rows(self._url("postgres", 5432), f"CREATE DATABASE {(name := _new_name())}")
        return self._url(name, port)

    def rows(self, url, statement):
        with pytest.importorskip("psycopg").connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def frozen(self, url, *, whole_server=False):
        """Stop the backends that serve codemode now, as a stuck disk would."""
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'codemode'"
        pids = [pid for (pid,) in self.rows(url, query)]
        if whole_server:
            pids.append(int((self.folder / "data/postmaster.pid").read_text().split()[0]))
        try:
            _signal(pids, signal.SIGSTOP)
            yield pids
        finally:
            _signal(pids, signal.SIGCONT)

    def _url(self, database, port):
        return f"postgresql://postgres@/{database}?host={self.folder}&port={port}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True, **OWNER)


def _new_name():
    return f"test_{secrets.token_hex(6)}"


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.fixture(scope="session")
def cluster():
    pytest.importorskip("psycopg")
    debians = map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
    if not (initdb := shutil.which("initdb", path=os.pathsep.join([*debians, os.environ["PATH"]]))):
        pytest.skip("needs PostgreSQL's initdb and pg_ctl")
    with tempfile.TemporaryDirectory(prefix="codemode-", dir="/tmp") as folder:
        if OWNER:
            shutil.chown(folder, OWNER["user"])
        server = Cluster(Path(initdb).parent, Path(folder))
        server.start()
        yield server
        server.stop()


PGBOUNCER = """
[databases]
* = host={folder} port=5432 user=postgres
[pgbouncer]
unix_socket_dir = {folder}
listen_port = 6432
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
server_idle_timeout = 2
"""


@pytest.fixture(scope="session")
def pgbouncer(cluster):
    """The port of a PgBouncer in transaction mode, with two backends for each database."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs pgbouncer")
    folder = cluster.folder
    (settings := folder / "pgbouncer.ini").write_text(PGBOUNCER.format(folder=folder))
    with subprocess.Popen([program, "--quiet", settings], **OWNER) as process:
        while not (folder / ".s.PGSQL.6432").exists():
            assert process.poll() is None
            time.sleep(0.01)
        yield 6432
        process.kill()


@pytest.fixture
def pgbouncer_url(cluster, pgbouncer):
    return cluster.new_url(pgbouncer)
