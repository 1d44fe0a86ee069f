"""What the loopback model demands of a request: the SDKs' types, and each vendor's rules."""

import base64
import hashlib
import io
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_compact_params as compact
from openai.types.responses import response_create_params as responses
from PIL import Image
from typing_extensions import get_type_hints, is_typeddict

Image.init()  # Now, since some tests hide Pillow from the product.

CHAT_EXTRAS = ("extra_content", "reasoning", "reasoning_content", "reasoning_details")
"""Other vendors' Chat servers add these to OpenAI's types."""
DETAILS = [
    {"type": "reasoning.text", "index": 0, "text": "Let me think.", "signature": "signed"},
    {"type": "reasoning.encrypted", "index": 0, "data": "sealed"},
]
SIGNATURE = {"google": {"thought_signature": "signed"}}


class Refusal(Exception):
    def __init__(self, message, **details):
        super().__init__(message)
        self.details = details


def check_request(format, body):
    params, check_pairs = _FORMATS[format]
    if format == "anthropic" and re.search('"(compaction|fallback)"', json.dumps(body)):
        params = beta_messages.MessageCreateParams
    _check_type(_without_extensions(body) if format == "openai-chat" else body, params, "body")
    names = [tool.get("function", tool).get("name") for tool in body.get("tools", [])]
    names = [name for name in names if name is not None]
    _require(len(set(names)) == len(names), f"Tool names must be unique: {names}")
    _require_plain(*names)
    for tool in body.get("tools", []):
        schema = tool.get("input_schema") or tool.get("function", tool).get("parameters") or {}
        banned = {"allOf", "anyOf", "oneOf"} | (set() if format == "anthropic" else {"enum", "not"})
        _require(banned.isdisjoint(schema), f"A schema has one of {sorted(banned)} at its root")
    check_pairs(body)


def bound_to(body, messages):
    """The signature of a thinking block that follows these messages."""
    prefix = json.dumps([body.get("system"), body.get("tools"), messages])
    return hashlib.sha256(prefix.encode()).hexdigest()


def _without_extensions(value):
    if isinstance(value, dict):
        return {k: _without_extensions(v) for k, v in value.items() if k not in CHAT_EXTRAS}
    return list(map(_without_extensions, value)) if isinstance(value, list) else value


def _require_plain(*names):
    for name in names:
        _require(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII), f"Bad name or id {name!r}")


def _require(condition, message):
    if not condition:
        raise Refusal(message)


@cache
def _fields(params):
    return get_type_hints(params, include_extras=True)


def _check_type(value, hint, path):
    # Not pydantic: it checks an `Iterable` only once that is read, too late to choose in a union.
    origin, arguments = get_origin(hint), get_args(hint)
    if hint in (object, Any):
        return
    if origin in (Required, NotRequired, Annotated):
        _check_type(value, arguments[0], path)
    elif origin in (Union, UnionType):
        _check_union(value, arguments, path)
    elif origin is Literal:
        _require(value in arguments, f"{path}: {value!r} is not one of {arguments}")
    elif is_typeddict(hint):
        _check_record(value, _fields(hint), path)
    elif origin and issubclass(origin, Mapping):
        _require(isinstance(value, dict), f"{path}: not an object")
        for key, item in value.items():
            _check_type(item, arguments[1], f"{path}.{key}")
    elif origin and issubclass(origin, Iterable):
        _require(isinstance(value, list), f"{path}: not a list")
        for index, item in enumerate(value):
            _check_type(item, arguments[0], f"{path}.{index}")
    else:
        kinds = (int, float) if hint is float else (hint,)
        _require(type(value) in kinds, f"{path}: not {hint}")


def _check_union(value, options, path):
    faults = []
    for option in options:
        try:
            return _check_type(value, option, path)
        except Refusal as fault:
            faults.append(str(fault))
    # The option that got furthest is the one that was meant.
    places = [re.sub(r"\.(type|role)$", "", fault.partition(":")[0]) for fault in faults]
    depths = [place.count(".") for place in places]
    raise Refusal(faults[depths.index(max(depths))])


def _check_record(value, fields, path):
    _require(isinstance(value, dict), f"{path}: not an object")
    for tag in "type", "role":
        if tag in fields and tag in value:
            _check_type(value[tag], fields[tag], f"{path}.{tag}")
    for name, hint in fields.items():
        _require(name in value or get_origin(hint) is not Required, f"{path}.{name}: missing")
    for name, item in value.items():
        _require(name in fields, f"{path}.{name}: unknown field")
        _check_type(item, fields[name], f"{path}.{name}")


def _pair_responses(body):
    tools = body.get("tools", [])
    has_search = any(tool["type"] == "tool_search" for tool in tools)
    _require(has_search or not any("defer_loading" in t for t in tools), "Nothing can search")
    waiting = {}
    for item in body["input"] if isinstance(body.get("input"), list) else []:
        kind, id = item.get("type"), item.get("call_id")
        if kind in ("function_call", "custom_tool_call"):
            _require(id not in waiting, f"Call {id} was made twice")
            _require_plain(item["name"])
            waiting[id] = f"{kind}_output"
        elif kind in ("function_call_output", "custom_tool_call_output"):
            _require(waiting.pop(id, None) == kind, f"No call awaits a {kind} for {id}")
    _require(not waiting, f"Unanswered calls: {list(waiting)}")


