"""What models write out of habit either runs as they meant it, or they are told."""

import pytest
from support import TOOLS, add

from codemode import Provider, Tool, sync

ADD = "await tools.add({a: 1, b: 2});\n"


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("const r = tools.list_orders();\nr.next_page ?? 0", "line 2: r.next_page"),
        ("const {items = []} = tools.list_orders(); items", "`items`"),
        ("[1, 2].map((page) => tools.list_orders({page})).map((r) => r?.items)", "`items`"),
        ("const get = async () => [1]; get().length > 0", "`length`"),
        ("Promise.all([tools.list_orders()])[0] ?? 0", "`0`"),
        ("'items' in tools.list_orders()", "`items`"),
        ("if (tools.echo({value: false})) text('yes')", "always counts as true"),
        ("const ok = tools.echo({value: false});\n!ok && text('no')", "`ok` gives"),
        ("const r = tools.list_orders(); Object.keys(r).length", "none of the result's fields"),
        ("({ ...tools.list_orders() })", "none of the result's fields"),
        ("tools.add({a: 1, b: 2}) > 2", "used as a number"),
        ("if (!tools.list_orders().items) throw new Error('none')", "`items`"),
    ],
)
def test_a_promise_that_is_taken_for_its_value_fails_the_cell(run, source, told):
    result = run(source)
    assert told in result.text and "Await the call first" in result.error.message


@pytest.mark.parametrize(
    "source",
    [
        "const r = tools.list_orders(); try { if (!r.paid) throw 1 } catch {}",
        "const r = tools.list_orders(); if (!r.paid) r.paid = true",
        "const isStale = (id) => tools.echo({value: id}); while (isStale(0)) break",
        "async function isStale() { return false }; const n = isStale() ? 1 : 2",
        "let ok = tools.echo({value: 0}); if (1 && ok) text(1)",
        "if (tools.echo({value: 1}).then((n) => n > 1) === true) text(1)",
        "for (const key in tools.list_orders()) text(key)",
        "[1].filter(async () => false)",
        "const api = {is: (value) => tools.echo({value})}; [0, 1].some((n) => n && api.is(false))",
        "[{value: 0}].values().find(tools.echo)",
        "[2, 1].sort(async (a, b) => a - b)",
        "const label = `${tools.list_orders()}`.length",
        "const json = JSON.stringify({r: tools.list_orders()}); text(json); store('k', json)",
    ],
)
def test_a_missing_await_stops_the_cell_before_its_next_call(run, source):
    result = run(f"{source};\nawait tools.add({{a: 1, b: 2}})")
    assert "Await" in result.error.message and "add" not in [call.name for call in result.calls]


def test_printing_a_promise_is_only_noted(run):
    result = run("const p = tools.list_orders(); text(p, `${p}`, JSON.stringify(p));" + ADD)
    assert result.value == 3 and "a promise was printed" in result.text


@pytest.mark.parametrize(
    "source",
    [
        "const p = tools.add({a: 1, b: 2}); p.then(() => p.done = true); if (!p.done) await p; 3",
        "const p = tools.add({a: 1, b: 2}); p instanceof Object && p.hasOwnProperty('x'); await p",
        "const cache = {}, get = (a) => cache[a] ??= tools.add({a, b: 2}); get(1); await get(1)",
        "const all = [0, 1].map((a) => a && tools.add({a, b: 2})); await all.filter(Boolean)[0]",
        "const open = new Map([[3, tools.add({a: 1, b: 2})]]); [2, 3].find((n) => open.get(n))",
        "const seen = []; [1].filter((a) => seen.push(tools.add({a, b: 2}))); await seen[0]",
        "const p = 1 ? tools.add({a: 1, b: 2}) : null; if (p !== null) await p",
        "const p = tools.add({a: 1, b: 2}); if (p) await p",
        "const p = tools.add({a: 1, b: 2}); p.cancel?.(); [{p: 1}].filter(({p}) => p); await p",
        "let p; if (!p) p = tools.add({a: 1, b: 2}); if (await p) p",
        "await Promise.race([tools.add({a: 1, b: 2}).finally(() => {})])",
        "store('k', [{a: 1, b: new Uint8Array(1), c: 2n ** 70n, d: null}]); 3",
        r"/\d\./.test('1.') && String.raw`\d` === '\\d' && '\'\n\/' ? 3 : 0 // \d",
    ],
)
def test_sound_code_gets_no_note(run, source):
    assert run(source).text.endswith("Output:\n3")


@pytest.mark.parametrize(
    "source",
    [
        "await tools.list_orders({}, {page: 2})",
        "await tools.list_orders({}, 2)",
        "const {list_orders} = tools; await list_orders({}, {page: 2})",
        "const {list_orders} = tools; await list_orders({}, 'a', 'b')",
    ],
)
def test_a_second_argument_stops_the_call(run, source):
    result = run(source)
    assert "takes one argument" in result.error.message and result.calls == []
    assert "Signature: list_orders(args?: { page?: number" in result.error.message


