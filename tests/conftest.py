import gc
import os
import shutil
import signal
import subprocess
from pathlib import Path

import anyio
import pytest
from databases import cluster, database_url, pgbouncer, pgbouncer_url, postgres_url, sqlite_url  # noqa: F401
from hypothesis import HealthCheck, settings
from support import TOOLS
from warm import CODEMODE, warm_server  # noqa: F401

from codemode import Limits, Runtime, sync
from codemode.testing.launchers import Launchers, _BorrowedPool

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
# For `make fuzz`, which gives each round a seed.
settings.register_profile(
    "fuzz", settings.get_profile("quick"), derandomize=False, max_examples=300, print_blob=True
)
settings.load_profile("quick")

# A shell has its background jobs ignore Ctrl-C, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test leaves loopback, and each HTTP client would take 0.1 s to load a bundle of certificates.
os.environ.pop("SSL_CERT_FILE", None)
os.environ["SSL_CERT_DIR"] = os.devnull


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or each full collection would go through every SDK that the tests import.


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def shared_launchers(request):
    """Starting one is most of a quick test's time. Tests that look at processes start their own."""
    if request.path.parent.name in ("sandbox", "properties") or "children" in vars(request.module):
        yield
        return
    launchers, new_pool = Launchers(), Runtime._new_pool

    def borrow(runtime):
        return _BorrowedPool(launchers.idle) if runtime._isolation == "best" else new_pool(runtime)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "_new_pool", borrow)
        yield
    anyio.run(launchers.aclose)


@pytest.fixture(scope="module")
def run():
    """Run a cell against the tools of `support`, where the event loop plays no part."""
    limits = Limits(cpu_seconds=2, memory_bytes=64 << 20, linger_seconds=0.5)
    with sync.Runtime(TOOLS, limits=limits) as runtime:
        yield runtime.run


@pytest.fixture
def command(tmp_path):
    """Run `codemode` in a folder of the test's own."""

    def run_command(*arguments, stdin=None):
        return subprocess.run(
            [CODEMODE, *arguments], cwd=tmp_path, input=stdin, capture_output=True, text=True
        )

    return run_command


@pytest.fixture(scope="session")
def temporal_command():
    if not shutil.which("temporal"):
        pytest.skip("needs the `temporal` command, for its development server")


@pytest.fixture(scope="session")
def temporal(temporal_command, tmp_path_factory):
    from temporal_server import Server

    with Server(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture(scope="session")
def corpus():
    if not (folder := os.environ.get("CODEMODE_CORPUS")):
        pytest.skip("needs CODEMODE_CORPUS, a folder of outside data")
    return Path(folder)
