"""A chat service for many tenants, with quotas, approvals, plans, undo, streaming and history.

Set OPENAI_API_KEY and MODEL, then: uvicorn --app-dir examples service:app

    curl -N localhost:8000/chats/1 -H "Authorization: Bearer demo-editor" --json '{"text": "Hi"}'
    curl localhost:8000/inbox -H "Authorization: Bearer demo-operator"

It has no tables of its own. Chats, quotas, approvals and history are in codemode's storage, so any
number of replicas can share one STORAGE. The tokens stand for your own sign-in, and the notes,
which are in memory, for your own data.
"""

import json
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any

import anyio
from anyio.abc import TaskGroup, TaskStatus
from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from openai import AsyncOpenAI
from pydantic import BaseModel

from codemode import Event, Log, LogInUse, Runtime, Session, ToolCall, ToolContext, ToolError, tool
from codemode.formats import as_message
from codemode.history import RecordStatus, to_html

FORMAT = "openai-responses"
MAX_STEPS = 20


@dataclass
class Tenant:
    name: str
    allowed_tools: list[str]
    calls_a_day: int = 1000
    cpu_seconds_a_day: float = 600
    notes: list[str] = field(default_factory=list)


TENANTS = {
    "editor": Tenant("editor", ["list_notes", "add_note", "publish"]),
    "reader": Tenant("reader", ["list_notes"], calls_a_day=20, notes=["Welcome!"]),
}
TENANT_TOKENS = {"demo-editor": "editor", "demo-reader": "reader"}
OPERATOR_TOKENS = {"demo-operator": "operator"}
PUBLISHED: list[str] = []


class Quota:
    """A tenant's use of one day. A turn holds the claim on its log, so no two can overspend."""

    def __init__(self, tenant: Tenant, ledger: Log, entries: list[Any]) -> None:
        self.tenant, self._ledger = tenant, ledger
        self._calls = sum("call" in entry for entry in entries)
        # A cell's usage is its total so far, so its last entry replaces those before.
        self._cpu_seconds = {e["cell"]: e["cpu_seconds"] for e in entries if "cell" in e}

    def check(self) -> None:
        if self._calls >= self.tenant.calls_a_day:
            raise ToolError("Today's quota of calls is used up.", fatal=True)
        if sum(self._cpu_seconds.values()) >= self.tenant.cpu_seconds_a_day:
            raise ToolError("Today's quota of CPU time is used up.", fatal=True)

    async def charge_call(self, call: ToolCall) -> None:
        self.check()
        self._calls += 1
        await self._ledger.append({"call": call.name})

    async def charge_cell(self, cell_id: str, cpu_seconds: float) -> None:
        self._cpu_seconds[cell_id] = cpu_seconds
        await self._ledger.append({"cell": cell_id, "cpu_seconds": cpu_seconds})


async def charge(call: ToolCall, ctx: ToolContext[Quota], next: Any) -> Any:
    if not ctx.resumed:  # A call that paused was charged on its first pass.
        await ctx.deps.charge_call(call)
    return await next()


@tool(read_only=True)
async def list_notes(ctx: ToolContext[Quota]) -> list[str]:
    """List the user's notes."""
    return ctx.deps.tenant.notes


async def add_note(text: str, ctx: ToolContext[Quota]) -> None:
    """Keep a note for the user."""
    ctx.deps.tenant.notes.append(text)


async def unpublish(args: Any, result: None, ctx: ToolContext[Quota]) -> None:
    PUBLISHED.remove(args["text"])


@tool(approval=True, undo=unpublish)
async def publish(text: str) -> None:
    """Put a text on the public page."""
    PUBLISHED.append(text)


Opening = Callable[[Session], Awaitable[Any]]
"""Gives the message that a turn begins with."""


