"""Tools whose effects outlive their process."""

import os

import anyio

from codemode import tool


def leave_effect(key):
    with open(os.environ["EFFECTS"], "a") as file:  # noqa: PTH123
        file.write(f"{key}\n")


@tool
async def charge(key: str) -> str:
    await anyio.sleep(0.02)
    leave_effect(key)
    await anyio.sleep(0.02)
    return key


@tool(idempotent=True)
async def look_up(key: str) -> str:
    await anyio.sleep(0.02)
    return key
