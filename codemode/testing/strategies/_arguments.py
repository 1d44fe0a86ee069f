"""Arguments that a tool must accept, and near misses that it must refuse."""

import copy
from collections.abc import Iterator
from typing import Any

from hypothesis import reject
from hypothesis import strategies as st

from codemode import CodemodeError, Tool, ToolContext, ToolError, ToolLike
from codemode._core.schema.compiling import subschemas
from codemode._core.tools.function import FunctionTool
from codemode._core.tools.tool import InvalidArguments
from codemode.integrations._standalone import as_tool
from codemode.testing.strategies._builder import Builder
from codemode.testing.strategies._oracle import Oracle

_WRONG_VALUES: tuple[Any, ...] = (None, "", "x", 0, -1, 0.5, True, [], {}, [None])
_MAX_OVERSIZE = 10_000
_MAX_TRIES = 100
_NO_CONTEXT = ToolContext(session_id="", cell_id=None, call_id="", deps=None)


class CannotGenerate(CodemodeError, ValueError):
    """No arguments can be made from a tool's schema. The message says why."""


def arguments(tool: ToolLike) -> st.SearchStrategy[Any]:
    """Arguments that fit the tool's schema, its formats and, for a function, its types.

    Raises:
        CannotGenerate: It is plain from the schema that there are none.
    """
    tool = as_tool(tool)
    oracle, fitting = _read(tool)
    return fitting.filter(lambda given: oracle.accepts(given) and _converts(tool, given))


def invalid_arguments(tool: ToolLike) -> st.SearchStrategy[Any]:
    """Arguments that one change has made invalid: a field missing, misspelt, or a wrong value.

    It gives nothing if the tool takes any object.
    """
    oracle, fitting = _read(as_tool(tool))
    wrong = [*_WRONG_VALUES, *_just_past_bounds(oracle.schema)]

    @st.composite
    def near_misses(draw: st.DrawFn) -> Any:
        misses = list(_changes(draw(fitting.filter(oracle.accepts)), wrong, is_root=True))
        start = draw(st.integers(0, len(misses) - 1))
        for miss in (misses[start:] + misses[:start])[:_MAX_TRIES]:
            if not oracle.accepts(miss):
                return copy.deepcopy(miss)
        return reject()

    return near_misses()


def _read(tool: Tool) -> tuple[Oracle, st.SearchStrategy[Any]]:
    try:
        oracle = Oracle(tool.name, tool.input_schema)
    except ToolError as error:
        raise CannotGenerate(error.message) from error
    builder = Builder(oracle)
    # A cell passes an object, unless the schema asks for something else.
    says_nothing = oracle.schema is True or oracle.schema == {}
    fitting = builder.build({"type": "object"} if says_nothing else oracle.schema)
    if fitting.is_empty:
        reason = next(iter(builder.obstacles), "no value fits it")
        raise CannotGenerate(f"Cannot generate from the schema of {tool.name}: {reason}.")
    return oracle, fitting.map(copy.deepcopy)  # Constants belong to the schema.


def _converts(tool: Tool, given: Any) -> bool:
    """A function's types may ask for more than its schema can say."""
    if isinstance(tool, FunctionTool):
        try:
            tool._signature.bind(copy.deepcopy(given), _NO_CONTEXT)
        except InvalidArguments:
            return False
        except Exception:
            return True  # A validator that panics has a bug, which a test should meet.
    return True


def _just_past_bounds(schema: Any) -> Iterator[Any]:
    steps = {"minimum": -1, "maximum": 1, "exclusiveMinimum": 0, "exclusiveMaximum": 0}
    found: dict[Any, None] = {}
    for node in subschemas(schema):
        for keyword, step in steps.items():
            if isinstance(node.get(keyword), int | float):
                found[node[keyword] + step] = None
        if isinstance(longest := node.get("maxLength"), int) and longest < _MAX_OVERSIZE:
            found["x" * (longest + 1)] = None
    return iter(found)


def _changes(value: Any, wrong: list[Any], *, is_root: bool = False) -> Iterator[Any]:
    if isinstance(value, dict):
        for name, item in value.items():
            without = {key: other for key, other in value.items() if key != name}
            yield without
            yield without | {f"{name}_": item}
            yield from (value | {name: changed} for changed in _changes(item, wrong))
        yield value | {"unknown": 0}
    elif isinstance(value, list) and value:
        yield value[1:]
        yield [*value, value[0]]
        yield from ([changed, *value[1:]] for changed in _changes(value[0], wrong))
    if not is_root:
        yield from wrong
    elif not isinstance(value, dict):
        yield from (other for other in wrong if other is not None)  # That means no argument.
