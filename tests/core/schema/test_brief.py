"""The one-line forms that error messages quote."""

import pytest
from rendering import make_tool, record

from codemode._core.schema.typescript.declare import signature, type_text

NUMBER = {"type": "number", "description": "Any\nnumber."}
ROOT = {
    "$defs": {
        "Order": {"enum": ["asc", "desc"]},
        "Tree": record(kids={"type": "array", "items": {"$ref": "#/$defs/Tree"}}),
    }
}


def test_signature_has_no_comments():
    add = make_tool("add", record(a=NUMBER, b=NUMBER), NUMBER, "Add them.")
    assert signature("add", add) == "add(args: { a: number; b: number; }): Promise<number>"


def test_long_signature_gives_up_nested_objects_first():
    wide = record(**{f"field_{n}": NUMBER for n in range(500)})
    nested = make_tool(takes=record(options=wide, last=NUMBER), gives=wide)
    assert signature("f", nested) == "f(args: { options: object; last: number; }): Promise<object>"
    assert len(signature("f", make_tool(takes=wide))) == 400


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (NUMBER, "number"),
        ({"anyOf": [{"$ref": "#/$defs/Order"}, {"type": "null"}]}, '"asc" | "desc" | null'),
        ({"$ref": "#/$defs/Tree"}, "{ kids: Tree[]; }"),
        ({"$ref": "#/$defs/Missing"}, "unknown"),
        (False, "never"),
    ],
)
def test_type_text(schema, expected):
    assert type_text(schema, ROOT) == expected
