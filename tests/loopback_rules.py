"""What the loopback model demands of a request: the SDKs' own types, and paired calls."""

import hashlib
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
from typing_extensions import get_type_hints, is_typeddict


class Refusal(Exception):
    pass


def check_request(format, body):
    params, check_pairs = _FORMATS[format]
    if format == "anthropic" and '"compaction"' in json.dumps(body):
        params = beta_messages.MessageCreateParams
    _check_type(_without_extensions(body) if format == "openai-chat" else body, params, "body")
    names = [tool.get("function", tool).get("name") for tool in body.get("tools", [])]
    names = [name for name in names if name is not None]
    _require(len(set(names)) == len(names), f"Tool names must be unique: {names}")
    _require_plain(*names)
    check_pairs(body)


def bound_to(body, messages):
    """The signature of a thinking block that follows these messages."""
    prefix = json.dumps([body.get("system"), body.get("tools"), messages])
    return hashlib.sha256(prefix.encode()).hexdigest()


def _without_extensions(body):
    """Other vendors' Chat servers add to OpenAI's types."""
    kept = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in body["messages"]]
    return body | {"messages": kept}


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
    waiting = []
    for message in body["messages"]:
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


def _pair_anthropic(body):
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
