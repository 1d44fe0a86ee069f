"""Run this folder with `pytest examples/testing`."""

import pytest

from codemode import ToolError
from codemode.testing import Fake


async def charge(order: int, cents: int) -> str:
    """Charge the customer's card, and give the receipt's number."""
    raise RuntimeError("A test must never reach the bank.")


@pytest.fixture
def flaky_charge():
    busy = ToolError("the bank is busy")
    return Fake(charge, sequence=[busy, busy, "R-1"])


@pytest.fixture
def cell_tools(flaky_charge):
    return [flaky_charge]
