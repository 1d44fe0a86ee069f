import pytest


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("1; 2", 2),
        ("1\n2;;\n// done\n/* really */", 2),
        ("const a = 1\na + 1", 2),
        ("const a = 1\n+ 1", None),
        ("const a = [5, 6]\n[1]", None),
        ("const a = {1: 2}\n[1]", None),
        ("for (const x of [1]) {}\n[1, 2].length", 2),
        ("function f() { return 3 }\n(f())", 3),
        ("[1, 2]\n  .map(x => x * 2)\n  .join()", "2,4"),
        ("true\n ? 'yes'\n : 'no'", "yes"),
        ("await\n  7", 7),
        ("'a;b'", "a;b"),
        ("`a;\n${ {b: `}`}.b }\nc`", "a;\n}\nc"),
        ("/[;'(]/.test('(')", True),
        ("const a = 8, g = 2; a / 2 /g", 2),
        ("let i = 4; const h = i++ / 2; // it's /\nh", 2),
        ("if (true) /'/.test('');\n5", 5),
        ("({a: 1})", {"a": 1}),
        ("Promise.resolve(4)", 4),
        ("tools.add({a: 1, b: 2})", 3),
        ("1 === 1 && 2 >= 1 && 1 <= 2 && 1 != 2", True),
        ("let a; true ? a = 1 : 2", 1),
        ("const letter = 1, iffy = 2\niffy + letter", 3),
        ("let a; a = 5", None),
        ("let a = 1; a += 5", None),
        ("let a = 1; a >>= 1", None),
        ("let a; a ??= 5", None),
        ("let a = 1; a++", None),
        ("let a, b; [a, b] = [1, 2]", None),
        ("let a; ({a} = {a: 1})", None),
        ("const o = {}; o.x = 1", None),
        ("if (true)\n  5", 5),
        ("if (false) 1\nelse\n  5", 5),
        ("if (false) { 1 }", None),
        ("if (0) 1; else if (1) { 2; 3 } else 4", 3),
        ("if (1)\n{\n  7\n}\nelse\n{\n  8\n}", 7),
        ("if (0) {} else'tight'", "tight"),
        ("if (1) { ({ a: 1 }) } // done", {"a": 1}),
        ("let a; if (1) { a = 1 }", None),
        ("if (1) { return 1; 2 }", 1),
        ("if (1) { for (const x of [1])\n x }", None),
        ("if (1) for (const x of [1])\n x", None),
        ("for (const x of [1]) if (x) x; else 2", None),
        ("for (const x of [1])\n if (x) { x }", None),
        ("if (1) { 5 } const after = 1", None),
        ("try { 1 } finally { 2 }", 1),
        ("try { 1 } finally\n{ 2 }", 1),
        ("try { null.x; 1 } catch { 2 } finally { await 0 }", 2),
        ("try { null.x } catch (e) { const quiet = 1 }", None),
        ("try { const [a] = [1]; if (a) { tools.add({a, b: 1}) } } catch { 0 }", 2),
        ("const seen = []\nfor (const x of [1, 2])\n  seen.push(x)", None),
        ("do {} while (false)", None),
        ("return 1\n2", 1),
    ],
)
def test_the_last_expression_is_the_value(run, source, value):
    result = run(source)
    assert (result.error, result.value) == (None, value)


def test_a_loop_without_braces_runs_to_its_end(run):
    assert run("for (const n of [1, 2])\n  text(n)").output == "1\n2"


@pytest.mark.parametrize(
    ("source", "kind", "line", "column"),
    [
        ("text(1);\nnull.x", "script", 2, 1),
        ("if (1) {\n  1; missing\n}", "script", 2, 6),
        ("const a = {};\n1; a.b.c", "script", 2, 4),
        ("function f() {\n  return missing\n}\nf()", "script", 2, 10),
        ("\n\nawait tools.fail({message: 'no'})", "script", 3, 13),
        ("text(1);\nconst b = ;", "syntax", 2, 11),
        ("if (true) {\n  text(1)\n\n", "syntax", 2, None),
        ("text(1)\n}\ntext(2); {", "syntax", 2, 1),
    ],
)
def test_an_error_points_into_the_cell(run, source, kind, line, column):
    error = run(source).error
    assert (error.kind, error.line, error.column) == (kind, line, column)


def test_nothing_of_a_cell_with_a_syntax_error_runs(run):
    result = run("} tools.add({a: 1, b: 2}); text('ran'); {")
    assert (result.error.kind, result.output, result.calls) == ("syntax", "", [])
