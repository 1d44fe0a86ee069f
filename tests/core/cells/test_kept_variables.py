import json

import anyio
import pytest
from support import TOOLS, Held

from codemode import Limits, Runtime, Tool, sync
from codemode._core.cells import variables
from codemode._core.storage.base import StorageError
from codemode._core.storage.memory import MemoryStorage
from codemode.testing import replay

ASK = Tool("ask", "", {"type": "object"}, lambda args, ctx: "granted", approval=True)


@pytest.fixture(scope="module")
def cells():
    """Runs cells in a new session, and gives the last result. All the others must succeed."""
    with sync.Runtime(TOOLS) as runtime:

        def run(*sources, **limits):
            with runtime.session(keep_variables=True, limits=Limits(**limits)) as session:
                *earlier, last = map(session.exec, sources)
            assert [result.text for result in earlier if not result.success] == []
            return last

        yield run


KEPT = {
    "declarations": (
        "const a = 1, {b, c: [d = 3, ...e]} = {b: 2, c: [, 4]}; let f; if (a) { var g = 5 }",
        "[a, b, d, e, f, g].join() === '1,2,3,4,,5'",
    ),
    "what recall and ALL_TOOLS give": (
        "await tools.add({a: 1, b: 2})",
        "const last = recall(), found = ALL_TOOLS.filter((tool) => tool.name === 'add')",
        "last.value + last.calls[0].result === 6 && found[0].declaration.includes('a: number')",
    ),
    "no declaration": ("n = 1; globalThis['a b'] = 2", "n + globalThis['a b'] === 3"),
    "typescript": ("enum E { A, B }; const é: number = E.B", "é === 1 && E[0] === 'A'"),
    "primitives": (
        r"const v = [NaN, -0, -Infinity, undefined, -(2n ** 70n), '\0\ud800', Symbol.for('s')]",
        r"[NaN, -0, -Infinity, undefined, -(2n ** 70n), '\0\ud800', Symbol.for('s')]"
        ".every((each, at) => Object.is(each, v[at]))",
    ),
    "collections": (
        "const key = {}, m = new Map([[key, new Set([key])]]); void m.set(m, new Date(5))",
        "m.get(key).has(key) && m.get(m).getTime() === 5",
    ),
    "bytes": (
        "const all = new Uint8Array(8), view = new Int16Array(all.buffer, 2, 1)\n"
        "const hi = Buffer.from('hi')",
        "view[0] = 7; all[2] === 7 && hi.toString('hex') === '6869'",
    ),
    "sharing": (
        "const rows = [{n: 1}], first = rows[0]; first.rows = rows",
        "first.n++",
        "const again = {row: rows[0]}",
        "again.row.n++",
        "rows[0].n === 3 && first.rows === rows",
    ),
    "a shared object outlives its first variable": (
        "let rows = [{n: 1}]; const a = rows[0], b = rows[0]",
        "rows = 0",
        "a.n++",
        "b.n === 2 && rows === 0",
    ),
    "properties": (
        "const s = Symbol(), list = Object.assign([1, , 3], {more: 1}), bare = Object.create(null)"
        ", o = Object.freeze({[s]: 1, ['__proto__']: 2, get two() { return this[s] + 1 }})",
        "o[s] = 9; o.two === 2 && o.__proto__ === 2 && !(1 in list) && list.more && !bare.valueOf",
    ),
    "a toJSON": (
        "Array.prototype.toJSON = () => 0; const o = {list: [1], toJSON: () => 0}",
        "o.list[0] === 1",
    ),
    "errors, patterns and URLs": (
        "const e = await tools.fail({message: 'no'}).catch(e => e), r = /a/g, u = new URL('a://b')"
        "; void r.test('aa')",
        "e instanceof ToolError && e.tool === 'fail' && r.lastIndex === 1 && u.host === 'b'",
    ),
    "a function alone is not called": ("function f() { throw 1 }", "typeof f === 'function'"),
    "functions see the latest variables": (
        "let n = 0; const next = () => n += step; function* g() { yield next() } // A comment.",
        "const step = 2; next()",
        "const step = 10; [...g()]",
        "n === 12",
    ),
    "a function's name is a variable": (
        "function down(n) { return n ? down(n - 1) : 'old' } const old = down",
        "function down() { return 'new' }",
        "old(1) === 'new' && old.name === 'down'",
    ),
    "functions that close over nothing": (
        "const fs = {a: x => x + 1, async b(x) { return x }}\n"
        "for (const n of [1]) fs.c = function (x) { const n = 2; return x * n }\n"
        "fs.d = (() => { const x = 0; return x => x * 3 })()",
        "fs.c(fs.a(await fs.b(1))) === 4 && fs.d(1) === 3",
    ),
    "strict functions": ("'use strict'; function f() { return !this }", "f()"),
    "classes": (
        "let made = 0\nclass A { static n = ++made; static { made++ } x = 1\n"
        "get y() { return this.x } static m() { return 1 } }\n"
        "class B extends A { get y() { return super.y + 1 } }\n"
        "const b = new B(); A.n = 7; A.prototype.z = () => 3",
        "class A {}",
        "b instanceof B && b.y + new B().z() + B.m() === 6 && B.n === 7 && made === 2",
    ),
    "constructors": (
        "function F() { this.a = 1 } F.prototype.m = function () { return this.a }; let f = new F",
        "f instanceof F && f.m() === 1",
    ),
    "built-in functions and tools": (
        "const {max} = Math, t = tools, {add} = t, has = name => typeof tools[name]",
        "const [sum] = [{a: 1, b: 2}].map(add); max(await sum, 0) === 3 && has('no') < 'v'",
        "has('no') === 'undefined'",
    ),
    "var keeps its value": ("var v = 1", "var v = v + 1", "var v", "v === 2"),
    "declared again": ("const a = tools.add({a: 1, b: 1})", "var a = 1", "class a {}", "!!a.name"),
    "the name of a global": (
        "const Map = 1, URL = 'u'; const d = new Set([1])",
        "Map + URL === '1u' && structuredClone(d).has(1)",
    ),
    "exit": ("let a = 1; exit(); a = 2", "a === 1"),
    "a late callback": ("let a; void tools.add({a: 1, b: 1}).then(n => a = n)", "a === 2"),
    "deleted": ("const a = 1", "delete a", "typeof a === 'undefined'"),
    "store is apart": ("let a = 1", r"store('\0variables/index', 0)", "a === 1"),
}


