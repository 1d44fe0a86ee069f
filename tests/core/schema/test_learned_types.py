import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rendering import record
from support import counting_work

from codemode import CellLibrary, Limits, Runtime, StorageError, Tool, sync
from codemode._core.cells.direct import _literal

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

ORDER = "{ id: number; total: number; }"
FIND = "(await tools.tool_search({query: 'get'})).tools[0].declaration"


def giving(*results, name="get", description="", **options):
    """A tool that gives these in turn, and then the last one."""
    rest = list(results)

    def handle(args, ctx):
        return rest.pop(0) if len(rest) > 1 else rest[0]

    return Tool(name, description, {"type": "object"}, handle, deferred=True, **options)


def result_in(declarations):
    return declarations.partition("): Promise<")[2].partition(">;\n")[0]


async def learned(*results, arguments=None, **options):
    async with Runtime([giving(*results, **options)], learn_types=True) as runtime:
        session = runtime.session()
        for _ in results:
            assert (await session.call("get", arguments)).success
        return result_in(await session.declarations())


@on_asyncio
@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (["a", 1, None], "string | number | null"),
        ([{"id": 1, "note": "x"}, {"id": None}], "{ id: number | null; note?: string; }"),
        ([[], [{"id": 1}, {"id": 2, "tags": []}]], "{ id: number; tags?: unknown[]; }[]"),
        ([[1], ["a"], {"error": "x"}], "(string | number)[] | { error: string; }"),
        ([1, 2**60, b"x"], "number | bigint | Uint8Array"),
        ([{"width": 1, "height": 2.5}], "{ width: number; height: number; }"),
        (
            [{"sha256": "a", "line1": "b", "p99": 1}],
            "{ sha256: string; line1: string; p99: number; }",
        ),
        ([{"status": "ok", "a@b.example": "x"}], "{ status: string; [key: string]: string; }"),
        ([{"mark": 1, "page": 2}, {"olga": 1}], "Record<string, number>"),
        ([{"olga": 1}, {"error": "x"}], "{ error: string; } | Record<string, number>"),
        ([{"olga": 1, "ivan": "n/a"}], "{ [key: string]: string | number; }"),
        ([{"id": 1, "olga": 1, "ivan": 2, "ada": 3}], "{ id: number; [key: string]: number; }"),
        ([{}], "Record<string, unknown>"),
    ],
)
async def test_results_are_merged(results, expected):
    assert await learned(*results) == expected


@on_asyncio
@pytest.mark.parametrize(
    "keys",
    [
        ["ada@example.com"],
        ["alice", "bob"],
        ["Alice"],
        ["Ada Lovelace", "bob"],
        ["user_alice", "user_bob"],
        ["user_42"],
        ["PROJ-12"],
        ["U024BE7LH"],
        ["cus_NffrFeUfNVxHib"],
        ["c56a4180-65aa-42ec-a945-5fd21dec0538"],
        ["2026-01-31", "17"],
        ["10.0.0.1", "/home/ada/plan.txt", "acme.example"],
        ["Paris", "London", "admin"],
        ["张伟"],
        ["*/ ``` \n"],
    ],
    ids=ascii,
)
async def test_keys_that_are_data_are_never_shown(keys):
    assert await learned(dict.fromkeys(keys, 1)) == "Record<string, number>"
    nested = [{"id": 1, "owners": {key: {"id": 1}}} for key in keys]
    assert await learned(nested) == "{ id: number; owners: { [key: string]: { id: number; }; }; }[]"


@on_asyncio
async def test_the_call_and_the_definition_are_evidence_about_keys():
    counts = "Record<string, number>"
    assert await learned({"page": 1}, arguments={"users": ["Page"]}) == counts
    assert "root" not in await learned({"root": {"login": "root"}})
    assert await learned({"id": 1, "votes_by_user": {"max": 1}}) == (
        f"{{ id: number; votes_by_user: {counts}; }}"
    )
    assert await learned({"quokkas": 1}) == counts
    assert await learned({"quokkas": 1}, description="Count a quokka.") == "{ quokkas: number; }"


