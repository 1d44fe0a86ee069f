import socket
from datetime import date
from typing import Annotated, Literal

import pytest
from calling import call, echoing, fault
from pydantic import BaseModel, Field

from codemode import Tool

pytestmark = pytest.mark.anyio


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


def adopt(
    name: str,
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] | None = None,
    on: date | None = None,
    photo: bytes = b"",
):
    raise AssertionError("the handler ran")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("{}", "name is missing (expected string)"),
        ("{name: 1}", "name: expected string, got 1"),
        ('{name: "", Pets: []}', "Pets is not a known field (did you mean pets?)"),
        (
            '{name: "", pets: [{kind: "cat", lives: "9"}]}',
            'pets[0].lives: expected an integer number, got "9"',
        ),
        (
            '{name: "", pets: [{kind: "eel"}]}',
            'pets[0]: expected { kind: "cat"; lives: number; } | { kind: "dog"; }, '
            'got {"kind":"eel"}',
        ),
        ('{name: "", on: "soon"}', "on: Input should be a valid date"),
        ("{name: new Uint8Array([97])}", "name: got a Uint8Array where a string is expected"),
    ],
)
async def test_message_names_field_fault_and_type(argument, message):
    assert (await fault(adopt, argument)).startswith(message)


async def test_value_that_matches_twice_is_not_told_to_change_its_type():
    tool = echoing({"oneOf": [{"type": "number"}, {"type": "integer"}]})
    assert "more than one" in await fault(tool, "1")


async def test_fault_is_followed_through_a_reference_by_id():
    node = {"$id": "Node", "properties": {"n": {"type": "string"}, "next": {"$ref": "Node"}}}
    message = await fault(echoing({"properties": {"a": node}}), "{a: {next: {next: {n: 1}}}}")
    assert message == "a.next.next.n: expected string, got 1"


async def test_forbidden_field():
    assert await fault(echoing({"properties": {"a": False}}), "{a: 1}") == "a is not allowed"


async def test_freeform_tool_takes_one_string():
    shout = Tool.freeform("shout", "", lambda text, ctx: text.upper())
    assert (await call(shout, '"a"')).output == "A"
    assert await fault(shout, "{}") == "the argument: expected string, got {}"


@pytest.mark.parametrize(
    "broken",
    [{"type": "strng"}, {"pattern": "("}, {"$ref": "#/$defs/gone"}, {"required": True}, "string"],
)
async def test_broken_parts_are_dropped_and_the_rest_holds(broken, caplog):
    fields = {f"a{n}": broken for n in range(50)}
    tool = echoing({"properties": {**fields, "b": {"type": "string"}}})
    assert (await call(tool, '{a1: "x"}')).success
    assert await fault(tool, "{b: 1}") == "b: expected string, got 1"
    assert sum("not enforced" in message for message in caplog.messages) == 1


async def test_a_bound_that_is_written_in_quotes_holds():
    tool = echoing({"properties": {"amount": {"type": "number", "maximum": "100"}}})
    assert (await call(tool, "{amount: 100}")).success
    assert "100" in await fault(tool, "{amount: 100.5}")


async def test_openapi_nullable_admits_null():
    tool = echoing({"properties": {"a": {"type": "string", "enum": ["x"], "nullable": True}}})
    assert (await call(tool, "{a: null}")).output == {"a": None}


@pytest.mark.parametrize("keyword", ["$ref", "$schema"])
async def test_reference_is_never_fetched(keyword, tmp_path):
    document = tmp_path / "schema.json"
    document.write_text("false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in document.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/s.json":
            tool = echoing({keyword: address, "required": ["a"]})
            assert (await call(tool, "{a: 1}")).success
            assert await fault(tool, "{}") == "a is missing"
        with pytest.raises(BlockingIOError):
            server.accept()
