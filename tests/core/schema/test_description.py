import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from rendering import declarations, description, make_tool, record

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
    assert MORE in text


def test_tools_that_just_fit_are_all_shown():
    tools = catalog(5)
    full = description(*tools)
    assert description(*tools, max_tokens=-(-len(full.encode()) // 4)) == full


def test_oversized_tool_costs_the_others_nothing():
    small = catalog(1)[0]
    huge = make_tool("huge", gives=small.output_schema, description="word " * 20_000)
    text = description(huge, small)
    assert "huge" not in text
    assert declarations(small) in text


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
    return Counter(re.findall(r'tools: \{ "?([\w-]+?)__', text))


def test_sources_share_the_budget_and_each_is_named():
    big = [make_tool(f"aaa__tool_{n}", description="word " * 40) for n in range(300)]
    text = description(*big, *catalog(400), max_tokens=3000)
    counts = sources_declared(text)
    assert len(counts) == 21 and max(counts.values()) <= 5
    tight = description(*big, *catalog(400), max_tokens=800)
    assert 0 < len(sources_declared(tight)) < 21
    assert [source for source in counts if f"`{source}__` (" not in tight] == []


def test_a_source_of_large_tools_is_shown_by_its_smallest():
    large = [make_tool(f"big__{n}", description="word " * 2000) for n in range(9)]
    assert "big__zzz(" in description(*large, make_tool("big__zzz"), *catalog(400), max_tokens=2000)


def test_the_hosts_own_tools_are_not_crowded_out():
    own = [make_tool(name, description="word " * 40) for name in ("shell", "view", "write_file")]
    text = description(*own, *catalog(400), max_tokens=2000)
    assert [tool.name for tool in own if f"{tool.name}(" not in text] == []


def test_most_real_servers_have_a_tool_declared(corpus):
    entries = json.loads((corpus / "retrieval/livemcpbench-tools.json").read_bytes())
    tools = [
        make_tool(f"{name}__{t['name']}", t["inputSchema"], description=t["description"] or "")
        for entry in entries
        for name, server in entry["tools"].items()
        for t in server["tools"]
    ]
    counts = sources_declared(description(*tools, has_providers=True))
    print(f"\n{counts.total()} tools of {len(counts)} servers")
    assert len(counts) >= 45
