"""Generated schemas, with `jsonschema` and tsc as referees."""

import json
import random

from jsonschema import Draft202012Validator
from rendering import declarations, make_tool

from codemode._core.schema.typescript.declare import signature, type_text

KEYS = ["a", "b", "length", "a-b"]
KINDS = ["object", "array", "string", "integer", "number", "boolean", "null"]
SCALARS = [None, True, False, 0, 1, -1.5, "", "a"]
# tsc holds an object literal to the keys that its type lists, though the schema allows others.
UNLISTED_KEYS = ("may only specify known properties", "has no properties in common")


def some_value(rng, depth=2):
    match rng.randrange(4) if depth else 0:
        case 1:
            return [some_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        case 2:
            return {key: some_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}
    return rng.choice(SCALARS)


def some_schema(rng, depth, targets):
    """`targets` are the references allowed here. Within a value, any is."""
    if depth == 0 or rng.random() < 0.1:
        return rng.choice([True, False, *({"type": kind} for kind in KINDS)])

    def part():
        return some_schema(rng, depth - 1, ["#", "#/$defs/A"])

    def branch():
        return some_schema(rng, depth - 1, targets)

    makers = {
        "type": lambda: rng.sample(KINDS, rng.randint(1, 3)),
        "enum": lambda: [some_value(rng) for _ in range(3)],
        "description": lambda: "Words.",
        "properties": lambda: {key: part() for key in rng.sample(KEYS, 2)},
        "patternProperties": lambda: {"^a": part()},
        "required": lambda: rng.sample(KEYS, 1),
        "prefixItems": lambda: [part(), part()],
        **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], part),
        **dict.fromkeys(["minItems", "maxItems"], lambda: rng.randrange(3)),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [branch(), branch()]),
        **dict.fromkeys(["if", "then", "else", "not"], branch),
        **({"$ref": lambda: rng.choice(targets)} if targets else {}),
    }
    return {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(1, 4))}


def some_document(rng):
    return {"allOf": [some_schema(rng, 3, ["#/$defs/A"])], "$defs": {"A": some_schema(rng, 2, [])}}


def spoiled(rng, value):
    if rng.random() < 0.08:
        return rng.choice(
            [some_value(rng), float("nan"), 10**5000, {1: 2}, "#", b"", {"$ref": "#"}]
        )
    if isinstance(value, dict):
        return {key: spoiled(rng, inner) for key, inner in value.items()}
    return [spoiled(rng, inner) for inner in value] if isinstance(value, list) else value


def test_types_admit_every_valid_value(tsc):
    rng = random.Random(0)
    schemas = [some_document(rng) for _ in range(300)]
    lines = ["type Gives<K extends keyof typeof tools> = Awaited<ReturnType<(typeof tools)[K]>>;"]
    for n, schema in enumerate(schemas):
        referee = Draft202012Validator(schema)
        for value in filter(referee.is_valid, [some_value(rng) for _ in range(20)]):
            lines.append(f'const v{len(lines)}: Gives<"f{n}"> = {json.dumps(value)};')
    text = declarations(*(make_tool(f"f{n}", gives=schema) for n, schema in enumerate(schemas)))
    complaints = tsc.check({"tools.d.ts": text, "values.ts": "\n".join(lines)})

    assert len(lines) > 1_000
    assert [c for c in complaints.items() if not any(m in c[1] for m in UNLISTED_KEYS)] == []


def test_spoiled_schemas_still_render_and_compile(tsc):
    rng = random.Random(0)
    schemas = [some_document(rng) for _ in range(300)]
    schemas = [{key: spoiled(rng, value) for key, value in schema.items()} for schema in schemas]
    tools = [make_tool(f"f{n}", schema) for n, schema in enumerate(schemas)]
    for tool in tools:
        lines = signature(tool.name, tool), type_text(tool.input_schema, tool.input_schema)
        assert all("\n" not in line and len(line) <= 400 for line in lines)
    assert tsc.check({"tools.d.ts": declarations(*tools)}) == {}
