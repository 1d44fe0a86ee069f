"""Writes a request in the form of Anthropic's Messages API."""

import hashlib
import json
from collections.abc import Collection, Iterator

from codemode.agent.items import Item, is_call, is_load, is_output, parts_of
from codemode.agent.model import Request, ToolSpec
from codemode.agent.toolbox import SEARCH
from codemode.agent.vendors.common import arguments_of, plain, refuse_if_sealed

_VENDOR_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
_MAX_IMAGE_BYTES = 5 << 20
_LEFT_OUT = "[A sound, or an image of over 5 MiB, was left out: this model cannot take it.]"


def write_request(request: Request) -> Item:
    messages: list[Item] = []
    for role, block in _blocks(request):
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        messages[-1]["content"].append(block)
    return _opening(request) | {"messages": messages}


def prefix_digest(request: Request) -> str:
    """A thinking block is bound to all before it, and is refused once any of that has changed."""
    prefix = json.dumps([_opening(request), request.input[:1]])
    return hashlib.sha256(prefix.encode()).hexdigest()[:16]


def _opening(request: Request) -> Item:
    # Our own search stays beside the vendor's, since a call to it is what carries a load.
    tools = list(map(_tool, request.tools))
    if request.deferred_tools:
        tools.append(_VENDOR_SEARCH)
        tools += (_tool(spec) | {"defer_loading": True} for spec in request.deferred_tools)
    opening = {"system": request.instructions, "tools": tools}
    return {name: value for name, value in opening.items() if value}


def _tool(spec: ToolSpec) -> Item:
    return {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}


def _blocks(request: Request) -> Iterator[tuple[str, Item]]:
    deferred, prefix = {spec.name for spec in request.deferred_tools}, prefix_digest(request)
    loads = [item for item in request.input if is_load(item)] if deferred else []
    searches = {load["call_id"]: load for load in loads if load["by"] == "search"}
    halves = _half_searches(request.input)
    for item in request.input:
        refuse_if_sealed(item)
        if block := item.get("anthropic"):
            is_unbound = "thinking" in block["type"] and item["prefix"] != prefix
            if not is_unbound and block.get("id", block.get("tool_use_id")) not in halves:
                yield "assistant", _without_lost_tools(block, deferred)
        elif is_call(item):
            yield "assistant", _call(item["call_id"], item["name"], arguments_of(item))
        elif is_output(item):
            load = searches.get(item["call_id"])
            yield "user", _references(item["call_id"], load) if load else _result(item)
        elif item["type"] == "message":
            role = "assistant" if item["role"] == "assistant" else "user"
            yield from ((role, block) for block in _content(item))
        elif item in loads and item["by"] == "compaction":
            yield "assistant", _call("loaded_tools", SEARCH, {"query": "the tools in use"})
            yield "user", _references("loaded_tools", item)


def _half_searches(items: list[Item]) -> set[str]:
    """The vendor's search may end in its next response, unless the user or a compaction cuts in."""
    waiting: set[str] = set()
    halves: set[str] = set()
    for item in items:
        match item.get("anthropic", item):
            case {"type": "server_tool_use", "id": id}:
                waiting.add(id)
            case {"tool_use_id": id} if id in waiting:
                waiting.remove(id)
            case {"tool_use_id": id}:
                halves.add(id)
            case {"role": "user"}:
                halves |= waiting
    return halves


def _without_lost_tools(block: Item, deferred: Collection[str]) -> Item:
    """A reference to a tool that the request does not declare is refused."""
    content = block.get("content")
    if not (isinstance(content, dict) and "tool_references" in content):
        return block
    kept = [each for each in content["tool_references"] if each["tool_name"] in deferred]
    return block | {"content": content | {"tool_references": kept}}


def _call(id: str, name: str, input: Item) -> Item:
    return {"type": "tool_use", "id": plain(id), "name": plain(name), "input": input}


def _references(id: str, load: Item) -> Item:
    content = [{"type": "tool_reference", "tool_name": name} for name in load["tools"]]
    return {"type": "tool_result", "tool_use_id": plain(id), "content": content}


def _result(output: Item) -> Item:
    content = _content(output) or [{"type": "text", "text": "(no output)"}]
    result = {"type": "tool_result", "tool_use_id": plain(output["call_id"]), "content": content}
    # An error may hold only text. With an image, the text alone says that it failed.
    is_error = output.get("is_error") and all(block["type"] == "text" for block in content)
    return result | {"is_error": True} if is_error else result


def _content(item: Item) -> list[Item]:
    blocks = map(_block, parts_of(item))
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _block(part: Item) -> Item:
    label, _, data = part.get("image_url", "").partition(";base64,")
    if not 0 < len(data) <= _MAX_IMAGE_BYTES:
        return {"type": "text", "text": part.get("text", part.get("refusal", _LEFT_OUT))}
    source = {"type": "base64", "media_type": label.removeprefix("data:"), "data": data}
    return {"type": "image", "source": source}
