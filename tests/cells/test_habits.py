"""What models write out of habit either runs as they meant it, or they are told."""

import pytest
from support import TOOLS, add

from codemode import Provider, Tool, sync

ADD = "await tools.add({a: 1, b: 2});\n"


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("const r = tools.list_orders();\nr.next_page ?? 0", "on line 2, `next_page` was looked"),
        ("const {items = []} = tools.list_orders(); items", "`items`"),
        ("[1, 2].map((page) => tools.list_orders({page})).map((r) => r?.items)", "`items`"),
        ("const get = async () => [1]; get().length > 0", "`length`"),
        ("Promise.all([tools.list_orders()])[0] ?? 0", "`0`"),
        ("'items' in tools.list_orders()", "`items`"),
        ("if (tools.echo({value: false})) text('yes')", "always counts as true"),
        ("const ok = tools.echo({value: false});\n!ok && text('no')", "on line 2, `ok` gives"),
        ("const r = tools.list_orders(); Object.keys(r).length", "has no keys"),
        ("({ ...tools.list_orders() })", "has no keys"),
        ("tools.add({a: 1, b: 2}) > 2", "used as a number"),
        ("if (!tools.list_orders().items) throw new Error('none')", "`items`"),
    ],
)
def test_a_field_of_a_promise_is_noted(run, source, told):
    text = run(source).text
    assert told in text and "Await the call first" in text


@pytest.mark.parametrize(
    "source",
    [
        "const p = tools.add({a: 1, b: 2}); p.then(() => p.done = true); if (!p.done) await p; 3",
        "const p = tools.add({a: 1, b: 2}); p instanceof Object && p.hasOwnProperty('x'); await p",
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
        ("store('k', {at: new Date(0)})", "a string for a Date", "Map"),
        ("store('k', [new Set([1])])", "an array for a Set", "Map"),
        ("store('k', new (class Order { id = 1 }))", "no Order", "Map"),
        ("store('k', 0 / 0)", "null for NaN", "Map"),
        (r"new RegExp('\d+')", r"\d loses its backslash", "patch"),
        ("await tools.panic().catch(() => 'fine')", "may have taken effect", "secret"),
    ],
)
def test_what_the_model_is_told_is_true(run, source, told, untrue):
    report = run(source).text.partition("Output:")[2]
    advice = "\n".join(line for line in report.splitlines() if not line.startswith("  line"))
    assert told in advice and untrue not in advice


def test_the_way_to_keep_a_function_works():
    with sync.Runtime() as runtime, runtime.session() as session:
        keep, restore = "store(key, String(f))", "eval(`(${load(key)})`)"
        start = "const key = 'f', f = (n) => n * 2;"
        message = session.exec(f"{start} store(key, f)").error.message
        assert keep in message and restore in message
        session.exec(start + keep)
        assert session.exec(f"const key = 'f'; {restore}(4)").value == 8


def patch(line, tag=""):
    return f"await tools.echo({{value: {tag}`*** Begin Patch\n+{line}\n*** End Patch`}})"


@pytest.mark.parametrize(
    "line", [r"r'\d+\.'", r"r'\bword'", r"\1", "Run `make` first", "${NAME:-x}", "${user.name}"]
)
def test_a_patch_that_its_template_would_spoil_is_not_sent(run, line):
    result = run(patch(line))
    assert result.calls == [] and result.error
    assert "escape" in result.text


def test_a_patch_with_escapes_that_may_be_meant_is_sent(run):
    for source, sent, told in [
        (patch(r"\\d \` \${a}"), r"\d ` ${a}", None),
        (patch(r"\d", "String.raw"), r"\d", None),
        (patch(r"'\t'"), "'\t'", r"read \t in the patch as an escape"),
        (patch(r"\`", "String.raw"), r"\`", "keeps the backslash"),
    ]:
        result = run(source)
        assert result.value.split("\n")[1] == f"+{sent}"
        assert told in result.text if told else "Note" not in result.text


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("for (const order of tools.list_orders()) text(order)", "await tools.list_orders("),
        ("const [first] = tools.list_orders()", "await tools.list_orders("),
        ("await as_settled([1])", "for await"),
        ("for (const each of as_settled([1])) text(each)", "for await"),
    ],
)
def test_a_loop_that_lacks_its_await_is_told_where(run, source, told):
    assert told in run(source).text
