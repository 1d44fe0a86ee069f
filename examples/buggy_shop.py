"""A shop with ten bugs, each beside its fix. Find them, in this folder, with:

    codemode fuzz --tools buggy_shop.py --reset buggy_shop.py:reset \\
        --snapshot buggy_shop.py:snapshot --invariant buggy_shop.py:invariant

With MENDED=1 in the environment, the fixes apply and it finds nothing.
"""

import os
from datetime import UTC, datetime
from typing import Annotated, Any
from uuid import uuid4

import anyio
from pydantic import Field

from codemode import ToolContext, ToolError, tool

MENDED = os.environ.get("MENDED") == "1"
PRICES = {"tea": 400, "mug": 900}
STOCKED = 5
Count = Annotated[int, Field(gt=0)]

stock: dict[str, int] = {}
carts: dict[str, dict[str, Any]] = {}
orders: dict[str, dict[str, Any]] = {}
closed: set[str] = set()


def reset() -> None:
    stock.update(dict.fromkeys(PRICES, STOCKED))
    carts.clear()
    orders.clear()
    closed.clear()


def snapshot() -> object:
    return {"stock": stock, "carts": carts, "orders": orders}


def invariant() -> None:
    assert min(stock.values()) >= 0, "More was sold than was in stock."
    for order in orders.values():
        assert order["refunded"] <= order["paid"], "More was refunded than was paid."


def _find(table: dict[str, Any], key: str) -> Any:
    if key not in table:
        raise ToolError(f"There is no {key!r}.")
    return table[key]


@tool(read_only=True)
async def list_products() -> list[dict[str, Any]]:
    """List what is for sale."""
    return [{"sku": sku, "cents": cents} for sku, cents in PRICES.items()]


@tool(read_only=True)
async def is_open(at: datetime) -> bool:
    """Say whether the shop had opened by then."""
    if MENDED and at.tzinfo is None:  # 1. Models write times with no offset.
        raise ToolError("Give the time's offset.")
    return at >= datetime(2020, 1, 1, tzinfo=UTC)


@tool
async def create_cart() -> dict[str, str]:
    """Start an empty cart."""
    cart_id = f"cart-{uuid4().hex[:8]}"
    carts[cart_id] = {"items": {}, "percent_off": 0, "notes": []}
    return {"id": cart_id}


async def _take_back(args: dict[str, Any], result: None, ctx: ToolContext) -> None:
    items, sku = carts[args["cart_id"]]["items"], args["sku"]
    items[sku] -= args["quantity"]
    if not items[sku] or not MENDED:  # 2. What was there before the call goes too.
        del items[sku]


@tool(undo=_take_back)
async def add_item(cart_id: str, sku: str, quantity: Count = 1) -> None:
    """Put more of a product in a cart."""
    items = _find(carts, cart_id)["items"]
    if quantity > _find(stock, sku):
        raise ToolError("There are too few.")
    items[sku] = items.get(sku, 0) + quantity


@tool(read_only=True)
async def view_cart(cart_id: str) -> dict[str, Any]:
    """Show a cart."""
    cart = _find(carts, cart_id)
    if not MENDED:  # 3. Looking at the notes drops them.
        cart["notes"], cart = [], dict(cart)
    return cart


@tool(idempotent=True)
async def apply_coupon(cart_id: str) -> None:
    """Take a tenth off."""
    cart = _find(carts, cart_id)
    cart["percent_off"] = 10 if MENDED else min(cart["percent_off"] + 10, 50)  # 4. They add up.


@tool(concurrency="exclusive" if MENDED else "cell")  # 5. One of two notes at once is lost.
async def add_note(cart_id: str, note: str) -> None:
    """Leave a note for the packer."""
    notes = _find(carts, cart_id)["notes"]
    await anyio.sleep(0.001)  # As for a database.
    _find(carts, cart_id)["notes"] = [*notes, note]


@tool
async def close_cart(cart_id: str) -> None:
    """Throw a cart away."""
    if MENDED or cart_id not in closed:  # 6. It is closed twice.
        _find(carts, cart_id)
    del carts[cart_id]
    closed.add(cart_id)


@tool
async def checkout(cart_id: str) -> dict[str, Any]:
    """Pay for a cart, and give the order."""
    items = _find(carts, cart_id)["items"]
    if not items:
        raise ToolError("The cart is empty.")
    if MENDED and any(count > stock[sku] for sku, count in items.items()):  # 7. It oversells.
        raise ToolError("There are too few.")
    for sku, count in items.items():
        stock[sku] -= count
    paid = sum(PRICES[sku] * count for sku, count in items.items())
    order_id = f"order-{uuid4().hex[:8]}"
    orders[order_id] = {"paid": paid, "refunded": 0, "state": "paid", "at": datetime.now(UTC)}
    del carts[cart_id]
    return {"order_id": order_id, "cents": paid}


@tool
async def cancel_order(order_id: str) -> None:
    """Cancel an order, and pay it back."""
    order = _find(orders, order_id)
    if order["state"] != "paid":
        raise ToolError("It is too late for that.")
    order.update(state="cancelled", refunded=order["paid"])


@tool
async def refund(order_id: str) -> None:
    """Pay an order back."""
    order = _find(orders, order_id)
    # 8. A cancellation has paid it back too.
    if order["state"] == "refunded" or (MENDED and order["state"] == "cancelled"):
        raise ToolError("It has been paid back.")
    order.update(state="refunded", refunded=order["refunded"] + order["paid"])


@tool(read_only=True)
async def amount_kept(order_id: str) -> int:
    """Say how many cents of an order the shop has kept."""
    order = _find(orders, order_id)
    if not MENDED and order["state"] == "refunded":  # 9. It promises a number.
        return "none"
    return order["paid"] - order["refunded"]


@tool(read_only=True)
async def cheapest(skus: list[str]) -> int:
    """Give the lowest price among these products."""
    if MENDED and not skus:  # 10. The list is empty.
        raise ToolError("Name a product.")
    return min(_find(PRICES, sku) for sku in skus)


reset()
