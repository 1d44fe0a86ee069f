"""Five tools with a bug each, and sound ones beside them.

Find the bugs with: codemode fuzz --tools examples/buggy_shop.py
"""

from datetime import date
from typing import Annotated, Any, Literal
from uuid import UUID

import anyio
from pydantic import BaseModel, Field

from codemode import Tool, ToolError, tool

STOCK = {"tea": 12, "mug": 3}


class Category(BaseModel):
    name: str
    children: list["Category"] = []


@tool
def average_price(prices: list[float]) -> float:
    """Bug: it panics on an empty list."""
    return sum(prices) / len(prices)


@tool
def shipping_cost(grams: Annotated[int, Field(ge=0)]) -> int:
    """Bug: for a heavy parcel it gives a text, where it promises a number."""
    return 5 if grams < 1000 else "ask us"


@tool
def receipt(lines: list[str]) -> dict[str, Any]:
    """Bug: a long receipt holds a function, which cannot be serialised."""
    return {"lines": lines[:2], "more": lines.copy if len(lines) > 2 else None}


@tool(timeout=0.25)
async def wait_for_stock(item: Literal["tea", "mug", "kettle"]) -> int:
    """Bug: it waits for ever for an item that is never stocked."""
    while item not in STOCK:
        await anyio.sleep(0.05)
    return STOCK[item]


# Bug: JSON Schema has no type "int", so the dispatcher cannot keep other values out.
reserve = Tool(
    "reserve",
    "Reserve some items.",
    {"type": "object", "properties": {"count": {"type": "int"}}, "required": ["count"]},
    lambda args, ctx: {"reserved": args["count"]},
)


@tool
def stock_of(item: str) -> int:
    """Say how many are left. A ToolError is an answer, and no bug."""
    if item not in STOCK:
        raise ToolError("We do not sell that.")
    return STOCK[item]


@tool
def label(order: UUID, due: date, postcode: Annotated[str, Field(pattern=r"^\d{5}$")]) -> str:
    """Write a parcel's label."""
    return f"{order.hex[:8]} to {int(postcode):05} by {due.isoformat()}"


@tool
def count_categories(root: Category) -> int:
    """Count a category and all below it."""
    return 1 + sum(count_categories(child) for child in root.children)


@tool
def thumbnail(photo: bytes) -> bytes:
    """Cut a photo down."""
    return photo[:16]


@tool(destructive=True)
def clear_stock() -> None:
    """Forget all stock. The fuzzer leaves it alone unless it is named."""
    STOCK.clear()
