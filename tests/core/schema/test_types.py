"""What each kind of schema becomes."""

from typing import Literal

import pytest
from pydantic import BaseModel, Field
from rendering import declarations, description, make_tool, record, type_of

from codemode import Tool

STRING, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"

TYPES = [
    (True, "unknown"),
    (False, "never"),
    ({}, "unknown"),
    (NULL, "null"),
    ({"type": "integer"}, "number"),
    ({"type": ["string", "integer", "number", "null"]}, "string | number | null"),
    ({"type": "string", "nullable": True}, "string | null"),
    ({"type": "string", "format": "binary"}, "Uint8Array"),
    ({"enum": ["a", 1, True, None, -2.5, 1.0]}, '"a" | 1 | true | null | -2.5'),
    ({"type": "string", "enum": ["a", 1]}, '"a"'),
    ({"const": 2**64}, "18446744073709551616n"),
    ({"const": {"a": [1, {}]}}, "{ a: [1, Record<string, never>]; }"),
    ({"type": "array"}, "unknown[]"),
    ({"type": "array", "items": {"enum": ["a", "b"]}}, '("a" | "b")[]'),
    ({"type": "array", "prefixItems": [STRING]}, "[string?, ...unknown[]]"),
    (
        {"type": "array", "prefixItems": [STRING, NUMBER], "minItems": 2, "maxItems": 2},
        "[string, number]",
    ),
    (
        {"type": "array", "items": [{"type": ["string", "null"]}], "additionalItems": NUMBER},
        "[(string | null)?, ...number[]]",
    ),
    ({"type": "object"}, "Record<string, unknown>"),
    ({"type": "object", "additionalProperties": NUMBER}, "Record<string, number>"),
    (record(z=STRING, a=NUMBER), "{ z: string; a: number; }"),
    (record(**{"a-b": STRING, "": NUMBER}), '{ "a-b": string; "": number; }'),
    (record(a=STRING) | {"additionalProperties": True}, "{ a: string; [key: string]: unknown; }"),
    (
        record(a=STRING) | {"additionalProperties": NUMBER},
        "{ a: string; [key: string]: number | string; }",
    ),
    (
        {"type": "object", "properties": {"valueOf": NUMBER}},
        '{ valueOf?: number | Object["valueOf"]; }',
    ),
    ({"anyOf": [STRING, {"oneOf": [NUMBER, STRING]}]}, "string | number"),
    ({"allOf": [record(a=STRING), record(b=NUMBER)]}, "{ a: string; } & { b: number; }"),
    ({"allOf": [{"type": ["string", "null"]}, STRING, {}]}, "string"),
    (
        record(id=NUMBER) | {"oneOf": [{"required": ["a"]}, {"properties": {"b": STRING}}]},
        "{ id: number; } & ({ a: unknown; } | { b?: string; })",
    ),
    ({"if": STRING, "then": {"const": "a"}, "else": NUMBER}, '"a" | number'),
    (
        {"items": STRING},
        "Record<string, unknown> | string[] | string | number | boolean | null",
    ),
    ({"$ref": "#a", "$defs": {"x": {"$anchor": "a", **STRING}}}, "A"),
    ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": STRING}}, "ABC"),
    ({"$id": "urn:a", "$ref": "urn:a#/$defs/b", "$defs": {"b": STRING}}, "B"),
    ({"$schema": DRAFT_7, "$ref": "#/definitions/a", "definitions": {"a": STRING}, **NUMBER}, "A"),
]

NOTES = [
    ({"type": "integer", "minimum": 1, "exclusiveMaximum": 9}, "integer, >= 1, < 9"),
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, "> 0"),
    ({"description": "When.", "format": "date", **STRING}, "When. (format: date)"),
    ({"anyOf": [{"maxLength": 3, **STRING}, NULL], "default": "a"}, 'default: "a", maxLength: 3'),
    ({"type": "array", "items": {"format": "uuid", **STRING}}, "each: format: uuid"),
    ({"title": "Rows", **NUMBER}, "Rows"),
    ({"not": {"const": 0}, "deprecated": True}, 'not: {"const":0}, deprecated'),
    ({"description": "Defaults to 5.", "default": 5}, "Defaults to 5."),
    ({"description": "Defaults to 50.", "default": 5}, "Defaults to 50. (default: 5)"),
    ({"description": "One.\n\n    Two.\n      Three.\n    "}, "One.\n  Two.\n    Three."),
]


