import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from rendering import declarations, description, make_tool, record

from codemode._core.catalog.names import alias_of

GLOBALS = [
    *("tools.", "ALL_TOOLS", "text(", "console.log(", "image(", "audio(", "generatedImage("),
    *("store(", "load(", "notify(", "exit(", "setTimeout", "clearTimeout", "// @exec:"),
]
MORE = "More tools"


def catalog(count):
    def gives(n):
        row = record(id={"type": ["string", "null", "integer"]}, kind={"const": n % 3})
        return {"$ref": "#/$defs/Row", "$defs": {"Row": row}}

    return [
        make_tool(f"server{n % 20}__read_{n:05}", gives=gives(n), description="Liest Zeilen…")
        for n in range(count)
    ]


def test_names_every_global_and_declares_nothing_of_its_own():
    text = description()
    assert [name for name in GLOBALS if name not in text] == []
    assert "declare const" not in text


@pytest.mark.parametrize("can_yield", [True, False])
def test_yielding_is_mentioned_only_where_it_works(can_yield):
    text = description(can_yield=can_yield)
    assert {word in text for word in ("`wait`", "yield_control", "yield_time_ms")} == {can_yield}


@pytest.mark.parametrize("has_providers", [True, False])
def test_providers_bring_the_mcp_types_and_a_notice(has_providers):
    text = description(make_tool(), has_providers=has_providers)
    assert {"Shared MCP Types:" in text, MORE in text} == {has_providers}


def test_mcp_types_compile_beside_a_schema_of_the_same_name(tsc):
    gives = {"$ref": "#/$defs/ContentBlock", "$defs": {"ContentBlock": {"type": "string"}}}
    text = description(make_tool(gives=gives), has_providers=True)
    code = "".join(block.partition("```")[0] for block in text.split("```ts")[1:])
    assert tsc.check({"tools.d.ts": code}) == {}


def test_deferred_tools_appear_only_as_groups():
    names = ["github__merge", "github__fork", "slack__post", "purge_cache"]
    text = description(make_tool("shown"), *(make_tool(name, deferred=True) for name in names))
    assert "`github__` (2), `slack__` (1). `await tools.tool_search(" in text
    assert [name for name in names if name in text] == []


@pytest.mark.parametrize("max_tokens", [*range(540, 700, 13), 2_000])
def test_stays_within_its_budget(max_tokens):
    text = description(*catalog(100), max_tokens=max_tokens)
    assert len(text.encode()) <= 4 * max_tokens
    assert "tool_search" in text


def test_tools_that_just_fit_are_all_shown():
    tools = catalog(5)
    full = description(*tools)
    assert description(*tools, max_tokens=-(-len(full.encode()) // 4)) == full


def test_an_oversized_tool_is_given_in_brief_and_costs_the_others_nothing():
    small = catalog(1)[0]
    huge = make_tool("huge", gives=small.output_schema, description="Big. " + "word " * 20_000)
    text = description(huge, small)
    assert "huge(args?: {}): Promise<{ id: string | null | number; kind: 0; }>; // Big.\n" in text
    assert "// Liest Zeilen…\nserver0__read_00000(args?: {}): Promise<Row>;" in text


@pytest.mark.parametrize(("max_tokens", "levels"), [(1300, "name brief"), (3000, "brief full")])
def test_every_tool_is_named_before_any_gets_more(tsc, max_tokens, levels):
    tools = [make_tool(f"s{n % 3}__t{n}", description="One. " + "more " * 50) for n in range(99)]
    text = description(*tools, max_tokens=max_tokens)
    assert [tool.name for tool in tools if not re.search(rf"\b{tool.name}\b", text)] == []
    marks = {"name": "Other tools: ", "brief": "; // One.", "full": "// One. more"}
    assert [level for level, mark in marks.items() if mark in text] == levels.split()
    assert tsc.check({"tools.d.ts": text.split("```ts")[1].partition("```")[0]}) == {}


def test_a_comment_that_many_fields_share_is_given_once():
    usual = "The account that owns the repository, which may be a user or an organisation."
    notes = [usual] * 5 + ["Another\nmeaning ```", ""]
    owners = [record(owner={"type": "string", "description": note}) for note in notes]
    text = description(*(make_tool(f"t{n}", takes) for n, takes in enumerate(owners)))
    assert text.count(usual) == 1 and "t0(args: { owner: string; })" in text
    assert "// Another\n// meaning '''\nowner: string;" in text
    assert "t6(args: {\nowner: string; // -\n})" in text


@pytest.mark.parametrize("max_tokens", [10_000, 10**6])
def test_the_description_of_real_servers_compiles(corpus, tsc, max_tokens):
    tools = [
        make_tool(
            f"{path.stem}__{t['name']}",
            t["inputSchema"],
            t.get("outputSchema"),
            t.get("description") or "",
        )
        for path in sorted((corpus / "catalogs").glob("*.json"))
        for t in json.loads(path.read_bytes())["tools"]
    ]
    code = description(*tools, max_tokens=max_tokens).split("```ts")[1].partition("```")[0]
    assert tsc.check({"tools.d.ts": code}) == {}


def test_a_declaration_says_if_its_tool_needs_approval():
    tools = make_tool("a", approval=True), make_tool("b", approval=print), make_tool("c")
    assert "// Needs approval.\na(" in description(*tools)
    assert "/** May need approval. */\nb(" in declarations(*tools)


def test_same_bytes_in_any_order():
    tools = catalog(60)
    assert description(*tools, max_tokens=900) == description(*tools[::-1], max_tokens=900)
    assert declarations(*tools) == declarations(*tools[::-1])


def test_same_bytes_in_any_process():
    program = (
        "from test_description import *;"
        "print(ascii([description(*catalog(60), max_tokens=900), declarations(*catalog(60))]))"
    )
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", program],
            cwd=Path(__file__).parent,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in ("1", "2")
    }
    assert len(texts) == 1


def test_ten_thousand_tools_are_described_within_the_budget():
    tools = catalog(10_000)
    text = description(*tools)
    assert len(text.encode()) <= 40_000


def sources_declared(text):
    return Counter(re.findall(r'(?m)^"?([\w-]+?)__\S+\(', text))


def test_sources_share_the_budget_and_each_is_named():
    big = [make_tool(f"aaa__tool_{n}", description="word " * 40) for n in range(300)]
    counts = sources_declared(description(*big, *catalog(400), max_tokens=6000))
    assert len(counts) == 21 and max(counts.values()) <= 6
    tight = description(*big, *catalog(400), max_tokens=1000)
    assert [source for source in counts if f"`{source}__` (" not in tight] == []


def test_the_hosts_own_tools_are_not_crowded_out():
    own = [make_tool(name, description="word " * 40) for name in ("shell", "view", "write_file")]
    text = description(*own, *catalog(400), max_tokens=2000)
    assert [tool.name for tool in own if f"{tool.name}(" not in text] == []


def test_every_tool_of_many_real_servers_is_named(corpus):
    entries = json.loads((corpus / "retrieval/livemcpbench-tools.json").read_bytes())
    tools = [
        make_tool(f"{name}__{t['name']}", t["inputSchema"], description=t["description"] or "")
        for entry in entries
        for name, server in entry["tools"].items()
        for t in server["tools"]
    ]
    text = description(*tools, has_providers=True)
    assert [t.name for t in tools if t.name not in text and alias_of(t.name) not in text] == []
