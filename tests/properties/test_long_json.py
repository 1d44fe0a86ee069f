"""JSON that is read in pieces is the same as JSON that is read whole, wherever it is cut."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codemode._core.util import long_json

texts = st.text('a,:"\\[]{}é', max_size=6)
data = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=20,
)


@given(data, st.integers(1, 30), st.sampled_from([None, 1]))
def test_any_cut_gives_the_same_value(value, size, indent):
    text = json.dumps(value, indent=indent)
    with patch.object(long_json, "PIECE_BYTES", size):
        read = long_json.read_in_pieces(text.encode(), json.loads, 200)
    assert json.dumps(read, indent=indent) == text


@pytest.mark.parametrize(
    "text",
    ["1,2", "[1,2", "[1,2}", "[1]],[[2]", '["a,b', '{"a":1,"b":2,"a":[3,4]}', "[[[1,2]]]"],
)
def test_what_cannot_be_joined_is_refused(text):
    with patch.object(long_json, "PIECE_BYTES", 1), pytest.raises(ValueError):
        long_json.read_in_pieces(text.encode(), json.loads, 2)
