"""Values and schemas that belong to no tool."""

from string import ascii_lowercase
from typing import Any

from hypothesis import strategies as st

# All but surrogates. `codec="utf-8"` gives the same, after seconds spent encoding each one.
CHARACTERS = st.characters(exclude_categories=["Cs"])

# The fuzzer draws every choice evenly, so these say for themselves which values are common.
ALPHABETS = st.sampled_from(ascii_lowercase), st.characters(max_codepoint=127), CHARACTERS
TEXT = st.one_of([st.text(alphabet) for alphabet in ALPHABETS])
INTEGERS = st.builds(
    lambda n, bits, sign: n % 2**bits * sign,
    st.integers(0, 2**72 - 1),
    st.sampled_from([1, 2, 3, 4, 7, 10, 16, 32, 72]),
    st.sampled_from([1, 1, 1, -1]),
)

_MAX_LEAVES = 12
_FIELDS = st.sampled_from(["a", "b", "c", "get-item", "__proto__", "é"])
_SCALARS = st.none() | st.booleans() | INTEGERS | st.floats(-1e9, 1e9) | TEXT


def values() -> st.SearchStrategy[Any]:
    """Values that come back equal from a cell: JSON, bytes, and integers of any size.

    JavaScript has one kind of number, so `2.0` comes back as `2`.
    """
    edges = st.sampled_from([2**53 - 1, 2**53, -(2**53), 2**64 + 1, "\0", "\0b", "\0n1"])
    floats = st.floats(allow_nan=False, allow_infinity=False)
    return _nested(_SCALARS | floats | st.binary() | edges)


def json_values() -> st.SearchStrategy[Any]:
    return _nested(_SCALARS)


def _nested(leaves: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=4) | st.dictionaries(_FIELDS | TEXT, inner, max_size=4)
        ),
        max_leaves=_MAX_LEAVES,
    )


def schemas() -> st.SearchStrategy[dict[str, Any]]:
    """Input schemas of draft 2020-12. Each describes an object, and some object fits it."""
    return _objects(st.recursive(_scalar_schemas(), _compound_schemas, max_leaves=6))


def _scalar_schemas() -> st.SearchStrategy[dict[str, Any]]:
    low, high = st.integers(-5, 0), st.integers(3, 100)
    choices = st.lists(st.sampled_from(["red", "green", 1, 2.5, None]), min_size=1, unique=True)
    return st.one_of(
        _typed("boolean"),
        _typed("null"),
        _typed("integer", minimum=low, maximum=high, multipleOf=st.integers(1, 3)),
        _typed("number", exclusiveMinimum=low, maximum=high),
        _typed("string", minLength=st.integers(0, 3), maxLength=high),
        _typed("string", pattern=st.sampled_from(["^[a-z]+$", "^[0-9]{3}$", "x"])),
        st.fixed_dictionaries({"enum": choices}),
    )


def _compound_schemas(inner: st.SearchStrategy[Any]) -> st.SearchStrategy[dict[str, Any]]:
    return st.one_of(
        _typed("array", items=inner, minItems=st.integers(0, 2), maxItems=st.integers(2, 5)),
        st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=2, max_size=3)}),
        _objects(inner),
    )


def _typed(kind: str, **keywords: st.SearchStrategy[Any]) -> st.SearchStrategy[dict[str, Any]]:
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=keywords)


@st.composite
def _objects(draw: st.DrawFn, fields: st.SearchStrategy[Any]) -> dict[str, Any]:
    properties = draw(st.dictionaries(_FIELDS, fields, max_size=4))
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name in properties if draw(st.booleans())],
        "additionalProperties": draw(st.booleans()),
    }
