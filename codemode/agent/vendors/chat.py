"""OpenAI's Chat Completions API, which most local servers speak too."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from codemode._core.formats import openai_chat as wire
from codemode._core.util.extras import needs_extra
from codemode.agent.model import (
    Discovery,
    Item,
    ModelError,
    OnText,
    Request,
    Response,
    Usage,
    function_call,
    input_of,
    is_call,
    is_output,
    message,
    text_of,
)
from codemode.agent.vendors import common

if TYPE_CHECKING:
    from openai import AsyncOpenAI

# The fields that other servers add to a message or a call, and want back. Some refuse the rest.
_SENT_BACK = re.compile("reason|think|thought|signature|extra_content|provider_specific")
# Servers invent reasons, so an answer is whole only if its reason is known to mean that.
_FINISHED = re.compile("stop(_sequence)?|eos(_token)?|end_turn|tool_(calls?|use)|function_call")
_FAILED = ("abort", "error", "insufficient_system_resource")
_STREAMED_IN_PIECES = (
    "reasoning",
    "reasoning_content",
    "reasoning_text",
    "summary",
    "text",
    "thinking",
)


class ChatModel:
    """A model on any Chat Completions server.

    Args:
        client: By default, one that the SDK sets up from the environment.
        settings: More fields for each request, such as `temperature`.
    """

    discoveries: Sequence[Discovery] = ("rebuild",)
    max_tools = wire.MAX_TOOLS
    """In one request. The agent defers the rest."""

    def __init__(
        self,
        name: str,
        *,
        client: "AsyncOpenAI | None" = None,
        stream: bool = True,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        with needs_extra("openai"):
            from openai import AsyncOpenAI
        self._settings = common.checked_settings(name, client, settings)
        self.name, self.client, self._stream = name, client or AsyncOpenAI(), stream

    async def respond(self, request: Request, on_text: OnText) -> Response:
        create, reading = self.client.chat.completions.create, _Reading(self.name, on_text)
        with common.asking(self.name):
            messages = _messages(request, self.name)
            body: Item = {**self._settings, "model": self.name, "messages": messages}
            if request.tools:
                body["tools"] = common.written(wire, request.tools)
            if not self._stream:
                if not (whole := await create(**body)).choices:
                    raise ModelError(f"The answer has no choices: {whole.to_dict(warnings=False)}")
                await reading.add(whole, "message")
                return reading.response()
            body.setdefault("stream_options", {"include_usage": True})
            async with await create(**body, stream=True) as chunks:
                common.check_is_stream(chunks.response.headers.get("content-type", ""))
                async for chunk in chunks:
                    await reading.add(chunk, "delta")
            if reading.finish_reason is None:
                raise common.ended_early()
            return reading.response()

    async def compact(self, request: Request) -> None:
        return None


class _Reading:
    """Puts a response together from its chunks, or from itself as the only one."""

    def __init__(self, model: str, on_text: OnText) -> None:
        self._model, self._on_text = model, on_text
        self._texts: list[str] = []
        self._is_refusal = False
        self._extras: Item = {}
        self._calls: list[Item] = []
        self._by_index: dict[int | None, Item] = {}
        self._usage = Usage()
        self.finish_reason: str | None = None

    async def add(self, chunk: Any, field: str) -> None:
        if usage := chunk.usage:
            self._usage = Usage(
                input_tokens=usage.prompt_tokens or 0, output_tokens=usage.completion_tokens or 0
            )
        for choice in (chunk.choices or [])[:1]:
            self.finish_reason = choice.finish_reason or self.finish_reason
            if (part := getattr(choice, field)) is None:
                continue
            _merge(self._extras, _extras_of(part))
            self._is_refusal |= bool(part.refusal)
            text = part.content or part.refusal
            if text := text_of({"content": text}) if isinstance(text, list) else text:
                self._texts.append(text)
                await self._on_text(text)
            for place, piece in enumerate(part.tool_calls or ()):
                self._add_call(piece, piece.index if field == "delta" else place)

    def _add_call(self, piece: Any, index: int | None) -> None:
        name, more = (getattr(piece.function, key, None) or "" for key in ("name", "arguments"))
        more = more if isinstance(more, str) else json.dumps(more)
        call = self._by_index.get(index)
        if call is None or _begins_another(call, piece.id, name, more):
            self._calls.append(another := function_call("", call["name"] if call else "", ""))
            call = self._by_index[index] = another
        call["call_id"], call["name"] = piece.id or call["call_id"], name or call["name"]
        call["arguments"] += more
        if extras := _extras_of(piece):
            _merge(call.setdefault("chat", {"model": self._model}), extras)

    def response(self) -> Response:
        said = [message("assistant", "".join(self._texts))] if self._texts else []
        if self._is_refusal:  # Or a cell that asked would take it for the answer.
            said[0]["content"] = [{"type": "refusal", "refusal": said[0]["content"]}]
        extras = dict(self._extras)
        if not self._calls:  # Servers that require this field with a call may refuse it elsewhere.
            extras.pop("reasoning_content", None)
        if extras and (said or self._calls):
            said.insert(0, {"type": "chat", "model": self._model, **extras})
        if self.finish_reason in _FAILED:
            raise ModelError(f"The server broke off its answer ({self.finish_reason}).")
        is_cut_off = not _FINISHED.fullmatch(str(self.finish_reason or "stop").lower())
        return Response(
            items=said + self._calls, usage=self._usage, stop="cut_off" if is_cut_off else "done"
        )


def _extras_of(part: Any) -> Item:
    fields = part.model_extra or {}
    return {name: value for name, value in fields.items() if value and _SENT_BACK.search(name)}


def _merge(whole: Item, piece: Item) -> None:
    """Add the next piece of a stream. A signature is valid only beside all of its text."""
    for name, value in piece.items():
        match whole.get(name), value:
            case str(), str() if name in _STREAMED_IN_PIECES:
                whole[name] += value
            case dict(known), dict():
                _merge(known, value)
            case list(entries), list():
                for entry in value:
                    if entries and _continues(entries[-1], entry):
                        _merge(entries[-1], entry)
                    else:
                        entries.append(entry)
            case _ if value or name not in whole:
                whole[name] = value


def _continues(last: Any, entry: Any) -> bool:
    """Whether an entry of `reasoning_details` continues the last. Encrypted ones come whole."""
    if not (isinstance(last, dict) and isinstance(entry, dict)) or "data" in entry:
        return False
    is_after_signature = last.get("signature") and entry.get("signature") != last["signature"]
    return not is_after_signature and all(last.get(k) == entry.get(k) for k in ("type", "index"))


def _begins_another(call: Item, id: str | None, name: str, arguments: str) -> bool:
    """Some servers give every call the same index, or none, and some give no ids."""
    if id and call["call_id"]:
        return bool(id != call["call_id"])
    if name and call["name"] not in ("", name):
        return True
    so_far = call["arguments"].rstrip()
    return arguments.startswith("{") and so_far.endswith("}") and input_of(call) is not None


def _messages(request: Request, model: str) -> list[Item]:
    messages: list[Item] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    for are_outputs, items in groupby(request.input, is_output):
        if are_outputs:
            messages += wire.write_answers([common.as_answer(i, i["call_id"]) for i in items])
        else:
            for item in items:
                _add_item(messages, item, request, model)
    return messages


def _add_item(messages: list[Item], item: Item, request: Request, model: str) -> None:
    common.refuse_if_sealed(item)
    if is_call(item):
        arguments = json.dumps(common.arguments_of(item, request), ensure_ascii=False)
        function = {"name": common.plain(item["name"]), "arguments": arguments}
        call = {"id": item["call_id"], "type": "function", "function": function}
        call |= _extras_for(model, item.get("chat", {}))
        _last_of(messages, "assistant").setdefault("tool_calls", []).append(call)
    elif item["type"] == "chat" and (extras := _extras_for(model, item)):
        _last_of(messages, "assistant").update(extras)
    elif item["type"] == "message":
        last = _last_of(messages, item["role"])
        last["content"] = "\n\n".join(filter(None, [last["content"], text_of(item)]))


def _extras_for(model: str, saved: Item) -> Item:
    """Only the model that wrote them can read them."""
    is_its_own = saved.get("model") == model
    return {name: value for name, value in saved.items() if is_its_own and _SENT_BACK.search(name)}


def _last_of(messages: list[Item], role: str) -> Item:
    """Many local models' templates refuse two messages in a row from one side."""
    if not messages or messages[-1]["role"] != role or isinstance(messages[-1]["content"], list):
        messages.append({"role": role, "content": ""})
    return messages[-1]
