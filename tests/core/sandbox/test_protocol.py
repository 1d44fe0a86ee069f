import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codemode._core.sandbox import protocol
from codemode._core.sandbox.protocol import FromWorker, ProtocolError, encode, frame

MESSAGES = st.one_of(
    st.builds(protocol.Call, st.text(), st.binary(max_size=64)),
    st.builds(protocol.Print, st.text(), st.integers()),
    st.builds(protocol.Store, st.text(), st.binary(max_size=64)),
    st.builds(protocol.Returned, st.binary(max_size=64)),
    st.builds(protocol.Yield),
)


@given(st.lists(MESSAGES), st.integers(1, 50))
def test_any_split_decodes_alike(messages, step):
    stream, decoder = b"".join(map(encode, messages)), FromWorker(64)
    pieces = [stream[at : at + step] for at in range(0, len(stream), step)]
    decoded = [message for piece in pieces for message in decoder.feed(piece)]
    assert [(type(m), m) for m in decoded] == [(type(m), m) for m in messages]


@pytest.mark.parametrize("lengths", [(1 << 31, 0), (10, 65)])
def test_an_oversized_frame_is_refused_from_its_lengths_alone(lengths):
    with pytest.raises(ProtocolError, match="oversized"):
        list(FromWorker(64).feed(struct.pack("<II", *lengths)))


@pytest.mark.parametrize(
    ("header", "value"),
    [
        (b"", b""),
        (b"\xff", b""),
        (b"7", b""),
        (b"[]", b""),
        (b"[[]]", b""),
        (b"[" * 100_000, b""),
        (b'["Start", "", 1.0, 1, 1, ""]', b""),
        (b'["Call", true]', b"{}"),
        (b'["Call", 1]', b"{}"),
        (b'["Print", "text", 0, 0]', b""),
        (b'["Yield"]', b"stray"),
        (b'["Yield"] and more', b""),
        (b'{"Yield": 1}', b""),
    ],
    ids=lambda part: repr(part[:20]),
)
def test_a_malformed_frame_is_refused(header, value):
    with pytest.raises(ProtocolError):
        list(FromWorker(64).feed(frame(header, value)))
