import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codemode import Limits, sync

PNG = "{type: 'image', data: 'iVBORw0KGgo=', mimeType: 'image/png'}"


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("await fetch('/orders')", "no fetch. Use one of the `tools`"),
        ("const fs = require('fs')", "cannot require or import"),
        ("await import('fs')", "cannot require or import"),
        ("process.env.HOME", "no process or environment"),
        ("print(1)", "cells are JavaScript"),
        ("await add({a: 1, b: 2})", "await tools.add(...)"),
        ("await functions.add({a: 1, b: 2})", "await tools.add(...)"),
        ("orders.length", "store() and load()"),
        ("orders.map((order) => tools.add(order))", "store() and load()"),
        ("_.add(1, 2)", "cannot require or import"),
        ("await tools.listOrder()", "Did you mean list_orders? Signature: list_orders(args?"),
        ("await tools.list.orders()", "Did you mean list_orders?"),
        ("const {listOrders} = tools;\nawait listOrders()", "Did you mean list_orders?"),
        ("await tools.add(1, 2)", "add(args: { a: number; b: number; })"),
        ("const r = tools.list_orders();\nr.items.map(String)", "r = await tools.list_orders(...)"),
        ("await tools.list_orders({}).items.length", "(await tools.name(args)).field"),
        ("const r = await tools.list_orders();\nr.map(String)", "r.map is not a function"),
        ("text([{}].map((row) => row.id.at('(')))", "cannot read property 'at'"),
        ("text([{}].map((row) => row.trim('(')))", "TypeError: row.trim is not a function"),
        ("const a = {}; a.b(String(1))", "TypeError: String or a.b is not a function"),
        ("const text = 'a';\ntext(text.length)", "own `text` hides the global"),
        ("const { id, text } = { text: 'a' };\ntext(id)", "own `text` hides the global"),
        ("const CSV = 'a';\nCSV.parse(CSV)", "use globalThis.CSV"),
        ("CSV.parse(csv)", "does not declare `csv`"),
        ("HTML.select(html, 'a')", "does not declare `html`"),
        ("await tools.echo({ path })", "does not declare `path`"),
        ("recal()", "Did you mean `recall`?"),
        ("XML.parse('<a><b/></a>').a.b.map(String)", '{arrays: ["item"]}'),
        ("HTML.select('<a>', 'a').map((a) => a.textContent.trim())", "{text, attributes, html}"),
        ("JSON.parse(await tools.list_orders())", "list_orders returned: { items:"),
        ("(await tools.echo({value: '[1]'})).map(String)", "use JSON.parse"),
    ],
)
def test_a_failure_says_what_to_write(run, source, advice):
    result = run(source)
    assert result.error.kind == "script"
    assert advice in result.text


def test_a_wrong_guess_shows_the_line_the_real_shape_and_the_calls(run):
    result = run("const r = await tools.list_orders({page: 2});\ntext(r.orders.length)")
    assert result.text.splitlines()[3:] == [
        "Script error:",
        "TypeError: cannot read property 'length' of undefined",
        "  line 2: text(r.orders.length)",
        "               ^",
        "Hint: list_orders returned: "
        "{ items: { id: number; customer: string; total: number }[]; next_page: null }",
        "Calls already made (any effects stand):",
        '  1. list_orders({"page":2}) ok: '
        '{"items":[{"id":3,"customer":"Émile","total":1200}],"next_page":null}',
    ]


def test_a_report_is_bounded_however_much_happened(run):
    result = run("""
        const wide = Object.fromEntries(Array.from({length: 50}, (_, n) => ["k".repeat(n), [[n]]]));
        await Promise.all(Array.from({length: 500}, () => tools.echo({value: wide})));
        for (let n = 0; n < 500; n++) Promise.reject(new Error("x".repeat(5000)));
        null.x""")
    assert "500 in all (500 echo ok)" in result.text
    assert "…and 495 more" in result.text
    assert len(result.text) < 8000


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("tools.fail({message: 'lost'})", "ToolError: lost (line 1, call 1 to fail)"),
        ("tools.fail({message: 'lost'}).then(text)", "ToolError: lost (line 1, call 1 to fail)"),
        ("tools.fail({message: 'lost'}); await tools.add({a: 1, b: 1})", "ToolError: lost"),
        ("[1].forEach(async () => { await 0;\nthrow new Error('lost') })", "Error: lost (line 2)"),
        ("async function f() { throw 'lost' }; [1].map(f)", "Uncaught lost"),
        ("Promise.reject(new Error('lost')); exit()", "Error: lost (line 1)"),
        ("Promise.reject(new Error('lost')); tools.hang()", "Error: lost (line 1)"),
    ],
)
def test_an_error_that_nobody_handled_is_told_once_and_fails_nothing(run, source, told):
    result = run(f"text('done'); {source}; undefined")
    assert (result.status, result.output) == ("completed", "done")
    assert told in result.text
    assert result.text.count("lost") == 1


