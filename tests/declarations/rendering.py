"""Short ways from a schema to the text that a model reads."""

from codemode.declarations import declare, describe_exec
from codemode.tools.tool import Tool


def make_tool(name="f", takes=None, gives=None, description="", **options):
    takes = record() if takes is None else takes
    return Tool(name, description, takes, lambda args, ctx: None, output_schema=gives, **options)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def declarations(*tools):
    return declare({tool.name: tool for tool in tools})


def description(*tools, max_tokens=10_000, has_providers=False, can_yield=True):
    by_name = {tool.name: tool for tool in tools}
    return describe_exec(
        by_name, max_tokens=max_tokens, has_providers=has_providers, can_yield=can_yield
    )


def type_of(schema):
    """The type of a tool's result."""
    text = declarations(make_tool(gives=schema))
    return text.rpartition("): Promise<")[2].removesuffix(">; };\n")
