"""What `specs` and `respond` do so that a vendor does not refuse a request."""

import base64
import io
import json
import random
import struct
import sys
import threading

import jsonschema
import pytest
from loopback_models import FALLBACK
from loopback_rules import Refusal, bound_to, check_request
from pictures import data_url, images_in, picture, sizes_in
from PIL import Image
from support import TOOLS

from codemode import CellResult, ImageBlock, Runtime, Tool, ToolCall
from codemode.formats import as_message, repair_anthropic_history

pytestmark = pytest.mark.anyio

FORMATS = ["openai-responses", "openai-chat", "anthropic"]


def use(id):
    return {
        "type": "tool_use",
        "id": id,
        "name": "exec",
        "input": {"code": "tools.echo({value: 1})"},
    }


def turn(*content, role="assistant", **fields):
    return {"role": role, "content": list(content), **fields}


def check(format, history=(), **fields):
    body = {"model": "m", "input" if format == "openai-responses" else "messages": list(history)}
    check_request(format, body | fields | ({"max_tokens": 1} if format == "anthropic" else {}))


@pytest.mark.parametrize("reason", ["refusal", "schema_enforcement_failed", "server_timeout"])
@pytest.mark.parametrize("in_a_list", [False, True])
async def test_no_call_of_a_discarded_response_runs(reason, in_a_list):
    message = turn(use("a"), use("b"), {"type": "text", "text": "And"})
    response = message | {"stop_reason": reason}
    async with Runtime(TOOLS) as runtime:
        reply = await runtime.session().respond("anthropic", [response] if in_a_list else response)
    assert [(r.calls, reason in r.error.message) for r in reply.results] == [([], True)] * 2
    check("anthropic", [message, *reply.items])


async def test_a_call_before_a_fallback_is_neither_run_nor_sent_back():
    message = turn(use("a"), FALLBACK, use("b") | {"name": "theirs"}, FALLBACK, use("c"))
    async with Runtime(TOOLS) as runtime:
        reply = await runtime.session().respond("anthropic", message["content"])
    assert (len(reply.results), reply.unhandled) == (1, [])
    with pytest.raises(Refusal, match="before a fallback"):
        check("anthropic", [message, *reply.items])
    history = await repair_anthropic_history([message, *reply.items])
    assert history == [turn(FALLBACK, FALLBACK, use("c")), *reply.items]
    check("anthropic", history)


async def shown(*images):
    """The items that answer a call which gave these images."""
    output = [{"image_url": data_url(data)} for data in images]
    call = ToolCall(id="a", name="exec", input={}, output=output, status="ok")
    async with Runtime() as runtime:
        reply = await runtime.session().respond("anthropic", [use("a")], results={"a": call})
    check("anthropic", [turn(use("a")), *reply.items])
    return reply.items


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "png", "mode": "P"},
        {"format": "png", "mode": "RGBA"},
        {"format": "gif"},
        {"format": "jpeg", "progressive": True, "comment": b"\xff\xc0" * 9},
        {"format": "jpeg", "mode": "CMYK", "color": (0, 255, 255, 0)},
        {"format": "webp"},
        {"format": "webp", "lossless": True},
        {"format": "webp", "mode": "RGBA", "color": (255, 0, 0, 200)},
    ],
    ids=str,
)
async def test_an_image_of_any_type_is_scaled_or_left_out(options, monkeypatch):
    small, large, huge = (picture(width, 90, **options) for width in (2000, 8000, 9000))
    items = await shown(small, large, huge)
    assert sizes_in(items) == [(2000, 90), (2000, 22), (2000, 20)]
    assert base64.b64encode(small).decode() in json.dumps(items)
    red, green, _ = images_in(items)[2].convert("RGB").getpixel((5, 5))
    assert red > 240 and green < 15

    monkeypatch.setitem(sys.modules, "PIL", None)
    items = await shown(small, large, huge)
    assert sizes_in(items) == [(2000, 90), (8000, 90)]
    assert "9000x90 pixels, and no side may be over 8000; the host needs Pillow" in str(items)
    assert sizes_in(await shown(large, *[small] * 20)) == [(2000, 90)] * 20


