"""Short ways to make a tool and call it."""

from codemode import Provider, Runtime, Tool


def constant(name, value=None, **options):
    async def handler(args, ctx):
        return value

    return Tool(name, "", {"type": "object"}, handler, **options)


def echoing(schema):
    return Tool("f", "", schema, lambda args, ctx: args)


async def call(function, argument="{}", **options):
    """The record of one call from a cell, whose argument is JavaScript."""
    async with Runtime([function], **options) as runtime:
        result = await runtime.run(f"await tools[ALL_TOOLS[0].name]({argument})")
    [record] = result.calls
    return record


async def fault(function, argument):
    """What the dispatcher says is wrong with the argument."""
    record = await call(function, argument)
    assert record.status == "failed"
    return record.output.partition(": ")[2].partition(". Signature: ")[0]


class Listed(Provider):
    def __init__(self, *tools):
        self.tools = list(tools)
        self.history = []

    async def start(self):
        self.history.append("start")

    def described_tools(self):
        return self.tools

    async def aclose(self):
        self.history.append("close")
