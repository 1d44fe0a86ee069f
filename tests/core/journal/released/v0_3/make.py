"""Writes the files beside it. It was run once, with release 0.3.0.

It stores all that `v0_2/make.py` does, and what is new. Its argument is the URL of an empty
PostgreSQL database. It needs tests, tests/mcp and tests/core/journal on PYTHONPATH.
"""

import sys
from pathlib import Path

from refunds import LOOP, Shop, ids
from released.v0_2 import make

from codemode import Runtime, after, tool

fill_as_before = make.fill


async def fill(url):
    await fill_as_before(url)
    shop = Shop()
    tools = [*shop.tools, tool(lambda: None, name="send", approval=after("order"))]
    async with Runtime(tools, storage=url, limits=make.LIMITS, history=True) as runtime:
        session = runtime.session("planned")
        await session.exec("store('map', new Map([[1, new Date(0)]]))")
        cell = (await session.exec(LOOP.format(4))).cell_id
        first, _, edited, denied = ids(await session.plan(cell))
        edit = {edited: {"id": 2, "amount": 1}}
        await session.resume(cell, approve=[first], edit=edit, deny={denied: "fraud"}, by="Ada")

        session, shop.stuck = runtime.session("undone"), {1}
        cell = (await session.exec(LOOP.format(3))).cell_id
        await session.resume(cell, grant=["refund"])
        await session.undo(cell)


def write(name, script):
    (Path(__file__).parent / name).write_text(make.without_folders(script))


async def keep_the_token_file():
    """Its format has not changed."""


if __name__ == "__main__":
    make.fill, make.write, make.sign_in = fill, write, keep_the_token_file
    make.main(sys.argv[1])
