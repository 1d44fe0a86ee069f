"""Calls to a REST API from a cell, against the same requests straight through httpx2."""

import asyncio
import json
import sys
from functools import cache, partial

import httpx2
from harness import header, medians, row

from codemode import Runtime
from codemode.openapi import OpenAPIProvider

KEY = "sk_test_" + "4f9a2c7e" * 12
COUNT = {"name": "n", "in": "query", "schema": {"type": "integer"}}
ROWS = {"content": {"application/json": {"schema": {"type": "array", "items": {"type": "object"}}}}}
READ = {"operationId": "read", "parameters": [COUNT], "responses": {"200": ROWS}}
WRITE = {"operationId": "write", "requestBody": ROWS}
DOCUMENT = {"openapi": "3.1.0", "paths": {"/rows": {"get": READ, "post": WRITE}}}
IN_TURN = "let n = 0; while (n < N) n += (await tools.read({n: 1})).length; return n"
AT_ONCE = "(await Promise.all(Array.from({length: N}, () => tools.read({n: 1})))).length"
RECEIVE = "(await tools.read({n: N})).length"
SEND = "await tools.write({body: Array.from({length: N}, (_, id) => ({id, name: `Né ${id}`}))})"


@cache
def page(count: int) -> bytes:
    rows = [{"id": n, "name": f"Né {n}", "price": n / 4, "tags": ["a"]} for n in range(count)]
    return json.dumps(rows, ensure_ascii=False).encode()


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Do as little as a server can, so that the clients' work shows."""
    while line := await reader.readline():
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if line.startswith(b"POST"):
            sent = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            body = b"%d" % sent.count(b"{")
        else:
            body = page(int(line.split()[1].partition(b"=")[2]))
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n")
        writer.write(b"content-length: %d\r\n\r\n%s" % (len(body), body))


async def serve() -> None:
    server = await asyncio.start_server(answer, "127.0.0.1", backlog=1000)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


async def compare(runtime: Runtime, client: httpx2.AsyncClient) -> None:
    turns = asyncio.Semaphore(runtime.limits.max_concurrent_calls)

    async def receive(n: int) -> int:
        async with turns:
            return len((await client.get("/rows", params={"n": n})).json())

    async def in_turn(n: int) -> int:
        return sum([await receive(1) for _ in range(n)])

    async def at_once(n: int) -> int:
        return sum(await asyncio.gather(*(receive(1) for _ in range(n))))

    async def send(n: int) -> int:
        rows = [{"id": id, "name": f"Né {id}"} for id in range(n)]
        return (await client.post("/rows", json=rows)).json()

    async def cell(source: str) -> object:
        return (await runtime.run(source)).value

    for title, source, bare, size in (
        ("calls in turn", IN_TURN, in_turn, 30),
        ("calls at once", AT_ONCE, at_once, 30),
        ("rows received", RECEIVE, receive, 5000),
        ("rows sent", SEND, send, 5000),
    ):
        for n in size, 10 * size:
            contenders = partial(cell, f"const N = {n}; {source}"), partial(bare, n)
            ours, theirs = await medians(contenders, expect=n, rounds=7)
            row(f"{n:,} {title}", f"{ours:.0f} ms", f"{theirs:.0f} ms", f"{ours / theirs:.2f}")


async def measure() -> None:
    header("REST on loopback", "From a cell", "Through httpx2", "Ratio")
    pipes = dict.fromkeys(["stdin", "stdout"], asyncio.subprocess.PIPE)
    server = await asyncio.create_subprocess_exec(sys.executable, __file__, **pipes)
    url = f"http://127.0.0.1:{int(await server.stdout.readline())}"
    headers = {"authorization": f"Bearer {KEY}"}
    async with (
        Runtime(providers=[OpenAPIProvider(DOCUMENT, base_url=url, auth=KEY)]) as runtime,
        httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False) as client,
    ):
        await compare(runtime, client)
    await server.communicate(b"")


if __name__ == "__main__":
    asyncio.run(serve())
