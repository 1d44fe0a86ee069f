import time

import pytest


@pytest.mark.parametrize(
    ("value", "line"),
    [
        ("'as it is'", "as it is"),
        ("undefined", "undefined"),
        ("NaN", "NaN"),
        ("10n ** 20n", "100000000000000000000"),
        ("{a: [1, null, 10n ** 20n]}", '{"a":[1,null,100000000000000000000]}'),
        ("new Map([[2, 'b'], [1, new Set('a')]])", '{"2":"b","1":["a"]}'),
        ("new Map([[{k: 1}, 2]])", '{"{\\"k\\":1}":2}'),
        ("[{e: new RangeError('far')}]", '[{"e":"RangeError: far"}]'),
        ("new TypeError('no')", "TypeError: no"),
        ("new Uint8Array([1, 2])", "[1,2]"),
        ("new (class Point { x = 1 })", '{"x":1}'),
        ("Object.create(null)", "{}"),
        ("/a+/g", "/a+/g"),
        ("function named() {}", "[Function: named]"),
        ("Symbol('s')", "Symbol(s)"),
        ("[Promise.resolve(1)]", '["[Promise: await it first]"]'),
        ("new Map().keys()", "[Map Iterator: spread it with [...x]]"),
        ("((a) => (a.self = [a], a))({})", '{"self":["[Circular]"]}'),
        ("((m) => m.set('m', m))(new Map())", '{"m":"[Circular]"}'),
        ("((shared) => [shared, shared])([1])", "[[1],[1]]"),
        ("'half \\ud83d'", "half \ufffd"),
        ("'a\\0b'", "a\0b"),
    ],
)
def test_how_values_print(run, value, line):
    result = run(f"text({value}); console.error({value}, 1)")
    assert (result.error, result.output) == (None, f"{line}\n{line} 1")


@pytest.mark.parametrize("value", ["((a) => a.self = a)({})", "Symbol()", "[() => {}][0]"])
def test_a_value_that_cannot_be_serialised_fails_the_cell(run, value):
    result = run(f"text('before'); return {value}")
    assert (result.error.kind, result.output) == ("script", "before")
    assert "cannot be serialised" in result.error.message


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("NaN", "NaN"),
        ("[1 / 0]", "Infinity"),
        ("Promise.resolve()", "await"),
        ("() => 1", "Function"),
    ],
)
def test_an_argument_that_is_no_data_is_refused(run, value, named):
    result = run(f"await tools.echo({{value: {value}}})")
    assert named in result.error.message
    assert not any(call.success for call in result.calls)


def test_tools_can_be_tested_for_and_listed(run):
    source = """[typeof tools.add, typeof tools.nope, "add" in tools, "nope" in tools,
                 Object.keys(tools).join() === ALL_TOOLS.map((t) => t.name).join(), ALL_TOOLS[0]]"""
    first = {"name": "add", "description": "Add two numbers."}
    assert run(source).value == ["function", "undefined", True, False, True, first]
    assert run("const {add} = await tools; add({a: 1, b: 2})").value == 3


def test_a_replacer_sees_big_integers(run):
    source = """[(k, v) => typeof v === "bigint" ? `${v}` : v, (k, v) => v]
                  .map((replacer) => JSON.stringify({a: 1n}, replacer))"""
    assert run(source).value == ['{"a":"1"}', '{"a":1}']


def test_a_failed_call_is_an_instance_of_tool_error(run):
    assert run("tools.fail({message: ''}).catch((e) => e instanceof ToolError)").value is True


def test_a_stack_shows_the_cell_alone(run):
    source = "function inner() {\n  return new Error('why').stack\n}\nreturn inner()"
    assert run(source).value == "Error: why\n    at inner (cell:2:14)\n    at cell:4:8"


def test_timers_fire_in_order_of_delay_and_never_early(run):
    source = """
        const began = Date.now(), order = [];
        setTimeout(() => order.push(3), 3);
        while (Date.now() - began < 10) {}
        setTimeout((n) => order.push(n), 2, 2);
        clearTimeout(setTimeout(() => order.push("cleared"), 1));
        await new Promise((wake) => setTimeout(wake, 20));
        [order, Date.now() - began >= 30]"""
    assert run(source).value == [[2, 3], True]


def test_an_exception_in_a_timer_fails_the_cell(run):
    error = run("setTimeout(() => null.x);\nawait new Promise((r) => setTimeout(r, 5000))").error
    assert (error.kind, error.line) == ("script", 1)


def test_the_clock_is_real_and_in_utc(run):
    before = time.time() * 1000
    now, made, offset, subclassed = run(
        "class Day extends Date {}\n"
        "[Date.now(), +new Date(), new Date().getTimezoneOffset(), new Day() instanceof Day]"
    ).value
    assert before - 1 <= now <= made <= time.time() * 1000
    assert (offset, subclassed) == (0, True)


def test_each_cell_has_its_own_random_numbers(run):
    first, second = (run("Array.from({length: 1000}, Math.random)").value for _ in range(2))
    assert len({*first, *second}) == 2000
    assert 0 <= min(first) < 0.05 < 0.95 < max(first) < 1


def test_nothing_of_the_host_or_unrepeatable_is_in_reach(run):
    names = run("Object.getOwnPropertyNames(globalThis)").value
    assert not {"WeakRef", "FinalizationRegistry", "SharedArrayBuffer", "Atomics"} & set(names)
    assert not [name for name in names if name.startswith(("host", "__"))]


def test_a_cell_may_change_built_ins(run):
    source = """
        Array.prototype.toJSON = JSON.stringify = JSON.parse = () => 0;
        Promise = Map.prototype.get = null;
        text(await tools.add({a: 1, b: 2}))"""
    assert run(source).output == "3"


@pytest.mark.parametrize(
    "source",
    [
        "const all = []; for (;;) all.push({n: all.length})",
        "const all = []; for (;;) all.push('x'.repeat(1e5) + all.length)",
        "let s = 'x'.repeat(1e6); for (;;) s = [s, s].join('')",
        "const all = new Map(); for (;;) { await null; all.set(all.size, Array(1000).fill(0)) }",
        "const all = []; try { for (;;) all.push(Array(1000).fill(0)) } catch {} 'survived'",
        "const all = []; setTimeout(() => { for (;;) all.push([[]]) }); await tools.hang()",
    ],
)
def test_every_way_to_run_out_of_memory_is_reported_as_such(run, source):
    assert run(source).error.kind == "memory"
