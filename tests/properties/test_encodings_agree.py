"""A result that is copied through JSON comes out as if it had been copied item by item."""

import array
from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemode._core.tools import values

TEXT = st.text(st.characters(exclude_categories=()), max_size=4) | st.sampled_from(
    ["\0", "\0b", '"\0', "\\u0000", ":12345678901234567", "1", "null", "\ud800"]
)
NEAR_THE_EDGE = st.builds(
    lambda sign, step: sign * (2**53 + step), st.sampled_from([1, -1]), st.integers(-2, 2)
)
JSON_LEAVES = st.none() | st.booleans() | st.integers() | NEAR_THE_EDGE | st.floats() | TEXT
# What `marshal` takes, and JSON does not.
ODD_LEAVES = st.binary(max_size=2) | st.sampled_from(
    [(), (1,), {1}, frozenset(), 1j, ..., bytearray(b"a"), memoryview(b"a"), array.array("i", [1])]
)


def containers(inner, keys):
    return st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)


def results(leaves, keys):
    return containers(st.recursive(leaves, lambda v: containers(v, keys), max_leaves=4), keys)


def outcome(value):
    """As text, since `1 == 1.0 == True` and `0.0 == -0.0`."""
    try:
        return ascii(values.encode(value))
    except values.Unserialisable as error:
        return str(error)


def assert_both_ways_agree(value):
    of_another_class = OrderedDict(value) if isinstance(value, dict) else tuple(value)
    assert outcome(value) == outcome(of_another_class)


@settings(max_examples=settings.default.max_examples * 3)
@given(results(JSON_LEAVES, TEXT) | results(JSON_LEAVES | ODD_LEAVES, JSON_LEAVES))
def test_on_any_result(value):
    assert_both_ways_agree(value)


@pytest.mark.parametrize("innermost", [1, [], {}], ids=repr)
@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"k": v}], ids=["list", "dict"])
def test_around_the_greatest_depth(wrap, innermost):
    value = innermost
    for depth in range(values.MAX_DEPTH + 3):
        value = wrap(value)
        if depth > values.MAX_DEPTH - 4:
            assert_both_ways_agree(value)


def test_the_copy_shares_nothing_with_the_result():
    row = {"ids": [1]}
    copy = values.encode([row, row])[0]
    row["ids"].append(2)
    copy[0]["ids"].append(3)
    assert copy == [{"ids": [1, 3]}, {"ids": [1]}]
