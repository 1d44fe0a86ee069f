import itertools

import anyio
import pytest
from calling import Listed, constant

from codemode import Provider, Runtime, tool

pytestmark = pytest.mark.anyio


class Searchable(Provider):
    found = ()

    @tool
    async def tool_search(self):
        self.found = (constant("weather", "rain"),)

    def described_tools(self):
        return [self.tool_search]

    def available_tools(self):
        return self.found


async def test_activated_tool_is_reached_and_the_description_stays():
    runtime = Runtime(providers=[Searchable()])
    before = runtime.description
    async with runtime, runtime.session() as session:
        assert (await session.call("weather")).status == "failed"
        result = await session.exec("await tools.tool_search(); await tools.weather()")
        assert result.value == (await session.call("weather")).output == "rain"
        assert runtime.description == session.description == before
        assert "weather" in runtime.declarations()
    assert "Shared MCP Types:" in before


async def test_flags_come_from_the_tool_that_wins():
    def parallel(name, value):
        return constant(name, value, concurrency="parallel")

    first = Listed(parallel("a", "first"), parallel("b", "first"), constant("c", "first"))
    second = Listed(constant("b", "second"), parallel("c", "second"), parallel("d", "second"))
    async with Runtime([constant("a", "own")], providers=[first, second]) as runtime:
        result = await runtime.run("Promise.all([...'abcd'].map(name => tools[name]()))")
        assert result.value == ["own", "first", "first", "second"]
        assert [name for name in "abcde" if runtime.supports_parallel(name)] == ["b", "d"]


async def test_alias_never_hides_a_tool_in_any_order():
    descriptions = set()
    for names in itertools.permutations(["get-it", "get.it", "put-it"]):
        tools, provider = [constant(n, n) for n in names], Listed(constant("put_it", "put_it"))
        async with Runtime(tools, providers=[provider]) as runtime:
            descriptions.add(runtime.description)
            result = await runtime.run(
                "Promise.all(['get_it', 'get.it', 'put_it', 'put-it'].map(n => tools[n]()))"
            )
        assert result.value == ["get-it", "get.it", "put_it", "put-it"]
    assert len(descriptions) == 1


async def test_hidden_tool_is_not_called_listed_or_suggested():
    runtime = Runtime([constant("read"), constant("delete")])
    async with runtime, runtime.session(allow=["read"]) as session:
        assert (await session.call("delete")).status == "failed"
        assert "delete" not in (await session.call("delet")).output + session.description
        assert (await session.exec("ALL_TOOLS.map(t => t.name)")).value == ["read"]


async def test_prewarmed_provider_starts_once_and_closes_after_its_last_user():
    provider = Listed()
    async with anyio.create_task_group() as group:
        group.start_soon(provider.prewarm)
        group.start_soon(provider.prewarm)
    async with Runtime(providers=[provider]) as runtime:
        async with runtime.session(providers=[provider]):
            pass
        assert provider.history == ["start"]
    assert provider.history == ["start", "close"]


async def test_provider_starts_again_only_once_it_has_closed():
    closing, release = anyio.Event(), anyio.Event()

    class Slow(Listed):
        async def aclose(self):
            closing.set()
            await release.wait()
            await super().aclose()

    async def use():
        async with runtime.session(providers=[provider]):
            pass

    provider = Slow()
    async with Runtime() as runtime, anyio.create_task_group() as group:
        group.start_soon(use)
        await closing.wait()
        group.start_soon(use)
        await anyio.wait_all_tasks_blocked()
        release.set()
    assert provider.history == ["start", "close", "start", "close"]


async def test_failed_start_raises_and_closes_the_others():
    class Down(Provider):
        async def start(self):
            raise ConnectionError

    good = Listed()
    with pytest.raises(ConnectionError):
        async with Runtime(providers=[good, Down()]):
            pass
    assert good.history == ["start", "close"]


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
async def test_panic_in_a_provider_aborts_only_what_it_could_have_served(kind, caplog):
    class Broken(Provider):
        def available_tools(self):
            raise kind("secret")

    async with Runtime(providers=[Broken(), Listed(constant("b", 1))]) as runtime:
        result = await runtime.run("[await tools.a().catch(e => e.message), await tools.b()]")
    assert result.value == ["aborted", 1]
    assert "secret" in caplog.text


def test_allow_refuses_tools_in_place_of_their_names():
    @tool
    def delete(path: str):
        raise AssertionError("It was taken for a predicate.")

    runtime = Runtime([delete])
    with pytest.raises(TypeError, match=r"as in \['delete'\]"):
        runtime.session(allow=delete)
    with pytest.raises(TypeError, match="names of tools, as strings, not <Tool delete>"):
        runtime.session(allow=[delete])


def test_tools_that_are_no_list_are_refused():
    with pytest.raises(TypeError, match=r"must be a list.*not <module 'itertools'"):
        Runtime(itertools)


async def test_a_tool_called_on_its_server_is_pointed_to():
    async with Runtime([constant("github__search", 1), constant("search", 2)]) as runtime:
        assert "await tools.github__search(...)" in (await runtime.run("github.search()")).text
