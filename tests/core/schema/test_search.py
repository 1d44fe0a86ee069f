import json

import pytest
from rendering import make_tool, record

from codemode import Limits, Provider, Runtime, Tool

pytestmark = pytest.mark.anyio


def hidden(name, description="", takes=None):
    return make_tool(name, takes, description=description, deferred=True)


class Changing(Provider):
    def __init__(self, *tools):
        self.tools = list(tools)

    def available_tools(self):
        return self.tools


async def found(session, query, **arguments):
    call = await session.call("tool_search", {"query": query, **arguments})
    return [match["name"] for match in call.output["tools"]]


SHELF = [
    hidden("list_pull_requests", "Those of a repository."),
    hidden("list_issues", "Not pull requests: for these, list pull requests with the other tool."),
    hidden("get-weather", "Gives forecasts.", record(postalCode={"type": "string"})),
    hidden("crm__delete_contact", "Erases a person."),
    hidden("tianqi", "查询城市的天气预报"),
    hidden("pogoda", "Возвращает прогноз погоды"),
    hidden("meteo", "Donne les prévisions météorologiques"),
    hidden("mausam", "मौसम की जानकारी"),
]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("listPullRequests", "list_pull_requests"),
        ("tools.list_issues", "list_issues"),
        ("open PRs", "list_pull_requests"),
        ("forecasting", "get_weather"),
        ("postal code", "get_weather"),
        ("delete_contact", "crm__delete_contact"),
        ("remove somebody", "crm__delete_contact"),
        ("天气", "tianqi"),
        ("погода", "pogoda"),
        ("PREVISION", "meteo"),
        ("मौसम", "mausam"),
    ],
)
async def test_the_best_tool_comes_first(query, best):
    async with Runtime(SHELF) as runtime:
        assert (await found(runtime.session(), query))[0] == best


async def test_a_cell_searches_and_calls_in_one_go():
    point = {"$ref": "#/$defs/Point"}
    schema = record(start=point, end=point) | {"$defs": {"Point": record(x={"type": "number"})}}
    distance = Tool(
        "distance", "Measure.", schema, lambda a, _: a["end"]["x"] - a["start"]["x"], deferred=True
    )
    async with Runtime([distance, *SHELF]) as runtime:
        before = runtime.description
        result = await runtime.run("""
            const [best] = (await tools.tool_search({query: "measuring", limit: 1})).tools;
            [best, await tools[best.name]({start: {x: 1}, end: {x: 4}})]""")
        assert runtime.description == before
    declaration = (
        "type Point = { x: number; };\n/** Measure. */\ndeclare const tools: "
        "{ distance(args: { start: Point; end: Point; }): Promise<unknown>; };"
    )
    match = {"name": "distance", "description": "Measure.", "declaration": declaration}
    assert result.value == [match, 3]


@pytest.mark.parametrize(
    ("options", "exists"),
    [
        ({"tools": [make_tool()]}, False),
        ({"tools": [hidden("f")]}, True),
        ({"providers": [Provider()]}, True),
        ({"tools": [make_tool()], "limits": Limits(max_description_tokens=10)}, True),
    ],
)
async def test_search_exists_only_where_something_can_be_deferred(options, exists):
    async with Runtime(**options) as runtime:
        assert (await runtime.run("'tool_search' in tools")).value is exists
        assert ("tool_search" in runtime.description) is exists
        assert ("tool_search" in runtime.declarations()) is exists


@pytest.mark.parametrize("source", ["registered", "provider"])
async def test_a_tool_of_that_name_replaces_it(source):
    own = Tool("tool_search", "My own.", {}, lambda args, ctx: "mine")
    tools, providers = ([own], []) if source == "registered" else ([], [Changing(own)])
    limits = Limits(max_description_tokens=10)
    async with Runtime([*SHELF, *tools], providers=providers, limits=limits) as runtime:
        assert (await runtime.run("tools.tool_search({query: 'x'})")).value == "mine"
        assert ("My own." in runtime.description) is (source == "registered")


async def test_search_follows_providers_precedence_and_allow():
    provider = Changing(make_tool("mail_read"), make_tool("mail_send", description="shadowed"))
    async with Runtime([make_tool("mail_send")], providers=[provider]) as runtime:
        session = runtime.session()
        assert sorted(await found(session, "mail")) == ["mail_read", "mail_send"]
        assert await found(session, "shadowed") == []
        provider.tools = [make_tool(f"mail_{n}") for n in range(200)]
        assert "mail_read" not in await found(session, "mail_read", limit=1000)
        assert len(await found(session, "mail", limit=1000)) == 100
        assert await found(runtime.session(allow=["mail_199"]), "mail_7", limit=1) == ["mail_199"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({"query": " "}, "blank"), ({}, "query"), ({"query": "x", "limit": 0}, "limit")],
)
async def test_a_bad_query_says_why(arguments, named):
    async with Runtime(SHELF) as runtime:
        call = await runtime.session().call("tool_search", arguments)
    assert call.status == "failed" and named in call.output


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_recall_on_toole(corpus):
    data = json.loads((corpus / "retrieval/metatool-toole.json").read_bytes())
    tools = [hidden(entry["name"], entry["description"]) for entry in data["tools"]]
    hits = 0
    async with Runtime(tools) as runtime, runtime.session() as session:
        for case in data["queries"]:
            names = await found(session, case["query"], limit=5)
            hits += case["gold"][0].replace("&", "_") in names
    print(f"\nrecall@5: {hits / len(data['queries']):.3f}")
    assert hits / len(data["queries"]) >= 0.66