@dataclass
class Service:
    runtime: Runtime
    client: AsyncOpenAI
    model: str
    tasks: TaskGroup

    async def stream(self, session_id: str, opening: Opening) -> StreamingResponse:
        """Take a turn, and send each event as a line of JSON."""
        # A slow client never holds a cell up. MAX_STEPS and the cells' limits bound the buffer.
        sender, receiver = anyio.create_memory_object_stream[str](math.inf)

        def send(event: str, **fields: Any) -> None:
            with suppress(anyio.BrokenResourceError):  # The client has left.
                sender.send_nowait(json.dumps({"event": event, **fields}) + "\n")

        async def run(task_status: TaskStatus[Exception | None]) -> None:
            has_started = False
            with sender:
                try:
                    async with self.open_turn(session_id, send) as (session, chat, quota):
                        task_status.started(None)
                        has_started = True
                        await chat.append(await opening(session))
                        answer = await self.answer(session, chat, quota)
                    send("answer", text=answer)
                except Exception as error:
                    if not has_started:
                        task_status.started(error)
                    elif isinstance(error, ToolError):
                        send("error", text=str(error))
                    else:
                        logging.exception("A turn of %s failed", session_id)
                        send("error", text="No answer came. The calls above did run.")

        async def lines() -> AsyncIterator[str]:
            with receiver:
                async for line in receiver:
                    yield line

        # The app owns the task: if the client leaves, what the tools did still reaches the chat.
        if error := await self.tasks.start(run):
            receiver.close()
            raise error
        return StreamingResponse(lines(), media_type="application/x-ndjson")

    @asynccontextmanager
    async def open_turn(
        self, session_id: str, send: Callable[..., None] = lambda event, **fields: None
    ) -> AsyncIterator[tuple[Session, Log, Quota]]:
        async def on_event(event: Event) -> None:
            if call := event.call:
                send(event.kind, id=call.id, tool=call.name, status=call.status)
            elif event.kind == "cell_started":
                send(event.kind, id=event.cell_id)
            elif event.kind == "cell_ended" and event.cell_id and event.usage:
                await quota.charge_cell(event.cell_id, event.usage.cpu_seconds)
                send(event.kind, id=event.cell_id, status=event.status, usage=asdict(event.usage))
            elif event.kind == "notify":
                send(event.kind, text=event.text)

        if not (tenant := TENANTS.get(session_id.partition("/")[0])):
            raise HTTPException(404, "That session is no tenant's.")
        today = f"usage {datetime.now(UTC):%Y-%m-%d}"
        async with self.runtime.session(tenant.name).log(today) as ledger:
            quota = Quota(tenant, ledger, await ledger.read())
            session = self.runtime.session(
                session_id, deps=quota, allow=tenant.allowed_tools, on_event=on_event, events="all"
            )
            async with session, session.log("chat") as chat:
                yield session, chat, quota

    async def answer(self, session: Session, chat: Log, quota: Quota) -> str:
        tools = session.specs(FORMAT)
        for _ in range(MAX_STEPS):
            quota.check()
            response = await self.client.responses.create(
                model=self.model, input=await chat.read(), tools=tools
            )
            reply = await session.respond(FORMAT, response)
            said = [item.to_dict(mode="json") for item in response.output]
            # A model may call a tool by a name that it was not offered.
            await chat.append(*said, *map(no_such_tool, reply.unhandled), *reply.items)
            if not reply.items and not reply.unhandled:
                return response.output_text
        raise RuntimeError(f"The model gave no answer in {MAX_STEPS} steps.")


def no_such_tool(call: Any) -> dict[str, str]:
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": "No such tool."}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    model, storage = os.environ["MODEL"], os.environ.get("STORAGE", "sqlite:///service.db")
    tools = [list_notes, add_note, publish]
    async with (
        Runtime(tools, middleware=[charge], storage=storage, history=True) as runtime,
        AsyncOpenAI() as client,
        anyio.create_task_group() as tasks,
    ):
        yield {"service": Service(runtime, client, model, tasks)}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(LogInUse)
async def busy(request: Request, error: LogInUse) -> JSONResponse:
    return JSONResponse({"detail": "This tenant has a turn under way. Try again after it."}, 409)