@pytest.mark.parametrize("sources", KEPT.values(), ids=KEPT)
def test_kept(cells, sources):
    result = cells(*sources)
    assert result.value is True, result.text


NOT_KEPT = {
    "a Promise": "const v = {p: tools.add({a: 1, b: 1})}",
    "`n` of a local scope": "let n = 1; const v = (n => () => n)(2)",
    "`i` of a local scope": "let v; for (let i = 0; i < 1; i++)\n v = () => i",
    "`e` of a local scope": "try { throw 1 } catch (e) { var v = () => ({e}) }",
    "`w` of a local scope": "function f() { if (1) { var w = 1 } return () => w } const v = f()",
    "`this` of a local scope": "class A { f = () => this } const v = new A()",
    "`super` of a local scope": "const v = {m() { return super.toString() }}",
    "`k` of a local scope": "const v = (k => class { m() { return k } })(1)",
    "`x` of a local scope": "with ({x: 1}) var v = () => x",
    "bound": "const v = Math.max.bind(null, 1)",
    "made from a string": "const v = (k => eval('() => k'))(1)",
    "private (#)": "class A { #x = 1 } const v = new A()",
    "private static": "const v = class { static #n = 0 }",
    "computed key": "let k = 'a'; const v = class { [k]() {} }",
    "a Proxy": "const v = [new Proxy({}, {})]",
    "a WeakMap": "const v = new WeakMap()",
    "an Iterator": "const v = (function* () {})()",
    "max_value_bytes": "const v = Array(1e9)",
}


@pytest.mark.parametrize(("reason", "source"), NOT_KEPT.items(), ids=NOT_KEPT)
def test_not_kept(cells, reason, source):
    result = cells("let v = 'stale'", f"{source}\nconst fine = 1", "text(fine); v")
    assert result.output == "1"
    assert "v was not kept" in result.error.message and reason in result.error.message


def test_a_closure_of_a_kept_function_is_refused_too(cells):
    assert "`n` of" in cells("const add = n => x => x + n", "let v = add(1)", "v(1)").error.message


def test_a_lost_variable_is_not_undefined_when_var_declares_it_again(cells):
    assert "not kept" in cells("var p = new WeakSet()", "var p = p || 1").error.message


def test_mistakes_are_explained(cells):
    assert "Declare it again" in cells("const a = 1", "a++").error.message
    assert "another name" in cells("const a = 1", "const a = a + 1").text
    assert "delete text" in cells("const text = 'a'", "text(1)").text
    assert "Did you mean `total`" in cells("const total = 1", "totall").text
    assert "store()" not in cells("{ const inner = 1 }", "inner").text


def test_too_much_data_loses_only_what_is_large(cells):
    source = "const small = 1, a = 'a'.repeat(3000), b = 'é'.repeat(3000)"
    assert "max_value_bytes" in cells(source, "a + small; b", max_value_bytes=5000).error.message
    assert "max_store_bytes" in cells(source, "a + small; b", max_store_bytes=5000).error.message
    freed = "delete a; const b = 'b'.repeat(3000)"
    assert cells(source, freed, "b.length", max_store_bytes=5000).value == 3000


def test_a_variable_is_not_left_stale_in_a_full_session(cells):
    sources = "let a = 1; store('k', 'x'.repeat(600))", "a = 'a'.repeat(500)", "a"
    assert "max_store_bytes" in cells(*sources, max_store_bytes=1000).error.message


