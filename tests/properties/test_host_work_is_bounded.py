"""Whatever the schema or the function, the host's work is in step with the arguments' size.

Work is counted in function calls. What the validators do natively cannot be counted, but it would
be exponential at these depths, and so would never end.
"""

import json
from dataclasses import make_dataclass
from datetime import date
from functools import reduce
from operator import or_
from typing import ForwardRef, Literal

import anyio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import create_model
from support import counting_work
from typing_extensions import TypedDict

from codemode import Runtime, Tool, tool

CALLS_PER_BYTE = 150
CALLS_TO_START = 60_000  # To compile the validators, and to write a message.

FILTER = {"$ref": "#/$defs/Filter"}
TAGS = {
    "const": lambda op: {"const": op},
    "enum": lambda op: {"enum": [op, op.upper()]},
    "pattern": lambda op: {"pattern": f"^{op}$"},
    "backtracking": lambda op: {"pattern": f"(?<!.){op}$"},
    "none": lambda op: {"type": "string"},
}
COMBINATIONS = {
    "anyOf": lambda nodes, leaf: {"anyOf": [*nodes, leaf]},
    "oneOf": lambda nodes, leaf: {"oneOf": [leaf, {"anyOf": nodes}]},
    "allOf": lambda nodes, leaf: {"allOf": [{"anyOf": [*nodes, leaf]}] * 2},
    "if": lambda nodes, leaf: {"if": {"required": ["op"]}, "then": {"anyOf": nodes}, "else": leaf},
    "closed": lambda nodes, leaf: {"anyOf": [leaf, *nodes], "unevaluatedProperties": False},
}
CLASSES = {
    "model": lambda name, fields: create_model(name, **{k: (v, ...) for k, v in fields.items()}),
    "dataclass": lambda name, fields: make_dataclass(name, fields.items()),
    "dict": TypedDict,
}
operators = st.lists(st.sampled_from(["and", "or", "not", "xor"]), min_size=2, unique=True)


async def accept(args, ctx):
    return None


@st.composite
def raw_tools(draw, ops):
    tag = TAGS[draw(st.sampled_from(list(TAGS)))]
    children = {"type": "array", "items": FILTER, "uniqueItems": draw(st.booleans())}
    nodes = [
        {
            "type": "object",
            "properties": {"args": children, "op": tag(op)},
            "required": ["op", "args"],
        }
        for op in ops
    ]
    leaf = {"type": "object", "properties": {"on": {"type": "string"}}, "required": ["on"]}
    union = COMBINATIONS[draw(st.sampled_from(list(COMBINATIONS)))](nodes, leaf)
    return Tool("query", "", {"properties": {"where": FILTER}, "$defs": {"Filter": union}}, accept)


@st.composite
def typed_tools(draw, ops):
    make, is_tagged = CLASSES[draw(st.sampled_from(list(CLASSES)))], draw(st.booleans())
    name = f"Filter{len(globals())}"  # Forward references are looked up in this module.
    children = list[ForwardRef(name, module=__name__)]
    members = [
        make(op.title(), {"args": children, "op": Literal[op] if is_tagged else str}) for op in ops
    ]
    members = draw(st.permutations([*members, make("Leaf", {"on": date})]))
    globals()[name] = union = reduce(or_, members)

    async def query(where: union):
        return None

    return tool(query)


@st.composite
def cases(draw):
    ops = draw(operators)
    is_typed = draw(st.booleans())
    # Only a typed function knows that "soon" is no date.
    wrong = draw(st.sampled_from([None, 7, "soon" if is_typed else [7]]))
    where, path = {"on": wrong or "2026-01-31"}, ["on"]
    for _ in range(draw(st.sampled_from([1, 16, 40, 90]))):
        others = [{"on": f"2026-01-0{day + 1}"} for day in range(draw(st.integers(0, 2)))]
        where = {"args": [*others, where], "op": draw(st.sampled_from(ops))}
        path = ["args", str(len(others)), *path]
    query = draw(typed_tools(ops) if is_typed else raw_tools(ops))
    return query, {"where": where}, wrong and ".".join(["where", *path])


@settings(max_examples=30, phases=[Phase.generate])
@given(cases())
def test_filter_is_accepted_or_its_wrong_leaf_named(case):
    query, arguments, wrong_leaf = case

    async def call():
        async with Runtime([query]) as runtime, runtime.session() as session:
            with counting_work() as work:
                return await session.call("query", arguments), work

    record, work = anyio.run(call)
    if wrong_leaf:
        message = record.output.replace("[", ".").replace("]", "")
        assert message.startswith(f"Invalid arguments for query: {wrong_leaf}: ")
    else:
        assert record.success, record.output
    assert work["calls"] < CALLS_TO_START + CALLS_PER_BYTE * len(json.dumps(arguments))
