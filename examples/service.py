"""A chat service for many users, which streams each nested call to its client as a line of JSON.

Set OPENAI_API_KEY and MODEL, then: uvicorn --app-dir examples service:app

    curl -N localhost:8000/chats/1 -H "Authorization: Bearer demo-editor" --json '{"text": "Hi"}'

The users are stand-ins for your own sign-in, and notes and chats are kept only in memory.
"""

import json
import logging
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import anyio
from anyio.streams.memory import MemoryObjectSendStream
from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from openai import AsyncOpenAI

from codemode import Event, Runtime, Session, ToolContext

MAX_TURNS = 20


@dataclass
class Chat:
    history: list[Any] = field(default_factory=list)
    is_busy: bool = False


@dataclass
class User:
    name: str
    allowed_tools: list[str]
    notes: list[str] = field(default_factory=list)
    chats: dict[int, Chat] = field(default_factory=dict)


USERS_BY_TOKEN = {
    "demo-editor": User("editor", ["list_notes", "add_note"]),
    "demo-reader": User("reader", ["list_notes"], notes=["Welcome!"]),
}


async def list_notes(ctx: ToolContext[User]) -> list[str]:
    """List the user's notes."""
    return ctx.deps.notes


async def add_note(text: str, ctx: ToolContext[User]) -> None:
    """Keep a note for the user."""
    ctx.deps.notes.append(text)


@dataclass
class Assistant:
    runtime: Runtime
    client: AsyncOpenAI
    model: str

    async def run(self, user: User, chat_id: int, lines: MemoryObjectSendStream[str]) -> None:
        def send(**line: Any) -> None:
            with suppress(anyio.BrokenResourceError):  # The client has left.
                lines.send_nowait(json.dumps(line) + "\n")

        chat = user.chats[chat_id]
        try:
            # The id holds the user's name, so that no two users share stored values.
            async with self.runtime.session(
                f"{user.name}/{chat_id}", deps=user, allow=user.allowed_tools, on_event=relay(send)
            ) as session:
                send(event="answer", text=await self.answer(session, chat.history))
        except Exception:
            logging.exception("Chat %s of %s failed", chat_id, user.name)
            send(event="error", text="No answer came. The calls above did run.")
        finally:
            chat.is_busy = False
            lines.close()

    async def answer(self, session: Session, history: list[Any]) -> str:
        tools = session.specs("openai-responses")
        for _ in range(MAX_TURNS):
            response = await self.client.responses.create(
                model=self.model, input=history, tools=tools
            )
            reply = await session.respond("openai-responses", response)
            # A model may call a tool by a name that it was not offered.
            history += [*response.output, *map(no_such_tool, reply.unhandled), *reply.items]
            if not reply.items and not reply.unhandled:
                return response.output_text
        raise RuntimeError(f"The model gave no answer in {MAX_TURNS} turns.")


def no_such_tool(call: Any) -> dict[str, str]:
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": "No such tool."}


def relay(send: Callable[..., None]) -> Callable[[Event], None]:
    def on_event(event: Event) -> None:
        if call := event.call:
            outcome = {"status": call.status} if event.kind == "call_ended" else {}
            send(event=event.kind, id=call.id, tool=call.name, **outcome)
        elif event.kind == "notify":
            send(event="notify", text=event.text)

    return on_event


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    model = os.environ["MODEL"]
    async with (
        Runtime([list_notes, add_note]) as runtime,
        AsyncOpenAI() as client,
        anyio.create_task_group() as tasks,
    ):
        yield {"assistant": Assistant(runtime, client, model), "tasks": tasks}


app = FastAPI(lifespan=lifespan)


async def signed_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> User:
    if bearer.credentials not in USERS_BY_TOKEN:
        raise HTTPException(401, "This token is not known.")
    return USERS_BY_TOKEN[bearer.credentials]


@app.post("/chats/{chat_id}")
async def send_message(
    chat_id: int,
    text: Annotated[str, Body(embed=True, max_length=10_000)],
    user: Annotated[User, Depends(signed_in)],
    request: Request,
) -> StreamingResponse:
    chat = user.chats.setdefault(chat_id, Chat())
    if chat.is_busy:
        raise HTTPException(409, "This chat is still answering. Send it again afterwards.")
    chat.is_busy = True
    chat.history.append({"role": "user", "content": text})
    # A slow client never holds a cell up. MAX_TURNS and the cells' limits bound the buffer.
    sender, receiver = anyio.create_memory_object_stream[str](math.inf)
    # The app owns the task: if the client leaves, what the tools did still reaches the history.
    request.state.tasks.start_soon(request.state.assistant.run, user, chat_id, sender)

    async def lines() -> AsyncIterator[str]:
        with receiver:
            async for line in receiver:
                yield line

    return StreamingResponse(lines(), media_type="application/x-ndjson")
