"""Values cross unchanged, both ways to a handler judge alike, and whole cells end as they must."""

import jsonschema
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from codemode import Provider, Tool, sync
from codemode.testing import strategies


class Changing(Provider):
    """Lets one runtime serve the tools of every example."""

    tools = ()

    def available_tools(self):
        return self.tools


@pytest.fixture(scope="module")
def session_with():
    provider = Changing()
    with sync.Runtime(providers=[provider]) as runtime:

        def open_session(*tools):
            provider.tools = tools
            return runtime.session()

        yield open_session


def recording(name, schema, received, result=None):
    async def handle(args, ctx):
        received.append(args)
        return result

    return Tool(name, "", schema, handle)


def exactly(value):
    """Python holds that `True == 1`, and JavaScript that `1.0` is `1`."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(exactly, value))
    return isinstance(value, bool), value


@given(strategies.values())
def test_a_value_comes_back_unchanged_by_every_road(session_with, value):
    received = []
    tools = recording("give", {}, [], value), recording("take", {}, received)
    with session_with(*tools) as session:
        first = session.exec(
            "const value = await tools.give(); store('v', value);"
            "await tools.take({value}); return [value]"
        )
        second = session.exec("return [load('v')]")
    assert exactly([first.value, second.value]) == exactly([[value], [value]]), first.text
    assert exactly(received) == exactly([{"value": value}])
    assert exactly(first.calls[0].output) == exactly(value)


@given(strategies.schemas(), st.data())
def test_nested_and_direct_calls_agree_with_the_referee(session_with, schema, data):
    received = []
    tool = recording("check", schema, received, "ran")
    try:
        fitting, near_misses = strategies.arguments(tool), strategies.invalid_arguments(tool)
    except strategies.CannotGenerate:
        reject()
    arguments = data.draw(fitting | near_misses)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid(arguments)

    with session_with(tool) as session:
        direct = session.call("check", arguments)
        (nested,) = session.exec(strategies.call_source("check", arguments)).calls
    assert direct.status == nested.status == ("ok" if is_valid else "failed"), direct.output
    assert exactly(direct.input) == exactly(nested.input) == exactly(arguments)
    assert exactly(received) == exactly([arguments] * 2 if is_valid else [])
    if not is_valid:
        assert all(call.output.startswith("Invalid arguments") for call in (direct, nested))


@given(strategies.cells())
def test_a_cell_ends_as_the_rules_of_javascript_say(session_with, cell):
    with session_with(*cell.tools) as session:
        result = session.exec(cell.source)
    assert (result.status, result.value, result.output) == (cell.status, cell.value, cell.output)
    assert tuple((call.name, call.input, call.status) for call in result.calls) == cell.calls