EVERYDAY = {
    "merge a PR": "github__merge_pull_request",
    "listPullRequests": "github__list_pull_requests",
    "list open PRs": "github__list_pull_requests",
    "make a new folder": "filesystem__create_directory",
    "read a file": "filesystem__read_file",
    "current time": "time__get_current_time",
    "commit my changes": "git__git_commit",
    "create a jira ticket": "atlassian__jira_create_issue",
    "click a button": "playwright__browser_click",
    "fetch a url": "fetch__fetch",
    "fork repo": "github__fork_repository",
    "active alarms": "aws_cloudwatch__get_active_alarms",
}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_everyday_queries_find_their_tool_in_real_catalogs(corpus):
    tools = [
        hidden(f"{path.stem}__{entry['name']}", entry.get("description", ""), entry["inputSchema"])
        for path in (corpus / "catalogs").glob("*.json")
        for entry in json.loads(path.read_bytes())["tools"]
    ]
    async with Runtime(tools) as runtime, runtime.session() as session:
        top = {query: await found(session, query, limit=3) for query in EVERYDAY}
    print(f"\nfirst: {sum(top[query][0] == EVERYDAY[query] for query in top)} of {len(top)}")
    assert {query: top[query] for query in top if EVERYDAY[query] not in top[query]} == {}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_types_check_a_cell_file_and_search_shows_a_declaration(command, tmp_path, tsc):
    (tmp_path / "mine.py").write_text('def double(value: int) -> int:\n    "Twice as much."')
    assert command("types", "--tools", "mine", "--globals", "-o", "tools.d.ts").returncode == 0
    cell = "const n = await tools.double({ value: 1 });\ntext(n.length);\nawait tools.triple();\n"
    options = ["--checkJs", "--lib", "esnext", "--moduleDetection", "force", "tools.d.ts"]
    assert list(tsc.check({"cell.js": cell}, *options)) == [("cell.js", 2), ("cell.js", 3)]

    assert (
        "double(args: { value: number; })" in command("search", "twice", "--tools", "mine").stdout
    )
    assert command("search", "thrice", "--tools", "mine").returncode == 1
    assert command("search", "twice").returncode == 2


SOURCES = [
    *(hidden(f"git-hub__issue_{n:02}", "Read an issue. At */ length.") for n in range(12)),
    *map(hidden, ["git__log", "git__issue", "git_own", "mail_read", "mail_send", "mailbox"]),
]


async def test_a_search_keeps_to_a_source_or_lists_it():
    async with Runtime(SOURCES) as runtime:
        session = runtime.session()
        assert await found(session, "issue", source="git") == ["git__issue"]
        assert await found(session, "", source="git__") == ["git__issue", "git__log"]
        assert await found(session, "", source="mail") == ["mail_read", "mail_send"]
        for spelling in ("git-hub", "Git_Hub__"):
            assert await found(session, "", source=spelling, limit=1) == ["git_hub__issue_00"]
        narrow = runtime.session(allow=["git__log"])
        for arguments in ({"source": "git-hub"}, {"query": ""}):
            assert "Sources: git." in (await narrow.call("tool_search", arguments)).output


@pytest.mark.parametrize("arguments", [{"source": "git-hub"}, {"query": "issue"}])
async def test_pages_give_each_match_once(arguments):
    async with Runtime(SOURCES) as runtime:
        session, paged, offset = runtime.session(), [], 0
        while offset is not None:
            page = await session.call("tool_search", arguments | {"offset": offset, "limit": 4})
            paged, offset = paged + page.output["tools"], page.output.get("next_offset")
        whole = await session.call("tool_search", arguments | {"limit": 100})
    assert whole.output == {"tools": paged} and len(paged) >= 12


@pytest.mark.parametrize(
    ("how", "rest"),
    [
        ({"detail": "signature"}, "(args?: {}): Promise<unknown>; // Read an issue."),
        ({"brief": True}, "(args?: {}): Promise<unknown>; // Read an issue."),
        ({"detail": "name"}, ""),
    ],
)
async def test_less_detail_is_a_line_each(how, rest):
    async with Runtime(SOURCES) as runtime:
        call = await runtime.session().call("tool_search", {"source": "git-hub", **how})
    assert len(call.output["tools"]) == 12
    assert call.output["tools"][0]["declaration"] == f"git_hub__issue_00{rest}"