def signed_in(names: dict[str, str]) -> Any:
    async def name(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
        if bearer.credentials not in names:
            raise HTTPException(401, "This token is not known here.")
        return names[bearer.credentials]

    return Depends(name)


async def service_of(request: Request) -> Service:
    return request.state.service


TheService = Annotated[Service, Depends(service_of)]
TenantName = Annotated[str, signed_in(TENANT_TOKENS)]
OperatorName = Annotated[str, signed_in(OPERATOR_TOKENS)]


# For tenants. A session's id holds its tenant's name, so no two tenants share anything.


@app.post("/chats/{chat_id}")
async def send_message(
    chat_id: int,
    text: Annotated[str, Body(embed=True, max_length=10_000)],
    tenant: TenantName,
    service: TheService,
) -> StreamingResponse:
    async def opening(session: Session) -> Any:
        return {"role": "user", "content": text}

    return await service.stream(f"{tenant}/{chat_id}", opening)


@app.delete("/chats/{chat_id}", status_code=204)
async def delete_chat(chat_id: int, tenant: TenantName, service: TheService) -> None:
    await service.runtime.session(f"{tenant}/{chat_id}").delete()


# For operators alone, since these span tenants and a record has tracebacks.


class Cell(BaseModel, extra="forbid"):
    session_id: str
    cell_id: str


class Undo(Cell):
    retry: list[str] = []


class Decision(Cell):
    """It takes a plan's ids too. With no approval named, it carries an interrupted cell on."""

    approve: list[str] = []
    deny: dict[str, str] = {}
    edit: dict[str, Any] = {}


async def page_of(listing: Awaitable[Any], as_json: Callable[[Any], Any]) -> dict[str, Any]:
    try:
        page = await listing
    except ValueError as error:  # A bad cursor.
        raise HTTPException(422, str(error)) from error
    return {"items": list(map(as_json, page)), "next": page.next}


@app.get("/inbox")
async def inbox(_: OperatorName, service: TheService, after: str | None = None) -> Any:
    return await page_of(service.runtime.pending(after=after), lambda each: each.to_dict())


@app.get("/interrupted")
async def interrupted(_: OperatorName, service: TheService, after: str | None = None) -> Any:
    return await page_of(service.runtime.interrupted(after=after), lambda cell: cell.to_dict())


@app.post("/plans")
async def plan(cell: Cell, _: OperatorName, service: TheService) -> Any:
    """All that a paused cell is going to ask. Its reads count toward the tenant's quota."""
    async with service.open_turn(cell.session_id) as (session, _chat, _quota):
        return (await session.plan(cell.cell_id)).to_dict()


@app.post("/undos")
async def undo(undo: Undo, by: OperatorName, service: TheService) -> Any:
    """Take an ended cell's calls back. The chat's next cell tells the model."""
    async with service.open_turn(undo.session_id) as (session, _chat, _quota):
        result = await session.undo(undo.cell_id, by=by, retry=undo.retry)
    if result.refusal and result.error:
        raise HTTPException(409, result.error.message)
    return result.to_dict()


@app.post("/decisions")
async def decide(decision: Decision, by: OperatorName, service: TheService) -> StreamingResponse:
    async def opening(session: Session) -> Any:
        # A repeated resume is harmless, but the model should not be told its result twice.
        named = {*decision.approve, *decision.deny, *decision.edit}
        is_pending = named & {approval.id for approval in await session.pending()}
        if not (is_pending or decision.cell_id in await session.interrupted()):
            raise ToolError("That is not waiting for a decision.")
        result = await session.resume(**decision.model_dump(exclude={"session_id"}), by=by)
        if result.refusal and result.error:
            raise ToolError(result.error.message)
        return as_message(FORMAT, result)

    return await service.stream(decision.session_id, opening)


@app.get("/history")
async def history(
    _: OperatorName,
    service: TheService,
    status: RecordStatus | None = None,
    tool: str | None = None,
    after: str | None = None,
) -> Any:
    listing = service.runtime.history(status=status, tool=tool, after=after, newest_first=True)
    return await page_of(listing, lambda record: record.to_dict())


@app.get("/history/{tenant}/{chat_id}", response_class=HTMLResponse)
async def history_page(tenant: str, chat_id: int, _: OperatorName, service: TheService) -> str:
    session = service.runtime.session(f"{tenant}/{chat_id}")
    latest = await session.history(newest_first=True)
    return await anyio.to_thread.run_sync(lambda: to_html(reversed(latest), title=session.id))
