"""`load` gives what `store` got, and kept variables hold beside pauses and saved cells."""

import pytest

from codemode import CellLibrary, Limits, sync, tool


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    (folder / "add.js").write_text("// @tool: {}\ntotal = 0; for (n of args.xs) total += n; total")
    (folder / "peek.js").write_text("// @tool: {}\n[typeof total, secret]")
    refund = tool(lambda: 3, name="refund", approval=True)
    limits = Limits(cpu_seconds=60)
    with sync.Runtime([refund], providers=[CellLibrary(folder)], limits=limits) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("value", "check"),
    [
        ("new Map([[30, new Set([1])], [10, 2]])", "v.get(30).has(1) && [...v.keys()][0] === 30"),
        ("{at: new Date(5), best: Infinity}", "v.at.getTime() === 5 && v.best === Infinity"),
        ("[undefined, , -0, NaN]", "0 in v && !(1 in v) && Object.is(v[2], -0) && v[3] !== v[3]"),
        ("((a) => ({a, b: a}))([])", "v.a === v.b"),
        ("((a) => (a.self = a))({})", "v.self === v"),
        ("new (class Order { id = 1; twice() { return 2 * this.id } })()", "v.twice() === 2"),
        (
            "[Decimal('0.1'), /a/g, '\\ud800']",
            "v[0].plus(1).eq(1.1) && v[1].global && v[2] === '\\ud800'",
        ),
        ("['\\0g1', 2n ** 70n]", "v[0] === '\\0g1' && v[1] === 2n ** 70n"),
    ],
)
def test_load_gives_what_store_got(runtime, value, check):
    with runtime.session() as session:
        assert session.exec(f"store('v', {value})").error is None
        assert session.exec(f"const v = load('v'); {check}").value is True


def test_store_refuses_what_could_not_come_back(runtime):
    assert "cannot keep a Promise" in runtime.run("store('v', [Promise.resolve()])").error.message


def test_a_paused_cell_undoes_no_assignment(runtime):
    with runtime.session(keep_variables=True) as session:
        session.exec(
            "const orders = [{id: 1}, {id: 2}]; let [chosen, draft] = orders, same = chosen"
        )
        paused = session.exec("orders.push({id: await tools.refund()})")
        session.exec("chosen = {id: 99}; delete draft")
        session.resume(paused.cell_id, approve=[paused.approvals[0].id])
        seen = session.exec("[orders.length, chosen.id, typeof draft, same === orders[0]]")
    assert seen.value == [3, 99, "undefined", True]


def test_reading_large_variables_loses_none(runtime):
    with runtime.session(keep_variables=True) as session:
        for name in "orders", "users":
            session.exec(f"const {name} = Array.from({{length: 251000}}, () => ({{}}))")
        assert session.exec("orders.length + users.length").value == 502_000
        assert session.exec("Object.keys(globalThis).map((n) => n.length)").value == [6, 5]
        assert session.exec("users.length").value == 251_000


def test_kept_search_parameters_stay_with_their_url(runtime):
    with runtime.session(keep_variables=True) as session:
        session.exec("const url = new URL('http://a.invalid/?page=1'), query = url.searchParams")
        assert session.exec("query.set('page', '2'); url.search").value == "?page=2"


@pytest.mark.parametrize("word", ["let", "const", ""])
def test_a_saved_cell_shares_no_variable_with_its_caller(runtime, word):
    with runtime.session(keep_variables=True) as session:
        result = session.exec(f"{word} total = 500; [await tools.add({{xs: [1, 2]}}), total]")
        assert result.value == [3, 500]
        assert "secret is not defined" in session.exec("let secret = 1; tools.peek()").text
        assert sorted(session.exec("Object.keys(globalThis)").value) == ["secret", "total"]


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("new WeakSet().add({})", "[WeakSet]"),
        ("const a = {}; a.a = a; new Map().set(1, a)", '{"1":{"a":"[Circular]"}}'),
        ("const n: number = 1; n ?.3 : false", "0.3"),
        ("void Array.from(['a', 'b'], text); text('n', 0)", "a\nb\nn 0"),
    ],
)
def test_valid_code_does_not_fail(runtime, source, output):
    result = runtime.run(source)
    assert (result.error, result.output) == (None, output)


def test_crypto_does_not_draw_on_the_generator_of_math_random(runtime):
    def second_number(between):
        return runtime.session(seed=1).exec(f"Math.random(); {between}; Math.random()").value

    assert (
        second_number("crypto.randomUUID()") == second_number("") != second_number("Math.random()")
    )
