"""Search by meaning. Tests of the real model need CODEMODE_SEARCH_MODEL, its name or folder."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from rendering import make_tool
from test_search import SHELF, Changing, found, hidden

from codemode import Runtime, sync
from codemode.search import Semantic

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

TOPICS = [("rain", "umbrella"), ("mail", "letter"), ("money", "pay", "salary")]
TOOLS = [
    hidden("rain"),
    hidden("send_mail", "Send mail."),
    hidden("salary", "Money."),
    hidden("pay"),
]


class Topics:
    """An embedding with a dimension for each topic."""

    def __init__(self):
        self.texts = []

    def __call__(self, texts):
        self.texts += texts
        return [[sum(word in text for word in topic) for topic in TOPICS] for text in texts]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def model():
    if not (name := os.environ.get("CODEMODE_SEARCH_MODEL")):
        pytest.skip("needs CODEMODE_SEARCH_MODEL, such as Xenova/all-MiniLM-L6-v2")
    return name


async def search(runtime, query):
    return (await runtime.session().call("tool_search", {"query": query})).output


async def test_meaning_finds_what_words_miss_and_an_exact_name_is_still_first():
    provider = Changing()
    async with Runtime(TOOLS, providers=[provider], search=Semantic(Topics())) as runtime:
        session = runtime.session()
        assert await found(session, "take an umbrella?") == ["rain"]
        assert await found(session, "salary") == ["salary", "pay"]
        assert await found(session, "pay") == ["pay", "salary"]
        assert await found(session, "nothing") == []
        provider.tools = [make_tool("post__mail")]
        assert await found(session, "letter", source="post") == ["post__mail"]
        assert await found(runtime.session(allow=["send_mail"]), "letter") == ["send_mail"]


def test_the_blocking_runtime_takes_a_ranker():
    with sync.Runtime(TOOLS, search=Semantic(Topics())) as runtime:
        assert runtime.run("(await tools.tool_search({query: 'letter'})).tools.length").value == 1


async def test_until_vectors_are_ready_a_search_says_that_it_used_words():
    gate, ready = anyio.Event(), anyio.Event()

    async def embed(texts):
        await gate.wait()
        return Topics()(texts)

    ranker = Semantic(embed, wait_seconds=0, on_progress=lambda n, of: n == of and ready.set())
    async with Runtime(TOOLS, search=ranker) as runtime:
        early = await search(runtime, "mail")
        assert early["tools"][0]["name"] == "send_mail" and "words alone" in early["note"]
        gate.set()
        await ready.wait()
        while "note" in (late := await search(runtime, "letter")):
            pass
        assert late["tools"][0]["name"] == "send_mail"


async def test_closing_does_not_wait_for_vectors():
    begun = anyio.Event()

    async def embed(texts):
        begun.set()
        await anyio.sleep_forever()

    with anyio.fail_after(20):
        async with Runtime(TOOLS, search=Semantic(embed)):
            await begun.wait()


async def test_a_resumed_cell_sees_the_ranking_that_it_saw(tmp_path):
    tools, storage = [*TOOLS, make_tool("ask", approval=True)], f"sqlite:///{tmp_path}/db"
    cell = "const r = await tools.tool_search({query: 'letter'}); await tools.ask(); r.tools.length"
    async with Runtime(tools, search=Semantic(Topics()), storage=storage) as runtime:
        paused = await runtime.session("s").exec(cell)
    async with Runtime(tools, storage=storage) as runtime:
        done = await runtime.session("s").resume(paused.cell_id, approve=[paused.approvals[0].id])
    assert done.value == 1


@on_asyncio
async def test_vectors_are_cached_by_content_and_model():
    async def embedded(tools, key):
        embed = Topics()
        async with Runtime(tools, search=Semantic(embed, cache_key=key)) as runtime:
            assert await found(runtime.session(), "umbrella") == ["rain"]
        return embed.texts[:-1]

    assert len(await embedded(TOOLS, "one")) == 4
    assert await embedded(TOOLS, "one") == []
    assert await embedded([*TOOLS[:3], hidden("pay", "Now.")], "one") == ["pay: Now."]
    assert len(await embedded(TOOLS, "two")) == 4
    assert await embedded(TOOLS, None) == await embedded(TOOLS, None) != []


async def test_sessions_with_the_same_tools_embed_them_once():
    embed = Topics()
    async with Runtime(search=Semantic(embed)) as runtime, anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(found, runtime.session(providers=[Changing(*TOOLS)]), "umbrella")
    assert len(embed.texts) == len(TOOLS) + 5


@on_asyncio
async def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("codemode.search.cache.MAX_VECTORS", 3)
    async with Runtime(TOOLS, search=Semantic(Topics(), cache_key="k")) as runtime:
        assert await found(runtime.session(), "umbrella") == ["rain"]
    with closing(sqlite3.connect(tmp_path / "codemode/vectors-1.db")) as database:
        assert database.execute("SELECT count(*) FROM vectors").fetchone() == (3,)


@on_asyncio
@pytest.mark.parametrize("in_the_way", ["codemode", "codemode/vectors-1.db"])
async def test_a_cache_that_cannot_be_used_is_done_without(tmp_path, caplog, in_the_way):
    (tmp_path / in_the_way).parent.mkdir(exist_ok=True)
    (tmp_path / in_the_way).write_text("This is not a database. " * 10)
    async with Runtime(TOOLS, search=Semantic(Topics(), cache_key="k")) as runtime:
        assert await found(runtime.session(), "umbrella") == ["rain"]
    assert caplog.text.count("Vectors are not cached") == 1


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("./no/such/folder", "lacks tokenizer.json"),
        (lambda texts: 1 / 0, "ZeroDivisionError"),
        (lambda texts: [[1.0]], "shape"),
        (lambda texts: [[float("nan")] for _ in texts], "not finite"),
        (lambda texts: [[1.0] * len(texts) for _ in texts], "differ in length"),
    ],
)
async def test_with_no_model_it_says_so_once_and_goes_on_with_words(broken, cause, caplog):
    async with Runtime(TOOLS, search=Semantic(broken)) as runtime:
        for _ in range(2):
            result = await search(runtime, "mail")
            assert result["tools"][0]["name"] == "send_mail" and "not available" in result["note"]
    assert caplog.text.count("Search uses words alone") == 1 and cause in caplog.text


@on_asyncio
async def test_a_model_that_failed_is_tried_again(monkeypatch):
    monkeypatch.setattr("codemode._core.catalog.ranking.RETRY_SECONDS", 0)
    is_up = False
    ranker = Semantic(lambda texts: Topics()(texts) if is_up else None)
    async with Runtime(TOOLS, search=ranker) as runtime:
        assert "note" in await search(runtime, "letter")
        is_up = True
        assert await found(runtime.session(), "letter") == ["send_mail"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Semantic(3),
        lambda: Semantic(""),
        lambda: Semantic(wait_seconds=-1),
        lambda: Semantic(on_progress=True),
        lambda: Runtime(search="semantic"),
    ],
)
def test_a_bad_option_is_refused(make):
    with pytest.raises((TypeError, ValueError), match=" is "):
        make()


def test_the_command_says_when_it_has_no_model(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "mine.py").write_text('def double(value: int):\n    "Twice as much."')
    done = command("search", "twice", "--tools", "mine", "--search", "semantic")
    assert done.returncode == 0 and "double(" in done.stdout
    assert "Ranker: BM25, since Xenova/all-MiniLM-L6-v2 failed" in done.stderr
    assert "No known result: double" in done.stderr


def test_the_command_loads_the_model_from_a_folder(command, tmp_path, model):
    from codemode.search.model import locate

    (tmp_path / "model").mkdir()
    for file in locate(model):
        shutil.copy(file, tmp_path / "model")
    (tmp_path / "mine.py").write_text("def forecast(): ...\ndef invoices(): ...")
    done = command("search", "will it rain", "-n1", "--tools", "mine", "--search-model", "model")
    assert "forecast(" in done.stdout and "Ranker: semantic (model) with BM25" in done.stderr


@on_asyncio
async def test_other_languages_find_what_words_found(model):
    queries = [
        "天气",
        "查询城市",
        "погода",
        "прогноз на завтра",
        "les prévisions",
        "PREVISION",
        "मौसम",
    ]
    async with Runtime(SHELF) as plain, Runtime(SHELF, search=Semantic(model)) as mixed:
        for query in queries:
            by_words = await found(plain.session(), query)
            assert by_words and (await found(mixed.session(), query))[: len(by_words)] == by_words


async def recall(tools, cases, ranker):
    async with Runtime(tools, search=ranker) as runtime, runtime.session() as session:
        hits = 0
        for query, right in cases:
            names = await found(session, query, limit=5, brief=True)
            spelt = {name.replace("&", "_").replace("-", "_") for name in right}
            hits += any(name.rpartition("__")[2] in spelt for name in names)
    print(f"\nrecall@5 by {'meaning' if ranker else 'words'}: {hits / len(cases):.3f}")
    return hits / len(cases)


@on_asyncio
@pytest.mark.timeout(300)
async def test_recall_on_toole(corpus, model):
    data = json.loads((corpus / "retrieval/metatool-toole.json").read_bytes())
    tools = [hidden(entry["name"], entry["description"]) for entry in data["tools"]]
    cases = [(case["query"], case["gold"]) for case in data["queries"]]
    cases = cases if os.environ.get("CODEMODE_ALL_QUERIES") else cases[::5]
    assert await recall(tools, cases, Semantic(model, wait_seconds=None)) >= 0.81


@on_asyncio
@pytest.mark.timeout(300)
async def test_recall_on_real_catalogs(corpus, model):
    tools = [
        hidden(f"{path.stem}__{entry['name']}", entry.get("description", ""), entry["inputSchema"])
        for path in (corpus / "catalogs").glob("*.json")
        for entry in json.loads(path.read_bytes())["tools"]
    ]
    lines = Path(__file__).with_name("queries.txt").read_text().splitlines()
    rows = [line.split(" | ") for line in lines if not line.startswith("#")]
    cases = [(query, names.split()) for query, names in rows]
    by_meaning = await recall(tools, cases, Semantic(model, wait_seconds=None))
    assert await recall(tools, cases, None) < 0.85 <= by_meaning