@pytest.mark.parametrize(("schema", "expected"), TYPES)
def test_type(schema, expected):
    assert type_of(schema) == expected


@pytest.mark.parametrize(("schema", "expected"), NOTES)
def test_comment(schema, expected):
    assert f"\n  /** {expected} */\n  page_size: " in type_of(record(page_size=schema))


def test_every_example_compiles(tsc):
    schemas = [schema for schema, _ in TYPES] + [record(a=schema) for schema, _ in NOTES]
    tools = (make_tool(f"f{n}", schema, schema) for n, schema in enumerate(schemas))
    assert tsc.check({"tools.d.ts": declarations(*tools)}) == {}


def test_tool_without_comments_is_one_exact_line():
    double = make_tool("double", record(value={"type": "integer", "title": "Value"}))
    line = "declare const tools: { double(args: { value: number; }): Promise<unknown>; };"
    assert declarations(double) == line + "\n"
    assert line in description(double).splitlines()


def test_freeform_tool_takes_a_string():
    patch = Tool.freeform("patch", "Apply it.", print)
    assert declarations(patch) == (
        "/** Apply it. */\ndeclare const tools: { patch(input: string): Promise<unknown>; };\n"
    )


@pytest.mark.parametrize(
    ("schema", "parameter"),
    [
        (record(), "args?: {}"),
        ({"properties": {"a": STRING}}, "args?: { a?: string; }"),
        ({"anyOf": [record(a=STRING), record(b=STRING)]}, "args: { a: string; } | { b: string; }"),
        ({"$ref": "#/$defs/A", "$defs": {"A": record(a=STRING)}}, "args: A"),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"type": "object"}}}, "args?: A"),
    ],
)
def test_args_is_optional_when_nothing_is_required(schema, parameter):
    assert f"f({parameter}):" in declarations(make_tool(takes=schema))


def test_notes_on_whole_schemas_join_the_doc_comment_once():
    tool = make_tool(
        takes=record() | {"description": "Count rows."},
        gives={"description": "How many.", **NUMBER},
        description="Count rows.",
    )
    assert declarations(tool).startswith("/** Count rows.\n@returns How many. */\ndeclare")


def test_pydantic_model():
    class Folder(BaseModel):
        """A place for files."""

        folder_name: str = Field(description="Without slashes.", max_length=80)
        kind: Literal["own", "shared"] = "own"
        parent: "Folder | None" = None

    assert declarations(make_tool(takes=Folder.model_json_schema())) == (
        "/** A place for files. */\n"
        "type Folder = {\n"
        "  /** Without slashes. (maxLength: 80) */\n"
        "  folder_name: string;\n"
        '  /** default: "own" */\n'
        '  kind?: "own" | "shared";\n'
        "  parent?: Folder | null;\n"
        "};\n"
        "declare const tools: { f(args: Folder): Promise<unknown>; };\n"
    )


def test_tsc_refuses_wrong_calls(tsc):
    sort = make_tool("sort", record(by=STRING, order={"enum": ["asc", "desc"]}))
    calls = [
        'tools.sort({by: "a", order: "asc"});',
        'tools.sort({by: 1, order: "asc"});',
        'tools.sort({order: "asc"});',
        'tools.sort({by: "a", order: "up"});',
        'tools.sort({by: "a", order: "asc", limt: 1});',
        "tools.sort();",
    ]
    complaints = tsc.check({"tools.d.ts": declarations(sort), "cell.ts": "\n".join(calls)})
    assert list(complaints) == [("cell.ts", line) for line in range(2, 7)]
