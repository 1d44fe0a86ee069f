"""Real OpenAPI documents as TypeScript, and search results that have to be abridged."""

import json
import os

import pytest
from rendering import make_tool, record

from codemode import Runtime
from codemode._core.schema.typescript.declare import declare
from codemode.openapi import OpenAPIProvider

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

OPERATIONS = {
    "adyen-checkout.yaml": 28,
    "box.json": 296,
    "kubernetes.json": 1067,
    "netlify.yaml": 174,
    "petstore.yaml": 19,
    "stripe.yaml": 452,
}
SAMPLE = int(os.environ.get("CODEMODE_OPERATIONS", 12))


async def searched(session, **arguments):
    output = (await session.call("tool_search", arguments)).output
    assert len(json.dumps(output)) <= 40_000
    return [match["declaration"] + "\n" for match in output["tools"]]


@pytest.mark.parametrize("name", OPERATIONS)
async def test_every_operation_is_a_tool_that_tsc_accepts(corpus, tsc, name, caplog):
    provider = OpenAPIProvider(corpus / "openapi" / name, base_url="http://127.0.0.1:9")
    async with Runtime(providers=[provider]) as runtime, runtime.session() as session:
        found = await searched(session, query="create a payment, deployment or file")
    tools = provider.described_tools()
    assert (len(tools), provider.skipped) == (OPERATIONS[name], {})
    sample = declare({tool.name: tool for tool in tools[:: max(1, len(tools) // SAMPLE)]})
    assert tsc.check_apart({"sample": sample, **dict(enumerate(found))}) == {}
    assert caplog.messages == []


async def test_search_abridges_what_would_not_fit_the_output(tsc):
    def level(depth):
        fields = {f"field{n}": {"type": "string", "description": "Long. " * 30} for n in range(20)}
        return record(**fields, again={"$ref": "#"}, next={"$ref": f"#/$defs/L{depth % 6 + 1}"})

    schema = level(0) | {"$defs": {f"L{depth}": level(depth) for depth in range(1, 7)}}
    tools = [make_tool(f"big{n}", schema, schema, "Big.", deferred=True) for n in range(8)]
    async with Runtime(tools) as runtime, runtime.session() as session:
        found = await searched(session, query="big")
        (alone,) = await searched(session, query="big7", limit=1)
    assert len(found) == 8 and all("field19: string" in text for text in found)
    assert "type L6" in found[0] and "next: object" in found[-1] and "limit: 1" in found[-1]
    assert "type L6" in alone and "limit: 1" not in alone
    assert tsc.check_apart(dict(enumerate(found))) == {}
