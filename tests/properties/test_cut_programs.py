"""With kept variables, a program that is cut into cells prints what it prints whole."""

import re

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from support import TOOLS

from codemode import sync

# `dump` numbers objects as it meets them, so that it shows what is shared.
PRELUDE = """
let count = 0, last = {};
class Box { static made = 0; constructor(item) { this.item = item; Box.made++ }
  get size() { return Box.made } }
function dump(value, seen = new Map()) {
  if (Object(value) !== value) return typeof value + (Object.is(value, -0) ? "-" : String(value));
  if (seen.has(value)) return `#${seen.get(value)}`;
  seen.set(value, seen.size);
  const items = value instanceof Map ? [...value].flat() : value instanceof Set ? value : [];
  const fields = [...items, ...Object.entries(value).flat(), +(value instanceof Date && value)];
  const kind = [value.constructor.name, Object.isFrozen(value), value instanceof Box && value.size];
  return `${kind}(${fields.map((field) => dump(field, seen))})`;
}
const use = (f) => (typeof f !== "function" ? f : f.prototype ? new f() : f());
const put = (into, item) => {
  if (into instanceof Map) into.set(count++, item);
  else if (into instanceof Set) into.add(item);
  else if (into instanceof Date) into.setTime(count++);
  else if (into instanceof Uint8Array) into[0]++;
  else if (Object(into) === into) into[Array.isArray(into) ? into.length : "put"] = item;
};
"""
# NEW is a new name; A and B are earlier ones.
VALUES = [
    *("A", "-0", "2n ** 64n", "'é'", "undefined", "++count", "[A, , B]", "{a: A, b: [B, A]}"),
    *("new Map([[A, B]])", "new Set([A, B])", "new Date(count)", "new Uint8Array(2)"),
    *("new Box(A)", "new Error(count)", "Object.freeze({a: A})", "Object.values(A ?? 0)[0]"),
    *("use(A)", "() => A", "() => [count++, last]", "{get now() { return count }}"),
    *("function () { this.a = A }", "class extends Box { b = B }", "await tools.echo({value: 1})"),
]
UNKEEPABLE = [
    *("Promise.resolve(1)", "((count) => () => count++)(7)", "(() => A).bind(null)"),
    *("[1].map((last) => () => last)", "new (class { #p = 1; get p() { return this.#p } })()"),
]
DECLARATIONS = [
    *("const NEW = VALUE", "let NEW = VALUE", "var NEW = VALUE", "NEW = VALUE"),
    *("const {k: [NEW]} = {k: [VALUE]}", "for (var NEW of [0, VALUE]) count++"),
    *("function NEW() { this.n = count++; return B }", "class NEW { static s = [count++, A] }"),
    "let NEW; try { NEW = VALUE; throw 0 } catch { count++ }",
]
ACTIONS = [
    *("put(A, VALUE)", "put(A, B)", "last = VALUE", "text(dump(use(A)))", "text(dump([A, B]))"),
    *("try { A = VALUE } catch (e) { if (e.name !== 'TypeError') throw e }", "text(A === B)"),
]


@st.composite
def programs(draw):
    """Statements, and whether all that they make can be kept."""
    is_keepable = draw(st.integers(0, 3)) > 0
    values = st.sampled_from(VALUES if is_keepable else VALUES + 2 * UNKEEPABLE)
    names, statements = ["last"], []
    for n in range(draw(st.integers(3, 10))):
        form = draw(st.sampled_from(DECLARATIONS + ACTIONS))
        statement = form.replace("VALUE", draw(values)).replace("NEW", f"v{n}")
        for placeholder in "A", "B":
            statement = re.sub(rf"\b{placeholder}\b", draw(st.sampled_from(names)), statement)
        statements.append(f"{statement}; void 0;")
        names += [f"v{n}"] * ("NEW" in form)
    everything = ", ".join(names)
    return [*statements, f"text(dump([{everything}, count, Box.made]))"], is_keepable


@pytest.fixture(scope="module")
def runtime():
    with sync.Runtime(TOOLS) as runtime:
        yield runtime


@settings(max_examples=settings().max_examples // 2)
@given(programs(), st.data())
def test_a_program_can_be_cut_at_any_statement(runtime, program, data):
    statements, is_keepable = program
    cells = [PRELUDE]
    for statement in statements:
        if data.draw(st.integers(0, 2)):
            cells.append(statement)
        else:
            cells[-1] += f"\n{statement}"
    whole, lines = runtime.run("\n".join(cells)), []
    assert whole.success, whole.text
    with runtime.session(keep_variables=True) as session:
        for cell in cells:
            result = session.exec(cell)
            lines += result.output.splitlines()
            if result.error:
                break
    if result.error and "was not kept" in result.error.message:
        event("a clear error")
        assert not is_keepable and lines == whole.output.splitlines()[: len(lines)], result.text
    else:
        event("the same answer")
        assert (lines, result.status) == (whole.output.splitlines(), "completed"), result.text
