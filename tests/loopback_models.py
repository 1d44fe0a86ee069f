"""A scripted model on 127.0.0.1, which speaks Responses, Chat Completions and Anthropic Messages.

    with LoopbackModel([Call("exec", "1 + 1")], ["It is 2."]) as model:
        client = openai.OpenAI(base_url=model.url + "/v1", api_key="unused")

Each step answers one request: a list of texts and calls, an HTTP status to fail with, a `Raw`
answer, or a function of the request's body that gives one of those. A list that ends in `BREAK` or
`CUT` is streamed but for its end, or ends at a token limit. A request to compact takes a step,
whose text is the summary. A request that breaks the SDKs' types or a vendor's rules (see
`loopback_rules`) gets a 400, is noted in `refusals`, and uses no step.
"""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from loopback_rules import DETAILS, SIGNATURE, Refusal, bound_to, check_request

PATHS = {
    "/v1/responses": "openai-responses",
    "/v1/chat/completions": "openai-chat",
    "/v1/messages": "anthropic",
    "/v1/responses/compact": "openai-compact",
}
BREAK, CUT, THINK = object(), object(), object()
FALLBACK = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "other"}}


@dataclass(frozen=True)
class Stop:
    """At the end of a step, Anthropic's `stop_reason` or Chat's `finish_reason`."""

    reason: str


@dataclass(frozen=True)
class Found:
    """The vendor's own search, which finds this deferred tool."""

    name: str


@dataclass(frozen=True)
class Raw:
    """A 200 with this body, whatever was asked for."""

    content_type: str
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    input: str | dict
    """A string goes bare to a custom tool, and as `{code}` to any other."""

    @property
    def arguments(self):
        return {"code": self.input} if isinstance(self.input, str) else self.input


