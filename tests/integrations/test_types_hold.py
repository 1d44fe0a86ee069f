"""A framework's typed tool is held to its types, as a function of our own is."""

import asyncio
import re
import uuid
from decimal import Decimal
from functools import partial

import applications
import pytest
from applications import FRAMEWORKS
from pydantic import BaseModel, Field

pytestmark = pytest.mark.anyio


class Tags(BaseModel, extra="allow"):
    pass


class Purge(BaseModel):
    dry_run: bool = False
    key: str = Field(default_factory=lambda: uuid.uuid4().hex)
    tags: Tags | None = None


class User(BaseModel):
    name: str


class Account(User):
    password: str


def purger(purged):
    def purge(table: str, options: list[Purge], force: bool = False) -> list[User]:
        """Purge."""
        purged.extend(options)
        return [Account(name="ann", password="secret"), {"name": "bob", "password": "secret"}]

    return purge


def configure(options: Purge) -> bool:
    """In Pydantic AI, the fields of a lone model are the arguments."""
    return options.dry_run


def as_theirs(framework, function, *, asks=False):
    if framework == "openai":
        from agents import function_tool

        return function_tool(function, strict_mode=False, needs_approval=asks)
    if framework == "pydantic":
        from pydantic_ai import Tool

        return Tool(function, requires_approval=asks)
    from langchain.tools import tool

    return tool(function)


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    pytest.importorskip(FRAMEWORKS[request.param])
    return request.param


async def test_unknown_fields_are_refused_and_undeclared_ones_left_out(framework, run_cell):
    tools = [as_theirs(framework, purger(purged := [])), as_theirs(framework, configure)]
    mode, _, run = getattr(applications, framework)(None, tools)
    lone = "{dryRun: true}" if framework == "pydantic" else "{options: {dryRun: true}}"
    async with mode:
        for call in "purge({table: 't', options: [{dryRun: true}]})", f"configure({lone})":
            assert "dry_run?)" in (await run(f"tools.{call}", "ann"))[1]
            assert "dry_run?)" in (await asyncio.to_thread(run_cell, f"tools.{call}", tools)).text
        assert "force?)" in (await run("tools.purge({table: 't', options: [], forc: 1})", "a"))[1]
        _, text = await run("tools.purge({table: 't', options: [{tags: {any: 1}}]})", "ann")
    assert text.endswith('[{"name":"ann"},{"name":"bob"}]') and len(purged) == 1


async def test_a_person_is_shown_the_defaults_that_the_tool_then_gets(framework):
    application = getattr(applications, framework)
    if framework == "langchain":
        from langchain.agents.middleware import HumanInTheLoopMiddleware

        rule = {
            "allowed_decisions": ["approve"],
            "when": lambda r: not r.tool_call["args"]["force"],
        }
        application = partial(application, middleware=[HumanInTheLoopMiddleware({"purge": rule})])
    mode, _, run = application(None, [as_theirs(framework, purger(purged := []), asks=True)])
    async with mode:
        await run("tools.purge({table: 't', options: [{}]})", "ann")
        (approval,) = await mode.pending()
        assert (await mode.resume(approval.cell_id, approve=[approval.id])).success
    assert approval.input == {"table": "t", "options": [{}]}
    assert approval.defaults == {"force": False, "options": [purged[0].model_dump()]}
    assert "dry_run" not in purged[0].model_fields_set


async def test_a_result_inside_a_frameworks_container_has_its_declared_fields(run_cell):
    tool, returned = pytest.importorskip("langchain.tools").tool, pytest.importorskip("pydantic_ai")
    ann = Account(name="ann", password="secret")

    @tool(response_format="content_and_artifact")
    def paired() -> tuple[User, bytes]:
        """A user."""
        return ann, b"photo"

    def wrapped() -> returned.ToolReturn[User]:
        return returned.ToolReturn(ann, metadata=1)

    source, tools = (
        "[await tools.paired(), await tools.wrapped()]",
        [paired, returned.Tool(wrapped)],
    )
    assert (await asyncio.to_thread(run_cell, source, tools)).value == [{"name": "ann"}] * 2


class Line(BaseModel):
    tax: Decimal | None
    code: float | str


async def test_the_model_is_told_which_strings_are_decimals(framework):
    def charge(amount: Decimal, lines: list[Line]) -> None:
        """Charge."""

    def last_line() -> Line:
        """The last line."""

    for function, fields in (charge, {"amount", "tax"}), (last_line, {"tax"}):
        mode, _, run = getattr(applications, framework)(None, [as_theirs(framework, function)])
        async with mode:
            description, _ = await run("1", "ann")
        assert (
            set(re.findall(r"(\w+): [^;:]*(?:; //|/\*\*) format: decimal", description)) == fields
        )
        assert "Decimal.sum" in description
