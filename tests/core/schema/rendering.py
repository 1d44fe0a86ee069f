"""Short ways from a schema to the text that a model reads."""

from codemode import Limits, Provider, Runtime, Tool


def make_tool(name="f", takes=None, gives=None, description="", **options):
    takes = record() if takes is None else takes
    return Tool(name, description, takes, lambda args, ctx: None, output_schema=gives, **options)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def declarations(*tools):
    return Runtime(tools).declarations()


def description(*tools, max_tokens=10_000, has_providers=False, can_yield=True):
    limits = Limits(max_description_tokens=max_tokens, yield_seconds=50 if can_yield else None)
    providers = [Provider()] if has_providers else []
    return Runtime(tools, providers=providers, limits=limits).description


def type_of(schema):
    """The type of a tool's result."""
    text = declarations(make_tool(gives=schema))
    return text.rpartition("): Promise<")[2].removesuffix(">; };\n")