def test_the_oldest_of_too_many_variables_are_forgotten(cells, monkeypatch):
    monkeypatch.setattr(variables, "MAX_VARIABLES", 2)
    assert cells("let a, b", "let c", "Object.keys(globalThis)").value == ["b", "c"]
    assert cells("let c = 1", "let a, b; c = 2", "globalThis.c !== 1").value


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("ending", "kept"),
    [
        ("throw 1", 2),
        ("await new Promise(() => {})", 2),
        ("return 'x'.repeat(2000)", 2),
        ("void tools.hang({}); return", 2),
        ("while (true) {}", 1),
        ("for (;;) await tools.add({a: 1, b: 1})", 1),
    ],
)
async def test_a_failed_cell_keeps_what_it_assigned_and_a_killed_one_nothing(ending, kept):
    limits = Limits(cpu_seconds=0.3, max_value_bytes=1000, linger_seconds=0, max_calls=2)
    async with Runtime(TOOLS, limits=limits) as runtime:
        session = runtime.session(keep_variables=True)
        await session.exec("let a = 1, b = 1")
        result = await session.exec(f"a = 2; {ending}; const b = 2")
        assert ("as they were before" in result.text) == (kept == 1)
        assert (await session.exec("[a, b]")).value == [kept, 1]


@pytest.mark.anyio
async def test_the_mode_is_told_and_nothing_crosses_sessions():
    async with Runtime() as runtime:
        keeping, plain = runtime.session("a", keep_variables=True), runtime.session("a")
        assert "afresh" in plain.description and "afresh" not in keeping.description
        await keeping.exec("const a = 1")
        for other in plain, runtime.session("b", keep_variables=True):
            assert (await other.exec("typeof a")).value == "undefined"
        await keeping.delete()
        assert (await keeping.exec("typeof a")).value == "undefined"


@pytest.mark.anyio
async def test_overlapping_cells_write_only_what_each_changed():
    held = Held()
    async with Runtime([held.tool]) as runtime:
        session = runtime.session(keep_variables=True)
        await session.exec("let read = [{}], late = 1, both = 1, mine = 1")
        slow = await session.exec(
            "const part = read[0]; both = mine = 2; yield_control(); await tools.held({}); late"
        )
        assert (await session.exec("read = late = both = 3; mine")).value == 1
        held.release.set()
        assert (await session.wait(slow.cell_id)).value == 3
        assert (await session.exec("[read, part, both, mine]")).value == [3, {}, 2, 2]


@pytest.mark.anyio
async def test_replicas_lose_none_of_each_others_writes(database_url):
    async with Runtime(storage=database_url) as a, Runtime(storage=database_url) as b:
        async with anyio.create_task_group() as group:
            for n in range(8):
                session = (a, b)[n % 2].session("s", keep_variables=True)
                group.start_soon(session.exec, f"const v{n} = new Set([{n}])")
    async with Runtime(storage=database_url) as restarted:
        names = ", ".join(f"...v{n}" for n in range(8))
        result = await restarted.session("s", keep_variables=True).exec(f"[{names}]")
    assert result.value == list(range(8))


@pytest.mark.anyio
async def test_a_paused_cell_resumes_with_what_it_saw_and_in_its_own_mode(database_url, tmp_path):
    async with Runtime([ASK], storage=database_url) as runtime:
        keeping, plain = runtime.session("s", keep_variables=True), runtime.session("s")
        await keeping.exec("let n = 1; const big = 'x'.repeat(1e5), twice = () => 2 * n")
        kept = await keeping.exec("n++; await tools.ask({n}); const got = twice(); got")
        unkept = await plain.exec("await tools.ask({}); const no = typeof n; no")
        assert (await keeping.exec("n += 10; n")).value == 11
        assert (await plain.resume(kept.cell_id, approve=[kept.approvals[0].id])).value == 4
        result = await keeping.resume(unkept.cell_id, approve=[unkept.approvals[0].id])
        assert result.value == "undefined"
        assert (await keeping.exec("[n, got, typeof no]")).value == [2, 4, "undefined"]
        journal = await keeping.journal(kept.cell_id)
    assert len(journal) < 10_000  # It never read `big`.
    (path := tmp_path / "journal.jsonl").write_text(journal)
    assert (await anyio.to_thread.run_sync(replay, path)).value == 4


def test_the_model_hears_that_storage_failed(cells, monkeypatch):
    async def fail(*arguments, **options):
        raise StorageError("down")

    monkeypatch.setattr(MemoryStorage, "store_all", fail)
    result = cells("const a = 1; a")
    assert result.value == 1 and "may not be kept" in result.text


@pytest.mark.anyio
async def test_variables_of_format_1_are_read_and_a_later_format_is_refused():
    bundle = [
        ["m", [0], [["Map", ["k", [1]]], {"n": ["bigint", "5"], "at": [2]}, ["Date", 7]]],
        ["o", [1, "m"], []],
    ]
    index = {"version": 1, "variables": {"m": ["1", True, ""], "o": ["1", False, ""]}}
    async with Runtime() as runtime:

        async def put(key, value):
            wire = json.dumps(value).encode()
            await runtime._settings.storage.store_all(
                "s", {f"\0variables/{key}": wire}, max_bytes=9999
            )

        await put("1", bundle)
        await put("index", index)
        session = runtime.session("s", keep_variables=True)
        assert (await session.exec("m.get('k') === o && [o.n, +o.at]")).value == [5, 7]
        await put("index", {"version": 2})
        assert (await session.exec("1")).error.kind == "crash"