async def test_it_is_shown_as_observed_told_once_and_never_enforced():
    tool = giving({"id": 1, "total": 2}, {"id": 1, "total": 2}, "other")
    async with Runtime([tool], learn_types=True) as runtime:
        session, before = runtime.session("s"), runtime.description
        first = await session.exec("await tools.get(); 1")
        assert f"Note: get was observed to return {ORDER}" in first.text
        for cell in (FIND, "ALL_TOOLS[0].declaration"):
            declaration = (await session.exec(cell)).value
            assert f"Promise<{ORDER}>" in declaration and "As observed" in declaration
        again = await runtime.session("s").exec("await tools.get(); await tools.get()")
        assert again.value == "other" and "observed" not in again.text
        assert runtime.description == session.description == before
        assert tool.output_schema is None


@on_asyncio
async def test_only_what_a_cell_gets_from_a_tool_that_declares_nothing_is_learned():
    async def redact(call, ctx, next):
        return {"id": (await next())["id"]}

    async def vague() -> dict:
        return {"id": 1, "secret": "x"}

    tools = [vague, giving({"id": 1}, output_schema=record(id={"type": "number"}))]
    cell = "await tools.get(); await tools.vague(); await tools.vague({no: 1}).catch(() => 1)"
    async with Runtime(tools, learn_types=True, middleware=[redact]) as runtime:
        notes = [line for line in (await runtime.run(cell)).text.splitlines() if "observed" in line]
    assert notes == ["Note: vague was observed to return { id: number; }"]
    async with Runtime(tools) as runtime:
        assert "observed" not in (await runtime.run(cell)).text


@on_asyncio
async def test_a_saved_cell_is_learned_too(tmp_path):
    (tmp_path / "get.js").write_text('// @tool: {"description": "x"}\nreturn {id: 1, total: 2};')
    async with Runtime(providers=[CellLibrary(tmp_path)], learn_types=True) as runtime:
        assert ORDER in (await runtime.run("await tools.get()")).text


@pytest.mark.parametrize(
    ("mode", "groups", "is_shared"),
    [
        (True, (None, None), False),
        (True, ("acme", "acme"), True),
        (True, ("acme", "other"), False),
        ("shared", (None, None), True),
        ("shared", ("acme", None), False),
    ],
)
async def test_sessions_share_only_if_the_host_says_so(mode, groups, is_shared, tmp_path):
    options = {"learn_types": mode, "storage": f"sqlite:///{tmp_path}/db"}
    for is_first in (True, False):
        async with Runtime([giving({"id": 1, "total": 2})], **options) as runtime:
            one, other = (
                runtime.session(id, share_types=g) for id, g in zip("ab", groups, strict=True)
            )
            if is_first:
                await one.call("get")
            assert ORDER in (await one.exec(FIND)).value
            assert (ORDER in (await other.exec(FIND)).value) is is_shared
            assert (ORDER in runtime.declarations()) is (is_shared and not groups[0])


@on_asyncio
async def test_it_is_kept_until_the_definition_changes_or_the_session_is_deleted(database_url):
    def start(**options):
        return Runtime([giving({"id": 1}, **options)], learn_types=True, storage=database_url)

    async def known(**options):
        async with start(**options) as runtime:
            return result_in(await runtime.session("s").declarations())

    async with start() as runtime:
        session = runtime.session("s", limits=Limits(max_store_bytes=100))
        assert (await session.exec("await tools.get(); store('a', 1)")).success
    assert await known() == "{ id: number; }"
    assert await known(description="New.") == "unknown"
    async with start() as runtime:
        await runtime.session("s").delete()
    assert await known() == "unknown"


@on_asyncio
async def test_replicas_add_to_what_each_other_learned(tmp_path):
    def start(result):
        return Runtime([giving(result)], learn_types="shared", storage=f"sqlite:///{tmp_path}/db")

    async with start(1) as late:
        async with start("a") as early:
            await early.session().call("get")
        await late.session().call("get")
    async with start(None) as runtime:
        assert result_in(runtime.declarations()) == "string | number"


@pytest.mark.parametrize("broken", ["load", "store_all"])
async def test_it_learns_on_when_storage_fails(broken, monkeypatch, caplog):
    async def fail(*args, **options):
        raise StorageError("It is down.")

    monkeypatch.setattr(f"codemode._core.storage.memory.MemoryStorage.{broken}", fail)
    async with Runtime([giving({"id": 1, "total": 2})], learn_types="shared") as runtime:
        assert ORDER in (await runtime.run("await tools.get()")).text
    assert "were not saved: It is down." in caplog.text