@pytest.mark.parametrize(
    "source",
    [
        "await Promise.allSettled([tools.fail({message: 'no'}), Promise.reject(1)])",
        "const p = Promise.reject(1); await tools.add({a: 1, b: 1}); await p.catch(() => {})",
        "try { await (async () => { throw 1 })() } catch {}",
    ],
)
def test_an_error_that_was_handled_is_not_mentioned(run, source):
    assert run(f"{source}; 'done'").text.endswith("Output:\ndone")


def test_a_main_that_nobody_awaits_lingers_and_no_longer(run):
    main = "async function main(ms) { await new Promise((r) => setTimeout(r, ms)); text('late') }"
    assert run(f"{main}; main(1); return 1").output == "1\nlate"
    stopped = run(f"{main}; main(600000); text('early')")
    assert (stopped.status, stopped.output) == ("completed", "early")
    assert "was stopped before it finished" in stopped.text


def test_an_exception_in_a_microtask_fails_the_cell(run):
    error = run("\nqueueMicrotask(() => { throw new Error('no') }); await 0; await 0").error
    assert (error.message, error.line) == ("Error: no", 2)


@pytest.mark.parametrize("printed", ["p", "[p]", "`${p}`", "JSON.stringify({p})"])
def test_a_printed_promise_hints_at_await(run, printed):
    result = run(f"const p = tools.add({{a: 1, b: 2}}); text({printed})")
    assert result.success
    assert "Write `await` before a call" in result.text


def test_a_cell_that_made_calls_and_printed_nothing_says_so(run):
    result = run("const sum = await tools.add({a: 1, b: 2})")
    assert result.output == ""
    assert "printed nothing" in result.text
    assert 'add({"a":1,"b":2}) ok: 3' in result.text
    assert run("const sum = 3").text.endswith("Output:")


@pytest.mark.parametrize(
    ("value", "output"),
    [
        (PNG, ""),
        ("{image_url: 'data:image/png;base64,iVBORw0KGgo=', detail: 'high'}", ""),
        (f"{{content: [{{type: 'text'}}, {PNG}]}}", '{"content":[{"type":"text"},"[image 1]"]}'),
    ],
)
def test_a_returned_image_reaches_the_model_as_an_image(run, value, output):
    result = run(f"return {value}")
    assert result.output == output
    assert result.content[-1].url == "data:image/png;base64,iVBORw0KGgo="
    assert "iVBOR" in json.dumps(result.value)


def test_data_that_only_mentions_an_image_stays_data(run):
    result = run("[{type: 'image', data: 'a cat'}, {id: 1, image_url: 'data:a/b;base64,AA=='}]")
    assert [block.type for block in result.content] == ["text"]
    assert json.loads(result.output) == result.value


@pytest.fixture(scope="module")
def within_200_tokens():
    with sync.Runtime(limits=Limits(max_output_tokens=200)) as runtime:
        yield runtime.run


def count_of(items):
    return len(items) - 1 + int(re.fullmatch(r"…(\d+) more items truncated", items[-1])[1])


@pytest.mark.parametrize("rows", [30, 5_000, 120_000])
def test_large_json_is_shortened_by_its_structure(within_200_tokens, rows):
    made = f"Array.from({{length: {rows}}}, (_, id) => ({{id, note: 'é'.repeat(20)}}))"
    output = within_200_tokens(f"text('first'); text({{rows: {made}, next: 7}}); 'last'").output
    first, middle, last = output.splitlines()
    shown = json.loads(middle)
    assert (first, last, shown["next"]) == ("first", "last", 7)
    assert shown["rows"][0] == {"id": 0, "note": "é" * 20}
    assert count_of(shown["rows"]) == rows
    assert 600 < len(output.encode()) <= 800


def test_several_large_values_share_the_budget(within_200_tokens):
    source = "for (const n of [1, 2, 3]) console.log(`list ${n}:`, Array(n * 1000).fill(1.50))"
    lines = within_200_tokens(source).output.splitlines()
    assert [count_of(json.loads(line.partition(":")[2])) for line in lines] == [1000, 2000, 3000]


JSON = st.recursive(
    st.none() | st.integers(0, 9) | st.text("aé\n…", max_size=5).map(lambda text: text * 200),
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text("ab", max_size=5), inner),
    max_leaves=60,
)


@given(st.lists(JSON, max_size=5))
def test_any_output_fits_the_budget_or_says_that_it_was_cut(within_200_tokens, values):
    lines = [json.dumps([value], ensure_ascii=False, separators=(",", ":")) for value in values]
    output = within_200_tokens(f"{json.dumps(lines)}.forEach((line) => text(line))").output
    assert output == "\n".join(lines) or "truncated" in output
    assert len(output.encode()) <= 800 + 60