async def test_scaling_keeps_orientation_and_shade_and_is_off_the_loop(monkeypatch, anyio_backend):
    (exif := Image.Exif())[0x0112] = 6
    shade = 0x8000 + len(anyio_backend)  # A new image for each, so that no result is reused.
    images = picture(4000, 40, "jpeg", exif=exif), picture(4000, 40, "png", "I;16", shade)
    threads, resize = set(), Image.Image.resize

    def noting(*arguments, **options):
        threads.add(threading.current_thread())
        return resize(*arguments, **options)

    monkeypatch.setattr(Image.Image, "resize", noting)
    turned, grey = images_in(await shown(*images))
    assert turned.size == (20, 2000) and grey.getpixel((0, 0)) == (128, 128, 128, 255)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_image_or_a_reply_of_too_many_bytes_is_cut_down():
    def noise(side):
        pixels = random.Random(0).randbytes(3 * side * side)
        Image.frombytes("RGB", (side, side), pixels).save(file := io.BytesIO(), "png")
        return file.getvalue()

    (image,) = images_in(await shown(noise(1200)))
    assert (image.format, image.size) == ("JPEG", (1200, 1200))
    items = await shown(*[noise(1100)] * 7)
    assert (len(sizes_in(items)), json.dumps(items).count("only the latest")) == (5, 2)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("size", [(9000, 9000), (1, 60_000_000), (2**31, 2**31), (9000, 0)])
async def test_a_decompression_bomb_is_not_opened(size, monkeypatch):
    tiny = picture(1, 1)
    monkeypatch.setattr(Image, "open", pytest.fail)
    assert "to scale" in str(await shown(tiny[:16] + struct.pack(">II", *size) + tiny[24:]))


async def test_a_damaged_image_that_is_too_large_is_left_out():
    assert "could not be scaled" in str(await shown(picture(9000, 900)[:200]))


def test_a_resumed_cells_message_leaves_out_an_image_that_is_too_large():
    image = ImageBlock(mime_type="image/png", data=base64.b64encode(picture(9000, 1)).decode())
    result = CellResult(status="completed", cell_id="c", content=[image])
    assert "9000x1 pixels" in as_message("anthropic", result)["content"][1]["text"]


async def test_a_history_that_is_stuck_on_images_is_repaired():
    def image(width):
        data = base64.b64encode(picture(width, 30)).decode()
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        }

    def thinking():
        return {"type": "thinking", "thinking": "Hm.", "signature": bound_to({}, history)}

    history = [{"role": "user", "content": "Look."}]
    history.append(turn(thinking(), use("a")))
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image(3000)]}
    history.append(turn(result, role="user"))
    history.append(turn(thinking(), {"type": "text", "text": "Seen."}))
    assert await repair_anthropic_history(history) == history

    history.append(turn(*[image(1)] * 20, role="user"))
    with pytest.raises(Refusal, match="over 2000"):
        check("anthropic", history)
    repaired = await repair_anthropic_history(history)
    check("anthropic", repaired)
    assert sizes_in(repaired) == [(2000, 20), *[(1, 30)] * 20] and repaired[:2] == history[:2]
    assert await repair_anthropic_history(repaired) == repaired


def specs(format, schema):
    tool = Tool("t", "Do it.", schema, lambda args, ctx: None)
    return Runtime([tool]).session().specs(format, direct=["t"])


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
CAT, DOG = (record("kind", n, kind={"const": n}, **{n: TEXT}) for n in ("cat", "dog"))
PETS = [{"kind": "cat", "cat": "a"}, {"kind": "dog", "dog": "a"}]