def _pair_chat(body):
    _require(len(body.get("tools", [])) <= 128, "At most 128 tools")
    waiting = []
    for message in body["messages"]:
        _require(message.get("reasoning_details", DETAILS) == DETAILS, "The reasoning has changed")
        if body["model"].startswith("gemini-3") and (calls := message.get("tool_calls")):
            _require(calls[0].get("extra_content") == SIGNATURE, "A thought signature is missing")
        if message["role"] == "tool":
            id = message["tool_call_id"]
            _require(id in waiting, f"No call awaits a result for {id}")
            waiting.remove(id)
        else:
            _require(not waiting, f"Unanswered calls: {waiting}")
            waiting = [call["id"] for call in message.get("tool_calls", [])]
            _require_plain(*(c["function"]["name"] for c in message.get("tool_calls", [])))
    _require(not waiting, f"Unanswered calls: {waiting}")


def _check_anthropic_blocks(body):
    declared = {tool["name"] for tool in body.get("tools", [])}
    for name in re.findall(r'"tool_name": "(.*?)"', json.dumps(body["messages"])):
        _require(name in declared, f"A reference to {name}, which is not declared")
    searches = set()
    for at, message in enumerate(body["messages"]):
        for place, block in enumerate(_blocks(message)):
            if block["type"] == "tool_use":
                _require_plain(block["id"], block["name"])
            elif block["type"] == "server_tool_use":
                searches.add(block["id"])
            elif block["type"] == "tool_search_tool_result":
                _require(block["tool_use_id"] in searches, "A search's result has no search")
                searches.remove(block["tool_use_id"])
            elif message["role"] == "user" and block["type"] != "tool_result":
                _require(not searches, "A search has no result")
            _require(block["type"] != "compaction" or at == place == 0, "Compaction comes first")
            if block["type"] == "thinking":
                is_bound = block["signature"] == bound_to(body, body["messages"][:at])
                _require(is_bound, "What came before a thinking block has changed")


def _images(holder, path):
    for index, block in enumerate(_blocks(holder)):
        if block["type"] == "image":
            yield f"{path}.content.{index}", block["source"]
        elif block["type"] == "tool_result":
            yield from _images(block, f"{path}.content.{index}")


def _check_anthropic_images(body):
    images = [i for at, m in enumerate(body["messages"]) for i in _images(m, f"messages.{at}")]
    _require(len(images) <= 100, "At most 100 images")
    side, damaged = 2000 if len(images) > 20 else 8000, []
    for path, source in images:
        _require(len(source["data"]) <= 5 << 20, f"{path}: over 5 MiB")
        try:
            with Image.open(io.BytesIO(base64.b64decode(source["data"]))) as image:
                _require(max(image.size) <= side, f"{path}: a side is over {side} pixels")
                _require(
                    image.get_format_mimetype() == source["media_type"], f"{path}: mislabelled"
                )
        except OSError:
            damaged.append(path)
    if damaged:
        raise Refusal(
            "Could not process image", error_code="media_processing_failed", paths=damaged
        )


def _check_anthropic_limits(body):
    _require(len(json.dumps(body)) <= 32_000_000, "The request is too large")
    _require(body.get("stream") or body["max_tokens"] <= 21_333, "A long answer must be streamed")
    if "compaction" in body:
        shapes_reply = "stop_sequences" in body or "format" in body.get("output_config", {})
        is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        _require(not (shapes_reply or is_forced), "A compaction has no reply to shape")
    for tool in body.get("tools", []):
        for name in tool.get("input_schema", {}).get("properties", {}):
            _require(re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII), f"Bad property {name!r}")
    for message in body["messages"]:
        kinds = [block["type"] for block in _blocks(message)]
        for at, kind in enumerate(kinds):
            is_declined = kind in ("thinking", "tool_use") and "fallback" in kinds[at:]
            _require(not is_declined, f"A {kind} block comes before a fallback")


def _pair_anthropic(body):
    _check_anthropic_limits(body)
    _check_anthropic_images(body)
    _check_anthropic_blocks(body)
    waiting = []
    for message in body["messages"]:
        _require(message["content"], "A message is empty")
        for block in _blocks(message):
            if block["type"] != "tool_result":
                _require(not waiting, f"Unanswered calls: {waiting}")
                continue
            id = block["tool_use_id"]
            _require(message["role"] == "user" and id in waiting, f"No call awaits {id}")
            waiting.remove(id)
            kinds = {part["type"] for part in _blocks(block)}
            _require(block.get("content") != [], f"The result of {id} is empty")
            _require("tool_reference" not in kinds or len(kinds) == 1, "References stand alone")
            _require(kinds <= {"text"} or not block.get("is_error"), "An error holds only text")
        _require(not waiting, f"Unanswered calls: {waiting}")
        waiting = [block["id"] for block in _blocks(message) if block["type"] == "tool_use"]
    _require(not waiting, f"Unanswered calls: {waiting}")


def _blocks(holder):
    content = holder.get("content", [])
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_FORMATS = {
    "openai-responses": (responses.ResponseCreateParams, _pair_responses),
    "openai-compact": (compact.ResponseCompactParams, _pair_responses),
    "openai-chat": (chat.CompletionCreateParams, _pair_chat),
    "anthropic": (messages.MessageCreateParams, _pair_anthropic),
}
