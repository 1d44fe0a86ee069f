import tracemalloc

import pytest
from pydantic import ValidationError
from support import TOOLS

from codemode import Limits, sync


@pytest.fixture(scope="module")
def runtime():
    with sync.Runtime(TOOLS) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("name", "value", "source", "kind"),
    [
        ("cpu_seconds", 0.05, "for (;;);", "timeout"),
        ("wall_seconds", 0.5, "await tools.hang()", "timeout"),
        ("memory_bytes", 8 << 20, "const a = []; for (;;) a.push(Array(1e5).fill(1))", "memory"),
        ("max_calls", 2, "for (;;) await tools.echo({value: 1})", "limit"),
        ("max_value_bytes", 50, "await tools.echo({value: 'x'.repeat(99)})", "limit"),
        ("max_value_bytes", 50, "await tools.list_orders()", "limit"),
        ("max_value_bytes", 50, "'x'.repeat(99)", "limit"),
        ("max_store_bytes", 500, "for (let i = 0; ; i++) store(i, i)", "limit"),
    ],
)
def test_a_breach_ends_that_cell_alone(runtime, name, value, source, kind):
    result = runtime.session(limits=Limits(**{name: value})).exec(f"text('kept'); {source}")
    assert result.error.kind == kind and name in result.error.message
    assert result.output.startswith("kept")
    assert runtime.run("1").value == 1


def test_source_is_measured_in_bytes(runtime):
    session = runtime.session(limits=Limits(max_source_bytes=4))
    assert session.exec("'é'").value == "é"
    assert "max_source_bytes" in session.exec("'éé'").error.message


def test_later_records_are_cut(runtime):
    session = runtime.session(limits=Limits(max_recorded_bytes=20))
    result = session.exec("await tools.echo({value: 1}); await tools.echo({value: 2})")
    assert result.value == 2 and [call.cut for call in result.calls] == [False, True]


def test_a_session_overlays_only_the_fields_it_sets():
    limits = sync.Runtime(limits=Limits(max_calls=1)).session(limits=Limits(cpu_seconds=1)).limits
    assert (limits.max_calls, limits.cpu_seconds) == (1, 1)


@pytest.mark.parametrize("bad", [0, -1, float("inf"), float("nan"), "1", True, None])
def test_a_bad_limit_raises(bad):
    with pytest.raises(ValidationError, match="cpu_seconds"):
        Limits(cpu_seconds=bad)


def test_output_is_cut_in_the_middle(runtime):
    session = runtime.session(limits=Limits(max_output_tokens=5))
    assert session.exec("'x'.repeat(20)").output == "x" * 20
    lines = session.exec("for (let i = 1000; i < 2000; i++) text(i)").output.splitlines()
    assert lines == ["1000", "1001", "…1,245 tokens truncated (max_output_tokens)…", "1998", "1999"]
    lines = session.exec("'<' + 'é'.repeat(999) + '>'").output.splitlines()
    assert lines[::2] == ["<éééé", "éééé>"]


def test_unread_output_holds_little_memory():
    source = "yield_control(); for (let i = 0; i < 3; i++) text('x'.repeat(2e6))"
    with sync.Runtime(limits=Limits(max_live_cells=1, max_recall_bytes=0)) as runtime:
        tracemalloc.start()
        try:
            runtime.session().exec(source)
            runtime.run("1")  # It gets the only slot once the first has ended.
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert held < 1e6


def test_media_keeps_its_place_and_is_bounded(run):
    image = "image('data:image/png;base64,AA==', 'low')"
    result = run(f"text(1); {image}; text(2); audio('data:audio/wav;base64,AQ==')")
    assert [block.type for block in result.content] == ["text", "image", "text", "audio"]
    assert (result.content[1].detail, result.output) == ("low", "1\n2")
    result = run(f"for (let i = 0; i < 103; i++) {image}")
    assert len(result.content) == 102 and "3 images or sounds were left out" in result.text


@pytest.mark.parametrize("number", ["3", "0", "-2.5", "1e21", "1e20", "1e-7", "0.00001", "1.5e300"])
def test_previews_write_numbers_as_the_cell_does(run, number):
    result = run(f"text(await tools.add({{a: {number}, b: 0}})); throw 1")
    assert result.text.endswith(f'add({{"a":{result.output},"b":0}}) ok: {result.output}')


def test_a_lone_surrogate_in_the_quoted_line_is_replaced(run):
    assert "line 1: null.x // \ufffd" in run("null.x // \ud800").text
