"""A mask that one source put in a secret's place is not written through another."""

import pytest

from codemode import Runtime, Tool
from codemode._core.util.redaction import Redactor

pytestmark = pytest.mark.anyio


def tools_for(written):
    redactor = Redactor(["s3cr3t-t0k3n"])

    def read(args, ctx):
        return redactor.text(args["text"])

    source = Tool("read", "", True, read, read_only=True)
    source._mask = redactor.used_mask
    look = Tool("look", "", True, lambda args, ctx: "found", read_only=True)
    return [source, look, Tool("write", "", True, lambda args, ctx: written.append(args))]


@pytest.mark.parametrize(
    "argument", ["{text}", "{a: [{[text]: 1}]}", "{data: new TextEncoder().encode(text)}"]
)
async def test_a_stored_mask_is_refused_by_another_tool_on_another_replica(tmp_path, argument):
    storage, written = f"sqlite:///{tmp_path}/db", []
    write = f"const text = load('env'); await tools.write({argument})"
    async with Runtime(tools_for(written), storage=storage) as runtime:
        await runtime.session("s").exec("store('env', await tools.read({text: 'K=s3cr3t-t0k3n'}))")
    async with Runtime(tools_for(written), storage=storage) as runtime:
        session = runtime.session("s")
        assert "would overwrite it" in (await session.exec(write)).error.message
        assert (await session.call("write", {"text": "K=[redacted]"})).status == "failed"
        assert (await session.exec("await tools.look({text: load('env')})")).value == "found"
    assert written == []


async def test_the_word_is_written_where_it_has_stood_for_no_secret():
    written = []
    async with Runtime(tools_for(written)) as runtime:
        await runtime.session("other").exec("await tools.read({text: 's3cr3t-t0k3n'})")
        await runtime.session("s").exec("await tools.write({text: 'Name: [redacted]'})")
        await runtime.session("other").exec("await tools.write({text: 'Name: [REDACTED]'})")
    assert written == [{"text": "Name: [redacted]"}, {"text": "Name: [REDACTED]"}]


async def test_a_session_that_was_deleted_notes_its_masks_again_and_an_answer_may_quote_one():
    written = []
    answer = Tool("answer", "", True, lambda args, ctx: args, final=True)
    read = "const text = await tools.read({text: 's3cr3t-t0k3n'});"
    async with Runtime([*tools_for(written), answer]) as runtime, runtime.session() as session:
        assert (await session.exec(read + "await tools.answer({text})")).is_final
        await session.delete()
        assert not (await session.exec(read + "await tools.write({text})")).success
    assert written == []