@pytest.mark.parametrize(
    ("schema", "properties", "required", "inputs"),
    [
        ({"oneOf": [CAT, DOG]}, "kind cat dog", "kind", PETS),
        (
            {"anyOf": [{"$ref": "#/$defs/a"}, DOG], "$defs": {"a": {"allOf": [CAT]}}},
            *("kind cat dog", "kind", PETS),
        ),
        (
            {"allOf": [record("a", a=TEXT), record("b", b=NUMBER)]},
            "a b",
            "a b",
            [{"a": "", "b": 1}],
        ),
        (
            record(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            *("a b", "", [{"a": ""}, {"b": ""}]),
        ),
        (
            {"anyOf": [record(a=TEXT), record(b={"$ref": "#/anyOf/0/properties/a"}), True]},
            *("a b", "", [{"b": ""}]),
        ),
        (
            {
                "allOf": [record(a=TEXT) | {"additionalProperties": TEXT}],
                "unevaluatedProperties": False,
            },
            *("a", "", [{"a": "", "more": ""}]),
        ),
        (record(a=TEXT) | {"not": {"required": ["b"]}}, "a", "", [{"a": ""}]),
        ({"anyOf": [record("a", a=TEXT), {"allOf": [{"$ref": "#"}]}]}, "a", "", [{"a": ""}]),
    ],
)
def test_a_schema_with_branches_is_offered_as_one_object(schema, properties, required, inputs):
    for format in FORMATS:
        check(format, tools=specs(format, schema))
    spec = specs("anthropic", schema)[-1]
    offered = spec["input_schema"]
    assert (list(offered["properties"]), offered["required"]) == (
        properties.split(),
        required.split(),
    )
    for input in inputs:
        jsonschema.validate(input, offered)
    assert not jsonschema.Draft202012Validator(offered).is_valid(dict.fromkeys(inputs[0]))
    omitted = json.loads(spec["description"].partition("JSON Schema: ")[2])
    assert omitted and omitted.items() <= schema.items()


def test_a_parameter_that_anthropic_cannot_name_is_in_the_description():
    schema = record("$top", "id", id=TEXT, **{"$top": NUMBER}) | {"additionalProperties": False}
    *_, spec = tools = specs("anthropic", schema)
    check("anthropic", tools=tools)
    assert spec["input_schema"] == record("id", id=TEXT)
    assert spec["description"].endswith(
        '{"properties":{"$top":{"type":"number"}},"required":["$top"]}'
    )
    assert specs("openai-responses", schema)[-1]["parameters"] == schema


def test_chat_takes_at_most_128_tools():
    names = [f"t{number}" for number in range(127)]
    session = Runtime([Tool(n, "", {}, lambda args, ctx: None) for n in names]).session()
    check("openai-chat", tools=session.specs("openai-chat", direct=names[1:]))
    with pytest.raises(ValueError, match="at most 128 tools, and these are 129"):
        session.specs("openai-chat", direct=names)


def functions(count=1, **schema):
    function = {"parameters": schema}
    return [{"type": "function", "function": function | {"name": f"t{n}"}} for n in range(count)]


CALL = {"id": "a", "type": "function", "function": {"name": "t", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("format", "fields", "reason"),
    [
        ("openai-chat", {"tools": functions(129)}, "128"),
        ("openai-chat", {"tools": functions(anyOf=[])}, "at its root"),
        (
            "openai-chat",
            {"model": "gemini-3", "messages": [{"role": "assistant", "tool_calls": [CALL]}]},
            "thought signature",
        ),
        ("anthropic", {"tools": [{"name": "t", "input_schema": record() | {"oneOf": []}}]}, "root"),
        ("anthropic", {"tools": [{"name": "t", "input_schema": record(**{"$": {}})}]}, "property"),
    ],
)
def test_the_loopback_model_has_these_rules(format, fields, reason):
    with pytest.raises(Refusal, match=reason):
        check(format, **fields)