@on_asyncio
async def test_size_is_bounded():
    deep = wide = 1
    for _ in range(100):
        deep = {"id": 1, "next": [deep]}
    names = [f"name_{a}{b}" for a in "aeiou" for b in "bcdfgh"]
    for _ in range(3):
        wide = {"id": 1} | dict.fromkeys(names, wide)
    growing = [{"id": "x", f"{name}_{end}": 1} for name in names for end in "aeiou"]
    for results in ([deep], [wide], growing):
        assert 20 < len(await learned(*results)) < 3000


@on_asyncio
async def test_a_large_result_is_read_whole_off_the_loop_and_then_costs_next_to_nothing():
    rows = [*({"id": n, "name": "x"} for n in range(20_000)), {"id": None}]
    counts = {}
    for mode in (False, True):
        async with Runtime([giving(rows)], learn_types=mode) as runtime:
            session = runtime.session()
            for turn in range(3):
                with counting_work() as counts[mode, turn]:
                    await session.call("get")
            known = result_in(await session.declarations())
    assert known == "{ id: number | null; name?: string; }[]"
    assert counts[True, 0]["on the loop"] < counts[False, 0]["on the loop"] + 3000
    assert counts[True, 2]["calls"] < counts[False, 2]["calls"] + 20


def test_a_bad_option_is_refused():
    with pytest.raises(ValueError, match="learn_types is"):
        Runtime(learn_types="yes")
    with pytest.raises(TypeError, match="share_types names"):
        Runtime().session(share_types=True)


def test_the_commands_show_what_a_run_learned(command, tmp_path):
    (tmp_path / "mine.py").write_text("def get(): return {'id': 1, 'total': 2}\ndef other(): ...")
    flags = "--tools", "mine", "--learn-types", "--storage", "sqlite:///types.db"
    assert command("run", "-e", "tools.get()", *flags).returncode == 0
    assert ORDER in command("types", *flags).stdout
    searched = command("search", "get other", *flags)
    assert ORDER in searched.stdout and "No known result: other\n" in searched.stderr
    report = json.loads(command("doctor", "--json", *flags).stdout)
    assert (report["ranker"], report["sources"][0]["unknown_results"]) == ("BM25", ["other"])
    assert "needs the --storage" in command("types", *flags[:3]).stderr


KEYS = st.sampled_from(
    [
        "id",
        "name",
        "total",
        "items",
        "olga",
        "a@b.example",
        "7",
        "constructor",
        "toString",
        "length",
    ]
) | st.sampled_from(["id", "items", "__proto__", "", "*/", "new"])
SCALARS = st.sampled_from([None, True, 0, 1.5, 1e300, 2**53, -(2**70), "", "text", b"ab"])
VALUES = st.recursive(
    SCALARS, lambda part: st.lists(part, max_size=3) | st.dictionaries(KEYS, part, max_size=4)
)


@pytest.mark.parametrize("tight", [False, True])
def test_every_observed_result_is_assignable_to_the_learned_type(tsc, tight, monkeypatch):
    if tight:
        for limit, value in (("MAX_DEPTH", 3), ("MAX_FIELDS", 3), ("MAX_PARTS", 8)):
            monkeypatch.setattr(f"codemode._core.learning.shapes.{limit}", value)
    texts, pending = {}, []

    async def get():
        return pending.pop(0)

    with sync.Runtime([get], learn_types=True) as runtime:

        @given(st.lists(VALUES | st.dictionaries(KEYS, VALUES, max_size=4), min_size=1, max_size=5))
        def observe(results):
            pending[:] = results
            with runtime.session() as session:
                seen = [session.call("get").output for _ in results]
                literals = ", ".join(map(_literal, seen))
                check = f"const seen: Awaited<ReturnType<typeof tools.get>>[] = [{literals}];\n"
                texts[f"case{len(texts)}"] = session.declarations() + check + "export {};\n"

        observe()
    assert sum("Promise<unknown>" in text for text in texts.values()) < len(texts) / 10
    wrong = texts["case0"].replace("= [", "= [Symbol(), ")
    files = {f"{name}.ts": text for name, text in (texts | {"wrong": wrong}).items()}
    complaints = tsc.check(files, "--target", "esnext")
    assert {file for file, _ in complaints} == {"wrong.ts"}, complaints
