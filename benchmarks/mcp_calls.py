"""100 calls to an MCP server from a cell, against the same calls straight through the SDK."""

import asyncio
import sys
from pathlib import Path

from harness import header, medians, row
from mcp import Client, StdioServerParameters

from codemode import Runtime
from codemode.mcp import MCPProvider, StdioServer

ROOT = Path(__file__).parents[1]
CALLS = 100
SERVERS = {
    "server-everything": (str(ROOT / "node_modules/.bin/mcp-server-everything"), []),
    "Python SDK server": (sys.executable, [str(ROOT / "tests/mcp/sdk_server.py")]),
}
IN_TURN = f"let n = 0; while (n < {CALLS}) await tools.s__echo({{message: `${{n++}}`}}); return n"
AT_ONCE = f"""
const calls = Array.from({{length: {CALLS}}}, (_, n) => tools.s__echo({{message: `${{n}}`}}));
return (await Promise.all(calls)).length
"""


async def compare(title: str, command: str, args: list[str]) -> None:
    provider = MCPProvider({"s": StdioServer(command=command, args=args)})
    direct = Client(StdioServerParameters(command=command, args=args))
    async with direct, Runtime(providers=[provider]) as runtime:

        async def echo(n: int) -> bool:
            return not (await direct.call_tool("echo", {"message": str(n)})).is_error

        async def in_turn() -> int:
            return sum([await echo(n) for n in range(CALLS)])

        async def at_once() -> int:
            return sum(await asyncio.gather(*map(echo, range(CALLS))))

        for manner, source, sdk in (("in turn", IN_TURN, in_turn), ("at once", AT_ONCE, at_once)):

            async def cell(source: str = source) -> object:
                return (await runtime.run(source)).value

            ours, theirs = await medians([cell, sdk], expect=CALLS, rounds=15)
            row(f"{title}, {manner}", f"{ours:.0f} ms", f"{theirs:.0f} ms", f"{ours / theirs:.2f}")


async def measure() -> None:
    header(f"{CALLS} MCP calls over stdio", "From a cell", "Through the SDK", "Ratio")
    for title, (command, args) in SERVERS.items():
        if Path(command).exists():
            await compare(title, command, args)
        else:
            row(title, "not installed", "", "")
