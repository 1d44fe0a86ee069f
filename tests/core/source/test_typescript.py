import pytest


@pytest.mark.parametrize(
    "source",
    [
        "import type { A } from 'a'; import { type B } from 'b'; export type { A }; 7",
        "export interface A { a: 1 }\nexport const a: A = 7; a",
        "let a = 7\ntype T = 1\n[a][0]",
        "const a = 7 as number\n(a)",
        "const f = (a: number): {\n a: number\n} => ({ a }); f(7).a",
        "const f = async <\nT\n>(a: T) => a; f(7)",
        "const f = () => <any>{ a: <number>7 }; f()!.a satisfies number",
        "function f(a: string): 1\nfunction f(this: void, a?: any): a is 1 { return a }\nf(7)",
        "abstract class A<T> implements B { abstract m(): T; abstract x: 1; y = 7 }\n"
        "class C extends A<1> { declare y: 1; [k: string]: any; z!: 1; get: 1\n"
        " private override m?() { return this.y } }\nnew C().m()",
        "class A { constructor(readonly a: number) {} }\n"
        "class B extends A { constructor(private b = 4) { super(3)\n this.c = this.a + this.b } }\n"
        "new B().c",
        "const enum E { A = 1 << 1, B, /* c */ C = A + B + 1, 'd-e', }; E['d-e']",
        "enum E { A = 'seven!!', default = 'x' }; E.A.length + Object.keys(E).length - 2",
        "enum E { A = 3 }\nenum E { B = 4 }\nE.A + E.B",
        "namespace N { export type A = 1 }\ndeclare global { var x: 1 }\n7",
        "const f = x => x; f<string>(7)",
        "const f = x => x, seen = {}; seen.Order = 1; f<Order>(7)",
        "new Map<string, Order[]>().size + 7",
        "[7].reduce<Record<string, number>>((o, n) => ({ n }), {}).n",
        "class Order {}; new Set<Order>([1]).size + 6",
        "[7].map(number => number).reduce<number>((a, b) => a + b, 0)",
        "await tools.add<Sum>({ a: 3, b: 4 })",
        "const a: number = 1, b = 2, f = (x, y) => x + y + 5; f(a < b, b > (a))",
        "let n = 0; for (const x: number of [3, 4]) n += x; n",
        "let a: import('x').Y<Z>[] = [7]; a[0]",
        "class A<in out T> { accessor a: T = 7 }; new A().a",
        "interface A { a: string b: number }\nconst a: string? = 7; a",
        "try { throw 7 } catch (e: unknown) { return e as number }",
        "const é: string = '😀'; `${é.length as number}` * 3 + 1",
        "export default async function (): Promise<number> { return 7 }",
    ],
)
def test_types_do_not_block_a_run(run, source):
    result = run(source)
    assert (result.error, result.value) == (None, 7)


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("const a: number = 1\nconst b = ;", 2),
        ("function f(a: number): void {\n  const b: string = 'x'\n  g(a, b\n}", 4),
        ("const f = async (a: A): Promise<void> => {\n  let b: B = 1\n  if (a) {\n  b++\n}", 5),
        ("interface A { a: 1 }\nconst o: A = {\n  a: 1\n  b: 2\n}", 4),
        ("const a: string[] = []\nconst b: string = 'open\ntext(b)", 2),
        ("text(1)\ninterface A { a: number\nawait tools.add({ a: 1, b: 2 })", 2),
    ],
)
def test_a_real_syntax_error_is_found_among_types(run, source, line):
    result = run(source)
    assert (result.error.kind, result.error.line, result.output) == ("syntax", line, "")


def test_a_stack_trace_keeps_its_lines(run):
    assert "cell:5:" in run("enum E {\n A,\n}\ntype T =\n 1; new Error().stack").value


def test_a_deep_cell_is_rewritten(run):
    assert run("const a: number = " + "1 + " * 5000 + "1; a").value == 5001