@pytest.mark.parametrize(
    "source",
    [
        "Promise.all(items.map(tools.echo))",
        "Promise.all(Array.from(items, tools.echo))",
        "Promise.all(items.values().map(tools.echo))",
        "new Map([['k', items[0]]]).forEach(tools.echo)",
        "new Set(items).forEach(tools.echo)",
        "Promise.resolve(items[0]).then(tools.echo)",
        "tools.echo(items[0], undefined)",
    ],
)
def test_a_tool_is_still_a_callback(run, source):
    result = run(f"const items = [{{value: 1}}]; {source}")
    assert [(call.status, call.output) for call in result.calls] == [("ok", 1)]


@pytest.mark.parametrize(
    "source",
    [
        ADD + "await tools.list_order()",
        ADD + "tools.list_order()",
        ADD + "return tools.list_order()",
        ADD + "// Now use the tools.\nconst {items}: any = await tools.list_order(); exit()",
        ADD + "text(`${(await tools.list_order()).items.length} é`)",
        ADD + "for (const o of (await tools.list_order()).items) text(o)",
        ADD + "[1].map((n) => { return n }); if (await tools.list_order()) text(1)",
        "store('k', 1);\nawait tools.list_order()",
        "await Promise.all([tools.list_order(), tools.add({a: 1, b: 2})])",
        f"async function main() {{ {ADD} await tools.list_order() }}\nmain()",
        f"(async () => {{ {ADD} await tools.list_order() }})()",
        f"export default async function () {{ {ADD} await tools.list_order() }}",
    ],
)
def test_a_misspelt_tool_that_is_sure_to_fail_runs_nothing(run, source):
    result = run(source)
    assert result.calls == [] and result.error.kind == "script"
    assert "Nothing was run." in result.text and "Did you mean list_orders?" in result.text
    line = source.split("\n")[result.error.line - 1]
    assert line[result.error.column - 1 :].startswith("list_order(")


@pytest.mark.parametrize(
    "source",
    [
        "try { await tools.absent() } catch {}",
        "await tools.absent().catch(() => 0)",
        "await Promise.allSettled([tools.absent()])",
        "await Promise.any([tools.absent(), 1])",
        "tools.absent(); 1",
        "false && await tools.absent()",
        "true ? 1 : await tools.absent()",
        "let a = 1; a ||= await tools.absent()",
        "null?.f(await tools.absent())",
        "null?.a.b(await tools.absent())",
        "const {a = await tools.absent()} = {a: 1}",
        "for (const x of []) await tools.absent()",
        "if (true) return; await tools.absent()",
        "if (true) exit(); await tools.absent()",
        "stop(); await tools.absent(); function stop() { exit() }",
        "const later = async () => { await tools.absent() }; 1",
        "async function main() { await tools.absent() }; main().catch(() => 0)",
        "async function f() { await tools.absent() }; f = () => 1; await f()",
        "out: { break out; await tools.absent() }",
        "tools.absent = () => 1; await tools.absent()",
        "await (async (tools) => { await tools.absent() })({absent() {}})",
        "'await tools.absent()' // await tools.absent()",
    ],
)
def test_a_missing_tool_that_may_do_no_harm_is_left_to_run(run, source):
    result = run(ADD + source)
    assert result.success and result.calls[0].output == 3


def test_a_name_that_may_yet_be_served_is_left_to_run():
    class Late(Provider):
        def available_tools(self):
            return late

    async def redirect(call, ctx, next):
        call.name = "add" if call.name == "plus" else call.name
        return await next()

    late, allowed = [], {"enable"}
    plus = Tool("plus", "", {}, lambda args, ctx: 3)
    enable = Tool("enable", "", {}, lambda args, ctx: (late.append(plus), allowed.add("plus")))
    source = "await tools.enable(); await tools.plus({a: 1, b: 2})"
    with sync.Runtime([enable, plus]) as runtime:
        assert runtime.session(allow=["enable"]).exec(source).calls == []
        assert runtime.session(allow=allowed.__contains__).exec(source).value == 3
    for options in {"providers": [Late()]}, {"middleware": [redirect]}:
        late.clear()
        with sync.Runtime([enable, add], **options) as runtime:
            assert runtime.run(source).value == 3


