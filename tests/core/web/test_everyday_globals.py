import re
import uuid

import pytest
from node import differences, node_output


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ('new URL("../x?q=a b", "https://Bücher.de:443/a/b/").href', "https://xn--bcher-kva.de/a/x?q=a%20b"),
        ('const u = new URL("a://h?x=1"); u.searchParams.set("x", "é"); u.search', "?x=%C3%A9"),
        ('const u = new URL("a://h"), p = u.searchParams; u.search = "k=1"; p.get("k")', "1"),
        ('Buffer.from("w6k", "base64url").toString()', "é"),
        ('await tools.python_repr({value: Buffer.from("hi")})', "b'hi'"),
        ('new TextDecoder("latin1").decode(Uint8Array.of(0x80, 0xe9))', "€é"),
        ('String(Date.parse("Q2 2024"))', "NaN"),
        ('new Date("Jan 5, 2024 3:04\u202fPM EST").toISOString()', "2024-01-05T20:04:00.000Z"),
        ("`${new Date(0)}`", "Thu Jan 01 1970 00:00:00 GMT+0000 (Coordinated Universal Time)"),
        ("let a = []; for (let i = 0; i < 2e4; i++) a = [a]; structuredClone(a).length", 1),
    ],
)  # fmt: skip
def test_values(run, source, value):
    result = run(source)
    assert (result.error, result.value) == (None, value)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ('new TextDecoder("shift_jis")', "These are: utf-8"),
        ("new TextDecoder().decode([1])", "Uint8Array.from"),
        ('Buffer.from("a", "utf32")', "Unknown encoding: utf32"),
        ("Buffer.from({a: 1})", "JSON.stringify"),
        ("Buffer.alloc(4).swap16()", "swap16 is not available"),
        ('await crypto.subtle.digest("SHA-256", Buffer.alloc(1))', "need a tool"),
        ("crypto.randomBytes(4)", "getRandomValues"),
        ("crypto.getRandomValues(new Uint8Array(65537))", "65,536"),
        ('/(a)/.test("a") && RegExp.$1', "text.match(regex)"),
        ('new URL("/path")', "Invalid URL"),
        ('setInterval("tick()", 1)', "setInterval must be a function"),
    ],
)
def test_what_is_missing_says_so(run, source, advice):
    assert advice in run(source).error.message


def test_clones_are_those_of_node(run):
    checks = [
        "{ let a = {}; a.me = a; let [b, c] = structuredClone([a, a]); [b === c.me, b === a] }",
        "[...structuredClone(new Map([[1, new Set([new Date(5)])]])).get(1)]",
        "{ const e = structuredClone(new RangeError('m', {cause: [1]})); [`${e}`, e.cause] }",
        "structuredClone(new (class A { x = 1; get y() { return 2 } })()).constructor.name",
        "Object.keys(structuredClone(JSON.parse('{\"__proto__\": 1}')))",
        "[Object.keys(structuredClone([1, , 3])), `${structuredClone(/a/gi)}`]",
        "{ const c = structuredClone(Buffer.from('a')); [c.constructor.name, c[0]] }",
        "structuredClone(new DataView(Uint8Array.of(1, 2).buffer, 1)).getUint8(0)",
        "{ const b = new ArrayBuffer(2); structuredClone(b, {transfer: [b]}); b.byteLength }",
        *(f"structuredClone([{x}])" for x in ("() => 1", "Symbol()", "Promise.resolve()")),
    ]  # fmt: skip
    assert differences(run, checks) == []


def test_console_prints_as_node_does(run):
    source = """
        console.log("%s: %d %i %f%% %j %cred %s", "ada", "2", 2.9, "1.5x", {a: 1}, "top: 0");
        console.log("100%% %s");
        console.log("%x %d", "a", "rest");
        console.log("%s", new (class { toString() { return "mine" } })());
        console.group("outer"); console.log("a\\nb"); console.groupEnd(); console.groupEnd();
        console.count(); console.count(); console.countReset(); console.count(); console.count("x");
        console.table([{a: 1, b: "it's"}, {b: "中😀", c: null}, 7]);
        console.table({x: {a: 1, b: 2}, y: {a: 3}}, ["b", "z"]);
        console.table([[1, 2], [3]]);
        console.table(new Map([["k", true]]));
        console.table(new Set(["a\\nb"]));
        console.table([]);
        console.table("plain");
    """
    assert run(source).output + "\n" == node_output(source)


def test_console_reports(run):
    source = """console.assert(true, "no"); console.assert(0, "%d left", 2); console.dir({a: [1]});
        console.time("t"); console.timeEnd("t"); console.trace("here")"""
    expected = r'Assertion failed: 2 left\n{"a":\[1\]}\nt: [\d.]+m?s\nTrace: here\n +at cell:2:\d+'
    assert re.fullmatch(expected, run(source).output)


def test_each_cell_has_its_own_ids(run):
    ids = [id for _ in range(2) for id in run("Array.from({length: 50}, crypto.randomUUID)").value]
    assert len(set(ids)) == 100
    assert {(uuid.UUID(id).version, str(uuid.UUID(id)) == id) for id in ids} == {(4, True)}


def test_random_values_fill_only_their_view(run):
    source = "const a = new Uint32Array(66); crypto.getRandomValues(a.subarray(1, 65)); [...a]"
    first, *filled, last = run(source).value
    assert first == last == 0
    assert max(filled) > 2**31


def test_intervals_repeat_until_cleared(run):
    source = """
        const seen = [];
        await new Promise((done) => {
          const timer = setInterval((mark) => {
            if (seen.push(mark) === 4) { clearInterval(timer); setTimeout(done, 10) }
          }, 1, "tick");
          setImmediate(() => seen.push("first"));
          clearImmediate(setImmediate(() => seen.push("cleared")));
        });
        seen
    """
    assert run(source).value == ["first", "tick", "tick", "tick"]


def test_an_interval_does_not_keep_a_cell_alive(run):
    assert run("setInterval(() => {}, 1); 7").value == 7
