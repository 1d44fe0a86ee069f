"""Results that must reach a cell as they do from our own `@tool`."""

import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from pydantic import BaseModel

from codemode import Runtime


class Sale(BaseModel):
    qty: int
    day: date


@dataclass
class Point:
    x: float


def sales() -> list[Sale]:
    """Sales."""
    return [Sale(qty=1, day=date(2026, 1, 2))]


def total() -> Decimal:
    """A total."""
    return Decimal("12345678901234567.10")


async def point() -> Point | None:
    """A point."""
    return Point(0.5)


def code() -> str | None:
    """A code."""
    return "[1]"


def mixed() -> dict[str, tuple[bytes, int]]:
    """Bytes, and a large integer."""
    return {"a": (b"\xff", 2**70)}


def names() -> list[str]:
    """Names."""
    return ["ann"]


def count():
    """A count."""
    return 5


FUNCTIONS = [sales, total, point, code, mixed, names, count]
CELL = (
    "const all = []; for (const t of ALL_TOOLS) all.push(await tools[t.name]()); console.log(all)"
)


async def check(description, text):
    async with Runtime(FUNCTIONS) as runtime:
        result = await runtime.run(CELL)
    assert "12345678901234567.10" in result.output and text.endswith(result.output)
    declared = re.compile(r"Promise<.*>")
    assert declared.findall(description) == declared.findall(runtime.description)