def test_outcomes_come_in_order_of_settlement(run):
    result = run("""
        const after = (ms) => new Promise((wake) => setTimeout(wake, ms, ms));
        const seen = [];
        const inputs = () => new Map([["slow", after(9)], ["bad", Promise.reject("no")], [1, 7]]);
        for await (const outcome of as_settled(inputs())) seen.push(outcome);
        await stream_settled(new Set([after(9), after(1)]), async ({index}) => {
            seen.push(index);
            seen.push(await after(20));
        });
        for await (const outcome of as_settled([])) seen.push(outcome);
        seen""")
    assert result.value == [
        {"index": "bad", "status": "rejected", "reason": "no"},
        {"index": 1, "status": "fulfilled", "value": 7},
        {"index": "slow", "status": "fulfilled", "value": 9},
        *(1, 20, 0, 20),
    ]
    assert "Note" not in result.text
    assert "iterable of promises" in run("as_settled(tools.list_orders())").error.message


def test_a_declaration_is_read_on_demand_and_never_printed():
    with sync.Runtime(TOOLS) as runtime, runtime.session(allow=["add"]) as session:
        result = session.exec("""
            const [entry] = ALL_TOOLS, {declaration} = entry;
            const hidden = Object.getOwnPropertyDescriptor(ALL_TOOLS[0], "declaration").enumerable;
            [declaration, hidden, ALL_TOOLS]""")
    declaration, *rest = result.value
    assert "add(args: { a: number; b: number; }): Promise<number>" in declaration
    assert rest == [False, [{"name": "add", "description": "Add two numbers."}]]


@pytest.mark.parametrize(
    ("source", "told", "untrue"),
    [
        ("new DOMParser()", "no DOMParser", "store("),
        ("Temporal.Now.instant()", "Use Date", "store("),
        ("new Handlebars()", "no Handlebars", "store("),
        ("try { const r = 1 } finally {}\nr", "declared in another block", "store("),
        ("consol.log(1)", "Did you mean `console`?", "store("),
        ("const orders = []; order.length", "Did you mean `orders`?", "global"),
        ("`echo ${HOME}`", r"\${", "libraries"),
        ("(await tools.python_repr({value: [1, null]})).map(String)", "Python", "JSON.parse"),
        ("(await tools.echo({value: '[INFO] up'})).map(String)", "(not JSON)", "JSON.parse"),
        (r"(await tools.echo({value: '{}\n{}'})).map(String)", "JSON Lines", "Python"),
        (
            "(await tools.echo({value: `[${'[1],'.repeat(5e4)}1]`})).map(String)",
            "JSON.parse",
            "not J",
        ),
        (r"new RegExp('\d+')", r"\d would lose its backslash", "patch"),
        ("await tools.panic().catch(() => 'fine')", "may have taken effect", "secret"),
    ],
)
def test_what_the_model_is_told_is_true(run, source, told, untrue):
    report = run(source).text.partition("Output:")[2]
    advice = "\n".join(line for line in report.splitlines() if not line.startswith("  line"))
    assert told in advice and untrue not in advice


@pytest.mark.parametrize(
    "text",
    [r"'s/\./,/'", r"`\d+`", r"'s/(a)/\1/'", r"RegExp('\bx')", r"'grep \bword\b'", r"'a\_%'"],
)
def test_a_string_that_would_lose_a_backslash_runs_nothing(run, text):
    result = run(f"{ADD}text({text})")
    assert result.calls == [] and (result.error.kind, result.error.line) == ("syntax", 2)


def test_escapes_that_keep_their_meaning_run(run):
    result = run(r"""["<\/a> \" \' \033[0m \b\f", `\` \${a} \$5`, String.raw`\.`]""")
    assert result.value == ["</a> \" ' \033[0m \b\f", "` ${a} $5", r"\."]


def patch(line, tag=""):
    return f"await tools.echo({{value: {tag}`*** Begin Patch\n+{line}\n*** End Patch`}})"


@pytest.mark.parametrize(
    "line",
    [r"'\t'", r"r'\d+\.'", r"r'\bword'", r"\1", "Run `make` first", "${NAME:-x}", "${user.name}"],
)
def test_a_patch_that_its_template_would_spoil_is_not_sent(run, line):
    result = run(patch(line))
    assert result.calls == [] and result.error
    assert "escape" in result.text


def test_a_patch_with_escapes_that_are_meant_is_sent(run):
    for source, sent in [
        (patch(r"\\d \` \${a}"), r"\d ` ${a}"),
        (patch(r"\d", "String.raw"), r"\d"),
        (patch(r"\treturn"), "\treturn"),
    ]:
        assert run(source).value.split("\n")[1] == f"+{sent}"
    assert "would keep the backslash" in run(patch(r"\`", "String.raw")).error.message


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("for (const order of tools.list_orders()) text(order)", "await tools.list_orders("),
        ("const [first] = tools.list_orders()", "await tools.list_orders("),
        ("for (const each of as_settled([1])) text(each)", "for await"),
    ],
)
def test_a_loop_that_lacks_its_await_is_told_where(run, source, told):
    assert told in run(source).text
