import pytest

NAP = "await new Promise(r => setTimeout(r, 1))"
MAIN = f"async function main() {{ {NAP}; text('ran') }}\n"


@pytest.mark.parametrize(
    "source",
    [
        "```js title=a.js\ntext('ran')\n```",
        "\ufeff\r\n````\r\n/*\r\n```\r\n*/ text('ran')\r\n````\r\n",
        "~~~ts\ntext('ran')\n~~~",
        "```javascript\ntext('ran')",
        "```js text('ran')```",
        "```\n`ran````",
        '// @exec: {"yield_time_ms": 5}\n```js\ntext("ran")\n```',
        "```js\n#!/usr/bin/env node\ntext('ran')\n```",
        "async () => { text('ran') };",
        "(async () => { text('ran') })",
        "async function () { text('ran') }",
        "async function work()\n{ text('ran') } // work",
        "const work = async (n = 1) => text('ran')",
        "async ({ tools }) => text(await tools.echo({ value: 'ran' }))",
        "const word = 'ran'\nasync function main() { text(word) }",
        "export default async () => { text(word) }\nconst word = 'ran'",
        "export default 'ran'",
        "export const a = 'ran'\nexport { a }\ntext(a)",
        MAIN,
        MAIN + "export default main",
        MAIN + "main()\nexport default main;",
        "export default " + MAIN + "await main()",
        MAIN + "const alias = main, done = await alias()",
        MAIN + "void main()",
        MAIN + "main().catch(console.error);\nconst after = 1",
        "main();\n" + MAIN,
        "const main = () => text('ran'), done = main()",
        f"(async () => {{ {NAP}; text('ran') }})();\nlet after",
        "let x = 1;\n{ if (x) { text('ran') } }",
    ],
)
def test_the_code_runs_once(run, source):
    result = run(source)
    assert (result.error, result.output) == (None, "ran")


def test_work_that_was_not_awaited_keeps_its_order(run):
    assert run(MAIN + "main(); text('first')").output == "first\nran"


def test_a_function_that_needs_arguments_is_not_called(run):
    result = run("function drop(id) { tools.echo({ value: 1 }) }")
    assert (result.error, result.calls) == (None, [])


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("const a = 1, b = 2\n{ a, b }", {"a": 1, "b": 2}),
        ("{ a: 1, 'b': [2] }", {"a": 1, "b": [2]}),
        ("const a = 1\nif (a)\n{ a }", 1),
        ("if (false)\n  return [1]\n2", 2),
        ("~~~5", -6),
    ],
)
def test_the_value(run, source, value):
    result = run(source)
    assert (result.error, result.value) == (None, value)


@pytest.mark.parametrize(
    ("source", "line", "advice"),
    [
        ("text(1)\nimport { a } from 'a'", 2, "`tools`"),
        ("export { a } from 'a'", 1, "`tools`"),
        ("import json\nprint(1)", 1, "JavaScript"),
        ("xs = [1]\nfor x in xs:\n    print(x)", 2, "JavaScript"),
        ("def f():\n    return 1", 1, "JavaScript"),
        ("namespace A { export const a = 1 }", 1, "const Name"),
        ("```js\ntext(1)\n```\n```js\ntext(2)\n```", 3, "one block"),
        ("Here it is:\n```js\ntext(1)\n```", 1, "prose"),
        ("```js\n// @exec: {]\n1\n```", 2, "pragma"),
        ("{\n a: 1,\n b: 2,\n c: ,\n}", 4, "SyntaxError"),
        ("async () => {\n  let a = ;\n}", 2, "SyntaxError"),
    ],
)
def test_what_cannot_run_says_why(run, source, line, advice):
    result = run(source)
    assert (result.error.kind, result.error.line, result.output) == ("syntax", line, "")
    assert advice in result.error.message


@pytest.mark.parametrize(
    ("source", "line", "column"),
    [
        ("'é😀'; missing", 1, 7),
        ("'é😀'; let b = ;", 1, 15),
        ("```ts\nconst é: string = missing\n```", 2, 19),
        ("text(1)\nconst [a] = null", 2, 1),
        ("const x = {}; text(1)\nconst {a: {b}} = x", 2, 1),
        ("text(1)\nreturn null.x", 2, 1),
        ("text(1)\nconst c = [][0].x", 2, 1),
        ("for (const x of [null]) {\n  text(1)\n  const [a] = x\n}", 3, 3),
    ],
)
def test_a_position_counts_the_characters_that_the_model_wrote(run, source, line, column):
    error = run(source).error
    assert (error.line, error.column) == (line, column)


def test_thousands_of_constants_stay_constant(run):
    def cell(count, last):
        return run("".join(f"const v{n} = {n};\n" for n in range(count)) + last)

    assert cell(3000, "let [a] = [v2999]; const f = () => a + v1; f()").value == 3000
    assert "read-only" in cell(1001, "v1 = 2").error.message
    assert cell(1001, "const [a] = null").error.line == 1002
