import pytest
from hypothesis import HealthCheck, settings
from support import TOOLS

from codemode import Limits, sync

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
def run():
    """Run a cell against the tools of `support`, where the event loop plays no part."""
    limits = Limits(cpu_seconds=2, memory_bytes=64 << 20, linger_seconds=0.5)
    with sync.Runtime(TOOLS, limits=limits) as runtime:
        yield runtime.run
