"""Valid JavaScript does the same as a cell and through `eval`, which no rewriting reaches."""

import json

from hypothesis import assume, given, settings
from hypothesis import strategies as st

PRELUDE = (
    "let a = 1, b = 2, c = 3, type = 4, as = 5, n = 0, xs = [1, 2];"
    "class Box { static max = 2 }"
    "const f = (...all) => (text('effect ' + JSON.stringify([++n, all])), n);"
)
ATOMS = st.sampled_from(
    [
        *("a", "b", "type", "as", "7", "xs.length", "xs[0]", "Math.PI", "Infinity", "n++", "f()"),
        *("'é: <T>(x) }'", "`;\n${a}\nconst [x] = 1`", "/[}'`]/.source", "'export default'"),
    ]
)
FORMS = [
    *("f(a < b, c < {}, 8 >> ({}))", "[{} < Box.max, b > (c), a<'2'>({})]"),
    *("f({}, {})", "[{} < b, c > ({})]", "f(a < {}, {} > (c))", "({} < b > ({}))", "({} + {})"),
    *("(a ? ({}) : b => {})", "({} / {} / 2)", "[{}, {}][1]", "({{ a: {}, if() {{}} }}, {})"),
]
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=4,
)
STATEMENTS = st.builds(
    str.format,
    st.sampled_from(
        [
            *("{}", "f({})", "a = {}", "var [v] = [{}]", "{{ f({}) }}", "b = {{ 1: {} }}"),
            *("if (a > 9)\n var [v] = [f({})]", "if (a) {{ const [k] = [{}]; f(k) }} else\n f()"),
            *("for (const x of xs)\n f({})", "do\n f({})\nwhile (0)", "{{ if (a) {{ f({}) }} }}"),
            *("out: {{ if (b) {{ f({}) }} }}", "function main() {{ f({}) }}\nmain()", "// {!r}\n"),
            "var g = async () => {{ f({}) }}; g()",
            "f(String(() => {{ const [k] = [{}]; return [k] }}))",
        ]
    ),
    EXPRESSIONS,
)
PROGRAMS = st.lists(
    st.tuples(STATEMENTS, st.sampled_from([";", "\n", ";\n"])), min_size=1, max_size=5
)


@settings(max_examples=400)
@given(PROGRAMS, st.none() | EXPRESSIONS)
def test_rewriting_keeps_the_meaning(run, statements, last):
    source = PRELUDE + "".join(map("".join, statements)) + (f";[{last}]" if last else "")
    expected = run(f"return (0, eval)({json.dumps(source)})")
    assume(not expected.error or "SyntaxError" not in expected.error.message)
    actual = run(source)

    def effects(result):
        lines = result.output.splitlines()
        return [line for line in lines if line.startswith("effect")]

    assert bool(actual.error) == bool(expected.error)
    if last:
        assert (repr(actual.value), actual.output) == (repr(expected.value), expected.output)
    else:  # The value of `eval` also comes from assignments, blocks and loops.
        assert effects(actual) == effects(expected)
