import enum
import functools
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, NotRequired, TypedDict, Unpack

import pytest
from calling import call, constant, fault
from pydantic import BaseModel, Field

from codemode import Runtime, ToolContext, tool

pytestmark = pytest.mark.anyio


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Order(BaseModel, strict=True):
    due: date = Field(alias="dueOn")
    size: Size = Size.SMALL


@dataclass
class Point:
    x: int


class Page(TypedDict):
    number: int
    cursor: NotRequired[str]


def notes(function):
    fields = tool(function).input_schema["properties"]
    return {name: field.get("description") for name, field in fields.items()}


def test_double_is_declared_on_one_exact_line():
    def double(value: float):
        return 2 * value

    line = "declare const tools: { double(args: { value: number; }): Promise<unknown>; };"
    assert line in Runtime([double]).description.splitlines()


async def test_arguments_arrive_as_their_types_and_return_as_data():
    def f(order: Order, point: Point, page: Page, /, pair: tuple[int, Size], *, data: bytes):
        assert (order.due, point, pair) == (date(2026, 1, 2), Point(1), (3, Size.LARGE))
        return order, point, page, pair, data

    record = await call(
        f,
        '{order: {dueOn: "2026-01-02"}, point: {x: 1}, page: {number: 2}, pair: [3, "l"],'
        " data: new Uint8Array([255])}",
    )
    order = {"dueOn": "2026-01-02", "size": "s"}
    assert record.output == [order, {"x": 1}, {"number": 2}, [3, "l"], b"\xff"]


async def test_field_gives_defaults_and_aliases():
    def f(start: Annotated[str, Field(alias="from")], limit: int = Field(3, gt=0)):
        return start, limit

    assert (await call(f, '{from: "a"}')).output == ["a", 3]


async def test_unpacked_keywords_are_arguments():
    def f(query: str, **page: Unpack[Page]):
        return page

    assert (await call(f, '{query: "", number: 1}')).output == {"number": 1}
    assert await fault(f, '{query: "", number: 1, cursr: ""}') == (
        "cursr is not a known field (did you mean cursor?)"
    )


async def test_string_annotations_may_name_local_classes():
    class Local(BaseModel):
        n: int

    def f(item: "Local", ctx: "ToolContext[OnlyForTypeCheckers]") -> "list[Local]":  # noqa: F821
        return [item]

    assert tool(f).output_schema["type"] == "array"
    assert (await call(f, "{item: {n: 1}}")).output == [{"n": 1}]


async def test_context_is_filled_in_and_hidden():
    def f(ctx: ToolContext[str]):
        return ctx.session_id, ctx.call_id, ctx.deps, ctx.cell_id

    async with Runtime([f]) as runtime, runtime.session("chat", deps="ada") as session:
        result = await session.exec("await tools.f()", call_id="c")
        assert result.value == ["chat", result.calls[0].id, "ada", result.cell_id]
        assert (await session.call("f", {"ctx": 1})).status == "failed"
        assert "ctx" not in runtime.declarations()


async def test_model_cannot_override_what_a_partial_has_bound():
    def f(a: int, b: int, tenant: str = "", **rest: str):
        return a, b, tenant

    bound = functools.partial(f, 1, tenant="mine")
    assert (await call(bound, "{b: 2}")).output == [1, 2, "mine"]
    assert (await call(bound, '{b: 2, tenant: "theirs"}')).status == "failed"


async def test_methods_keep_their_instance_and_stay_callable():
    @dataclass
    class Counter:
        base: int

        @tool
        def add(self, n: int):
            return self.base + n

    assert Counter(1).add(2) == 3
    assert [(await call(Counter(base).add, "{n: 1}")).output for base in (1, 5)] == [2, 6]
    with pytest.raises(TypeError, match="from an instance"):
        Runtime([Counter.add])


def test_renaming_a_tool_keeps_its_options():
    @tool(description="Pays.", concurrency="exclusive", timeout=1)
    def pay(): ...

    again = tool(pay, name="charge", timeout=2)
    assert (again.description, again.concurrency, again.timeout) == ("Pays.", "exclusive", 2)


def test_class_is_described_by_itself():
    assert tool(Order).description == ""
    assert tool(Point).output_schema["required"] == ["x"]


@pytest.mark.parametrize(
    ("docstring", "description"),
    [
        ("Find.\n\nArgs:\n    a (int): One\n        more.\n    b: Two.", "Find."),
        ("Args:\n    a: One\n        more.\n    b: Two.\n", ""),
        ("Args:\n    a: One more.\n    b: Two.\nReturns:\n    It.", "Returns:\n    It."),
        ("Find.\n\nParameters:\n- `a`: One more.\n- b (int): Two.", "Find."),
        ("Find.\n\nParameters\n----------\na : int\n    One more.\nb\n    Two.", "Find."),
        ("Find.\n\n:param int a: One\n    more.\n:param b: Two.\n:type b: int", "Find."),
    ],
)
def test_docstring_styles(docstring, description):
    def f(a, b): ...

    f.__doc__ = docstring
    assert (tool(f).description, notes(f)) == (description, {"a": "One more.", "b": "Two."})


def test_annotations_describe_parameters():
    def f(a: Annotated[int, "One."], b: int = Field(description="Two.")): ...

    assert notes(f) == {"a": "One.", "b": "Two."}


def variadic(*numbers: int): ...
def opaque(runtime: Runtime): ...
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Runtime([variadic]), r"takes \*args"),
        (lambda: Runtime([opaque]), "no JSON Schema"),
        (lambda: Runtime([lambda: 1]), "has no name"),
        (lambda: Runtime([constant("a"), constant("a")]), "Two tools"),
        (lambda: Runtime([constant("exec")]), "reserved"),
        (lambda: constant("a", timeout=0), "positive"),
        (lambda: constant("a", concurrency="serial"), "one of"),
    ],
)
def test_programmers_mistakes_raise_at_construction(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    "make", [lambda c: dataclass(c), lambda c: TypedDict("U", c.__annotations__)]
)
async def test_aliases_and_exclusions_of_plain_classes_reach_the_value(make):
    class Fields:
        user_name: Annotated[str, Field(serialization_alias="userName")]
        password: Annotated[str, Field(exclude=True)]

    User = make(Fields)

    def users() -> list[User]:
        return [User(user_name="ada", password="a secret")]

    async with Runtime([users]) as runtime:
        assert (await runtime.run("tools.users()")).value == [{"userName": "ada"}]
        assert "password" not in runtime.declarations()


async def test_a_typed_dict_may_extend_another():
    class Base(TypedDict):
        a: int

    class Extended(Base):
        b: int

    def total(parts: Extended) -> int:
        return parts["a"] + parts["b"]

    async with Runtime([total]) as runtime:
        assert (await runtime.run("tools.total({parts: {a: 1, b: 2}})")).value == 3


async def test_a_time_in_place_of_a_date_is_shown_the_form():
    def f(due: date) -> None: ...

    record = await call(f, "{due: new Date(1e12)}")
    assert "due: Datetimes provided to dates" in record.output and '"2026-01-31"' in record.output


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pydantic itself reads typing.TypedDict")
def test_a_pydantic_that_hides_its_switch_affects_only_typing_s_typed_dict(monkeypatch):
    def plain(a: int) -> int: ...
    def paged(page: Page): ...

    monkeypatch.delattr("pydantic._internal._decorators.get_bases")
    assert tool(plain).input_schema["required"] == ["a"]
    with pytest.raises(TypeError, match="Import TypedDict from typing_extensions"):
        Runtime([paged])
