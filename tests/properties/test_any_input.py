"""What reads a worker's bytes or a model's text gives an answer, whatever it is given."""

import json
import re
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemode import Limits, sync
from codemode._core.cells.conversation import Refused, read_request
from codemode._core.sandbox import protocol

MANY = settings(max_examples=settings.default.max_examples * 2)
TEXT = st.text(st.characters(exclude_categories=()), max_size=20)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)

KINDS = get_args(protocol.WorkerMessage)
FIELDS = {int: st.integers(), float: st.floats(0, 1e15), str: TEXT, bytes: st.binary(max_size=20)}
FIELDS[bool] = st.booleans()
GOOD_FRAMES = st.one_of(
    st.builds(kind, *map(FIELDS.get, kind.__annotations__.values())) for kind in KINDS
).map(protocol.encode)
HEADERS = st.builds(
    lambda kind, fields: [kind.__name__, *fields],
    st.sampled_from(KINDS),
    st.lists(JSON, max_size=4),
)
ODD_FRAMES = st.builds(
    protocol.frame,
    (HEADERS | JSON).map(lambda header: json.dumps(header).encode()) | st.binary(max_size=20),
    st.binary(max_size=70),
)


@st.composite
def streams(draw):
    stream = bytearray().join(draw(st.lists(GOOD_FRAMES, max_size=4)))
    stream += draw(ODD_FRAMES | GOOD_FRAMES | st.binary(max_size=20))
    if stream and draw(st.booleans()):
        stream[draw(st.integers(0, len(stream) - 1))] = draw(st.integers(0, 255))
    return bytes(stream)


def decoded(stream, step):
    decoder, messages = protocol.FromWorker(64), []
    try:
        for at in range(0, len(stream), step):
            for message in decoder.feed(stream[at : at + step]):
                messages.append((type(message), message))
    except protocol.ProtocolError as error:
        return messages, str(error)
    return messages, None


@MANY
@given(streams(), st.integers(1, 30))
def test_any_bytes_give_typed_messages_or_a_protocol_error_however_split(stream, step):
    messages, error = decoded(stream, step)
    assert (messages, error) == decoded(stream, len(stream) + 1)
    for kind, message in messages:
        assert list(map(type, message)) == list(kind.__annotations__.values())
        assert all(len(field) <= 64 for field in message if isinstance(field, bytes))


def soup(pieces, separators=("",)):
    piece = st.one_of(*[st.sampled_from(pieces).map(str) for _ in range(9)], TEXT)
    pairs = st.lists(st.tuples(piece, st.sampled_from(separators)), max_size=14)
    return pairs.map(lambda chosen: "".join(map("".join, chosen)))


SETTINGS = st.dictionaries(
    st.sampled_from(["yield_time_ms", "max_output_tokens", "other"]), st.integers(-1) | JSON
)
FRAMING = soup(
    [
        *("// @exec:", "//@exec", "{", "}", '"yield_time_ms":', "1e999", "NaN", "9" * 5000, "x"),
        *("```", "````", "~~~", "js", "`", "\n", "\r\n", "\r", " ", "\ufeff", "\u2028", "\0"),
    ]
)
PRAGMAS = st.builds("// @exec: {}\n{}".format, (SETTINGS | JSON).map(json.dumps), FRAMING)


@MANY
@given(PRAGMAS | FRAMING, st.sampled_from([None, 0, 50]))
def test_any_pragma_is_refused_or_stays_within_the_limits(source, yield_seconds):
    limits = Limits(yield_seconds=yield_seconds)
    lines = len(re.split(r"\r\n|\r|\n", source))
    try:
        request = read_request(source, limits)
    except Refused as refused:
        assert refused.error.kind in ("syntax", "limit")
        assert 1 <= (refused.error.line or 1) <= lines
        assert refused.error.message.encode()
        return
    assert request.source.strip()
    assert request.source.count("\n") < lines
    assert 0 <= request.max_output_tokens <= limits.max_output_tokens
    if yield_seconds is None:
        assert request.yield_seconds is None
    else:
        assert 0 <= request.yield_seconds <= yield_seconds


TOKENS = [
    *"()[]{}<>,;:.?!=/*`'\"\\@#|&",
    *("...", "=>", "${", "/*", "*/", "//", "#!"),
    *("export", "default", "import", "from", "async", "await", "function", "class", "return"),
    *("const", "let", "if", "else", "do", "type", "interface", "enum", "as", "satisfies"),
    *("declare", "namespace", "abstract", "private", "main", "tools", "x", "T", "1", "é", "😀"),
]
PROGRAMS = [
    "export default async function main({tools}: Env): Promise<void> { text(`a${1}`) }",
    "interface P { x?: number }\nconst [p] = [{x: 1}] as P[];\np.x! satisfies number",
    "enum E { A = 1, B }\nclass C<T> implements I { constructor(private x: T) {} }\nnew C<E>(E.A)",
    "const main = async <T,>(x: T = 1) => { return /[}'`]/.test('é') };\nexport { main }",
    "```ts\nimport type { A } from 'a';\nif (1) { const {a, b} = {a: 1, b: 2}; ({a, b}) }\n```",
    "(async function (tools) { try { await tools.x<string>({}) } catch (e: any) { e } })",
]


@st.composite
def damaged_programs(draw):
    source = draw(st.sampled_from(PROGRAMS))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(source)))
        end = start + draw(st.sampled_from([0, 1, 3, 10, 200]))
        source = source[:start] + draw(st.sampled_from(["", "\n", *TOKENS]) | TEXT) + source[end:]
    return source


@pytest.fixture(scope="module")
def runtime():
    with sync.Runtime(limits=Limits(cpu_seconds=2)) as runtime:
        yield runtime


@MANY
@given(soup(TOKENS, ("", " ", " ", "\n")) | damaged_programs())
def test_any_source_runs_or_fails_at_a_line_of_its_own(runtime, source):
    result = runtime.run(source)
    assert result.text.encode()
    if result.error:
        assert result.error.kind in ("syntax", "script"), result.text
        assert 1 <= (result.error.line or 1) <= len(re.split(r"\r\n|[\r\n]", source))
