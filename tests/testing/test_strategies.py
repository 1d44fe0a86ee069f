import socket
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, Field
from support import echo

from codemode import Tool, sync
from codemode.testing import strategies


class Tree(BaseModel):
    label: Annotated[str, Field(pattern=r"^\p{Lu}\d{2}$")]
    children: list["Tree"] = []


def formats(a: date, b: datetime, c: time, d: timedelta, e: UUID, f: AnyUrl, g: Decimal):
    pass


def shapes(a: bytes, b: tuple[int, str], c: set[int], d: dict[int, bool], e: Literal[1] | None):
    pass


def grow(tree: Tree, size: Annotated[int, Field(gt=2**60)]):
    pass


def raw(schema):
    return Tool("raw", "", schema, lambda args, ctx: None)


@pytest.fixture(scope="module")
def runtime():
    needed = find(strategies.cells(), lambda example: True).tools
    with sync.Runtime([formats, shapes, grow, echo, *needed]) as runtime:
        yield runtime


@pytest.mark.parametrize("function", [formats, shapes, grow])
def test_a_cell_can_send_valid_arguments_and_not_invalid_ones(runtime, function):
    @settings(max_examples=25)
    @given(strategies.arguments(function), strategies.invalid_arguments(function))
    def check(valid, invalid):
        assert runtime.run(strategies.call_source(function.__name__, valid)).success
        refused = runtime.run(strategies.call_source(function.__name__, invalid))
        assert refused.calls[0].output.startswith("Invalid arguments")

    check()


def test_a_recursive_schema_gives_nested_values():
    unexplained = settings(phases=[Phase.generate, Phase.shrink])
    found = find(
        strategies.arguments(grow),
        lambda given: given["tree"].get("children"),
        settings=unexplained,
    )
    assert found["tree"]["children"] == [{"label": "A00"}]


@pytest.mark.parametrize(
    ("field", "is_wanted"),
    [
        ({"type": "string"}, lambda value: value == "null"),
        ({"type": "string", "examples": ["Paris"]}, lambda value: value == "Paris"),
        ({"type": "string", "default": "usd"}, lambda value: value == "USD"),
        ({"format": "date-time"}, lambda value: "T" in value and value[-6] not in "+-"),
        ({"format": "date-time"}, lambda value: value.endswith("+05:30")),
        ({"items": {"format": "uuid"}}, lambda value: len(set(value)) < len(value)),
    ],
)
def test_arguments_include_what_models_send(field, is_wanted):
    given = strategies.arguments(raw({"properties": {"a": field}, "required": ["a"]}))
    assert find(given, lambda each: is_wanted(each["a"]), settings=settings(phases=["generate"]))


@given(st.data())
def test_an_example_that_is_a_real_address_or_does_not_fit_is_not_sent(data):
    field = {"format": "uri", "type": "string", "examples": ["https://shop.test/a", 7]}
    given = data.draw(strategies.arguments(raw({"properties": {"a": field}, "required": ["a"]})))
    assert ".example.com/" in given["a"]


@given(strategies.values())
def test_call_source_sends_the_exact_value(runtime, value):
    assert runtime.run(strategies.call_source("echo", {"value": value})).value == value


@settings(max_examples=50)
@given(strategies.schemas(), st.data())
def test_arguments_fit_generated_schemas(schema, data):
    jsonschema.validate(data.draw(strategies.arguments(raw(schema))), schema)


@given(strategies.cells())
def test_cells_have_the_outcome_that_they_state(runtime, cell):
    result = runtime.run(cell.source)
    assert (result.status, result.value, result.output) == (cell.status, cell.value, cell.output)
    assert tuple((call.name, call.input, call.status) for call in result.calls) == cell.calls


def test_a_ref_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}
        with pytest.raises(strategies.CannotGenerate, match="never fetched"):
            strategies.arguments(raw({"properties": {"a": remote}, "required": ["a"]}))
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (False, "no value fits"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value fits"),
        ({"properties": {"next": {"$ref": "#"}}, "required": ["next"]}, "nesting"),
    ],
)
def test_a_schema_with_no_values_says_why(schema, reason):
    with pytest.raises(strategies.CannotGenerate, match=reason):
        strategies.arguments(raw(schema))