class LoopbackModel:
    def __init__(self, *steps):
        self.steps = list(steps)
        """Those not yet used."""
        self.requests, self.refusals, self.headers = [], [], []
        self.has_custom_tools = True
        """llama.cpp and Ollama have none."""
        self._numbers = count(1)

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01])
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    @property
    def environment(self):
        """The variables that point the official clients here."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "unused",
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "unused",
            "no_proxy": "127.0.0.1",
        }

    def answer(self, format, body):
        """Give the status, the whole answer, and the events that stream it."""
        try:
            check_request(format, body)
            if not self.has_custom_tools and '"type": "custom' in json.dumps(body):
                raise Refusal("Only function tools are supported.")
            if not self.steps:
                raise Refusal("The script has no more steps.")
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return _failure(400, str(refusal), refusal.details)
        self.requests.append(body)
        step = self.steps.pop(0)
        step = step(body) if callable(step) else step
        if isinstance(step, int):
            return _failure(step, "A scripted failure.")
        if isinstance(step, Raw):
            return 200, step, []
        parts = [(next(self._numbers), part) for part in step if part not in (BREAK, CUT)]
        whole, events = _WRITERS[format](body, parts, next(self._numbers), is_cut=CUT in step)
        return 200, whole, events[:-2] if BREAK in step else events


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.model.headers.append(self.headers)
        if format := PATHS.get(self.path.partition("?")[0]):
            status, whole, events = self.server.model.answer(format, body)
        else:
            status, whole, events = _failure(404, f"Nothing is served at {self.path}.")
        if isinstance(whole, Raw):
            raw = whole
        elif status == 200 and body.get("stream"):
            raw = stream_of(events, end="data: [DONE]\n\n" if format == "openai-chat" else "")
        else:
            raw = Raw("application/json", json.dumps(whole))
        self.send_response(status)
        self.send_header("Content-Type", raw.content_type)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(raw.text.encode())

    def log_message(self, *arguments):
        pass


def stream_of(events, end=""):
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    lines = (f"{name}data: {json.dumps(e)}\n\n" for name, e in zip(names, events, strict=True))
    return Raw("text/event-stream", "".join(lines) + end)


def _failure(status, message, details=None):
    kind = "invalid_request_error" if status < 500 else "api_error"
    error = {"type": kind, "message": message} | ({"details": details} if details else {})
    return status, {"type": "error", "error": error}, []


def _pieces(text):
    return [text[start : start + 16] for start in range(0, len(text), 16)]


def _size(body):
    return len(json.dumps(body)) // 4


def _parts(content):
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def _compacted(body, parts, serial, is_cut):
    kept = [item for item in body["input"] if item.get("role") == "user"]
    kept = [item | {"content": _parts(item["content"])} for item in kept]
    sealed = {"type": "compaction", "id": f"item_{serial}", "encrypted_content": parts[0][1]}
    usage = {"input_tokens": _size(body), "output_tokens": 1}
    return {"object": "response.compaction", "output": [*kept, sealed], "usage": usage}, []


def _responses(body, parts, serial, is_cut):
    custom = {tool["name"] for tool in body.get("tools", []) if tool["type"] == "custom"}
    response = {"id": f"resp_{serial}", "object": "response", "created_at": 0, "tools": []}
    response |= {"model": body.get("model"), "tool_choice": "auto", "parallel_tool_calls": True}
    output, events = [], []

    def emit(kind, **fields):
        events.append({"type": f"response.{kind}", "sequence_number": len(events), **fields})

    emit("created", response=response | {"status": "in_progress", "output": []})
    for index, (number, part) in enumerate(parts):
        item = {"id": f"item_{number}"}
        place = {"item_id": item["id"], "output_index": index}
        if part is THINK:
            item |= {"type": "reasoning", "summary": [], "encrypted_content": "sealed"}
        elif isinstance(part, Found):
            search = {"execution": "server", "status": "completed", "created_by": "server"}
            output.append(item | search | {"type": "tool_search_call", "arguments": {}})
            tools = [t for t in body["tools"] if t.get("defer_loading") and t["name"] == part.name]
            item = {"id": f"found_{number}", "type": "tool_search_output", "tools": tools} | search
        elif isinstance(part, str):
            text = {"type": "output_text", "text": part, "annotations": []}
            item |= {"type": "message", "role": "assistant", "status": "completed"}
            item |= {"content": [text]}
            emit("output_item.added", output_index=index, item=item | {"content": []})
            emit("content_part.added", **place, content_index=0, part=text | {"text": ""})
            for piece in _pieces(part):
                emit("output_text.delta", **place, content_index=0, delta=piece, logprobs=[])
        else:
            if part.name in custom:
                kind, field, text = "custom_tool_call", "input", part.input
            else:
                kind, field, text = "function_call", "arguments", json.dumps(part.arguments)
            item |= {"type": kind, "call_id": f"call_{number}", "name": part.name, field: text}
            emit("output_item.added", output_index=index, item=item | {field: ""})
            for piece in _pieces(text):
                emit(f"{kind}_{field}.delta", **place, delta=piece)
        emit("output_item.done", output_index=index, item=item)
        output.append(item)
    response |= {"status": "incomplete" if is_cut else "completed", "output": output}
    response |= {"usage": {"input_tokens": _size(body), "output_tokens": 1}}
    emit(response["status"], response=response)
    return response, events


def _chat(body, parts, serial, is_cut):
    text = "".join(part for _, part in parts if isinstance(part, str))
    deltas = [{"role": "assistant"}, *({"content": piece} for piece in _pieces(text))]
    calls, extras = [], {}
    is_gemini = body["model"].startswith("gemini-3")
    if is_gemini:
        extras = {"reasoning": "Let me think.", "reasoning_details": DETAILS}
        thought = {"type": "reasoning.text", "index": 0}
        for piece in "Let me", " think.":
            deltas.append({"reasoning": piece, "reasoning_details": [thought | {"text": piece}]})
        deltas.append({"reasoning_details": [thought | {"signature": "signed"}, DETAILS[1]]})
    for number, part in parts:
        if isinstance(part, Call):
            function = {"name": part.name, "arguments": json.dumps(part.arguments)}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            call |= {"extra_content": SIGNATURE} if is_gemini and not calls else {}
            steps = [call | {"function": function | {"arguments": ""}}]
            steps += ({"function": {"arguments": p}} for p in _pieces(function["arguments"]))
            deltas += ({"tool_calls": [step | {"index": len(calls)}]} for step in steps)
            calls.append(call)
    message = {"role": "assistant", "content": text or None} | extras
    message |= {"tool_calls": calls} if calls else {}
    head = {"id": f"chat_{serial}", "created": 0, "model": body["model"]}
    end = {"index": 0, "finish_reason": "length" if is_cut else "tool_calls" if calls else "stop"}
    if parts and isinstance(stop := parts[-1][1], Stop):
        end["finish_reason"] = stop.reason
    usage = {"usage": {"prompt_tokens": _size(body), "completion_tokens": 1}}
    choices = [{"index": 0, "delta": delta} for delta in deltas] + [end | {"delta": {}}]
    chunks = [head | {"object": "chat.completion.chunk", "choices": [c]} for c in choices]
    if body.get("stream_options", {}).get("include_usage"):
        chunks.append(chunks[-1] | usage | {"choices": []})
    whole = {"object": "chat.completion", "choices": [end | {"message": message}]}
    return head | usage | whole, chunks


def _anthropic(body, parts, serial, is_cut):
    message = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "content": []}
    message |= {"model": body["model"], "usage": {"input_tokens": _size(body), "output_tokens": 1}}
    content, events = [], [{"type": "message_start", "message": message}]
    stop = parts.pop()[1] if parts and isinstance(parts[-1][1], Stop) else None
    parts = [each for number, part in parts for each in _server_blocks(body, number, part)]
    for index, (number, part) in enumerate(parts):
        if isinstance(part, dict):
            block, empty, deltas = part, {}, []
        elif isinstance(part, str):
            block, empty = {"type": "text", "text": part}, {"text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(part)]
        else:
            block = {"type": "tool_use", "id": f"call_{number}", "name": part.name}
            block, empty = block | {"input": part.arguments}, {"input": {}}
            pieces = _pieces(json.dumps(part.arguments))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        content.append(block)
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    has_calls = any(block["type"] == "tool_use" for block in content)
    end = {"stop_reason": "tool_use" if has_calls else "end_turn", "stop_sequence": None}
    end |= {"stop_reason": "max_tokens"} if is_cut else {}
    if content and content[-1]["type"] == "server_tool_use" and not (has_calls or is_cut):
        end["stop_reason"] = "pause_turn"
    end |= {"stop_reason": stop.reason} if stop else {}
    if "compaction" in body:
        used = {"type": "compaction", **message["usage"]}
        message["usage"] = {"input_tokens": 0, "output_tokens": 0, "iterations": [used]}
    events.append({"type": "message_delta", "delta": end, "usage": {"output_tokens": 1}})
    return message | end | {"content": content}, [*events, {"type": "message_stop"}]


def _server_blocks(body, number, part):
    """Whole blocks for the parts that only the server writes. Other parts stay as they are."""
    blocks = [part]
    if "compaction" in body:
        blocks = [{"type": "compaction", "content": part, "signature": "signed"}]
    elif part is THINK:
        signature = bound_to(body, body["messages"])
        blocks = [{"type": "thinking", "thinking": "Hm.", "signature": signature}]
    elif isinstance(part, Found):
        id, references = f"search_{number}", [{"type": "tool_reference", "tool_name": part.name}]
        found = {"type": "tool_search_tool_search_result", "tool_references": references}
        blocks = [
            {"type": "server_tool_use", "id": id, "name": "tool_search_tool_bm25", "input": {}},
            {"type": "tool_search_tool_result", "tool_use_id": id, "content": found},
        ]
    return [(number, block) for block in blocks]


_WRITERS = {
    "openai-responses": _responses,
    "openai-compact": _compacted,
    "openai-chat": _chat,
    "anthropic": _anthropic,
}
