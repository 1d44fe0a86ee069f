"""Typed tools over a small SQLite shop, which fills itself with made-up orders."""

import random
import sqlite3
import threading
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from codemode import ToolError, tool

Status = Literal["open", "shipped", "refunded"]
PAGE_SIZE = 200
ERASED_CUSTOMER = 13


class Order(BaseModel):
    id: int
    customer_id: int
    status: Status
    total_cents: int
    placed_on: date


class OrderPage(BaseModel):
    orders: list[Order]
    next_cursor: int | None = Field(description="Pass it on to get the next page.")


@dataclass
class Customer:
    id: int
    company: str
    country: str


class Shop:
    def __init__(self) -> None:
        # Sync tools run in threads, so they share the connection under a lock.
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        self._lock = threading.Lock()
        fill(self._database)

    @tool
    def list_orders(
        self, status: Status | None = None, cursor: Annotated[int, Field(ge=0)] = 0
    ) -> OrderPage:
        """List orders, oldest first, 200 to a page.

        Args:
            status: Leave it out for all orders.
        """
        rows = self._query(
            "SELECT * FROM orders WHERE id > ? AND status = coalesce(?, status)"
            " ORDER BY id LIMIT ?",
            cursor,
            status,
            PAGE_SIZE,
        )
        orders = [Order(**row) for row in rows]
        is_full = len(orders) == PAGE_SIZE
        return OrderPage(orders=orders, next_cursor=orders[-1].id if is_full else None)

    @tool(concurrency="parallel")
    def get_customer(self, id: int) -> Customer:
        """Look a customer up by number."""
        rows = self._query("SELECT * FROM customers WHERE id = ?", id)
        if not rows:
            raise ToolError(f"There is no customer {id}.")
        return Customer(**rows[0])

    def close(self) -> None:
        self._database.close()

    def _query(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        with self._lock:
            return self._database.execute(sql, parameters).fetchall()


def fill(database: sqlite3.Connection) -> None:
    chance = random.Random(7)
    countries = ["Brazil", "Canada", "Germany", "India", "Japan"]
    customers = [(n, f"Company {n}", chance.choice(countries)) for n in range(1, 61)]
    orders = [
        (
            n,
            chance.randint(1, len(customers)),
            chance.choice(["open", "shipped", "shipped", "shipped", "refunded"]),
            chance.randint(500, 40_000),
            str(date(2026, 1, 1) + timedelta(days=n // 10)),
        )
        for n in range(1, 3001)
    ]
    with database:
        database.execute("CREATE TABLE customers (id INTEGER PRIMARY KEY, company, country)")
        database.execute(
            "CREATE TABLE orders"
            " (id INTEGER PRIMARY KEY, customer_id, status, total_cents, placed_on)"
        )
        database.executemany("INSERT INTO customers VALUES (?, ?, ?)", customers)
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", orders)
        database.execute("DELETE FROM customers WHERE id = ?", [ERASED_CUSTOMER])


shop = Shop()
TOOLS = [shop.list_orders, shop.get_customer]
