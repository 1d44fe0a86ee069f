"""Prints `habits.sql`, as `make.py` prints its file: a paused cell with habits now refused."""

import tempfile

from make import LIMITS, dump
from shop import shop

from codemode import sync

CELL = r"""
store("key", "kept");
const order = await tools.look_up({ order: 7 }, { dropped: true });
const lacking = [typeof ALL_TOOLS[0].declaration, typeof as_settled, load("key")];
const patch = `*** Begin Patch\d`;
const first = await tools.refund({ amount: order.total }, "dropped");
text([first, await tools.look_up({ order: 7 }, 2).then(() => "called"), lacking, patch]);
await tools.look_upp({});
"""

with tempfile.TemporaryDirectory() as folder:
    url = f"sqlite:///{folder}/codemode.db"
    with sync.Runtime(shop([]), storage=url, limits=LIMITS) as runtime:
        assert runtime.session("habits").exec(CELL, call_id="x").status == "paused"
    dump(f"{folder}/codemode.db")
