"""What the vendors' models share."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from codemode._core.formats.neutral import Answer, ModelCall, Spec, Vendor
from codemode._core.formats.openai_responses import read_part
from codemode.agent.model import Item, ModelError, Request, ToolSpec, input_of, parts_of

_OURS = ("input", "instructions", "messages", "model", "stream", "system", "tools")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_CHECK_URL = "Check that the client's base URL is that of this API, with any /v1."


def checked_settings(name: str, client: object, settings: Mapping[str, Any] | None) -> Item:
    if not (isinstance(name, str) and name.strip()):
        raise ValueError(f"A model's name is text that is not blank, not {name!r}.")
    if hasattr(client, "__enter__"):
        raise TypeError(f"client must be asynchronous, as Async{type(client).__name__} is.")
    if taken := [key for key in settings or () if key in _OURS]:
        raise ValueError(f"The agent sets {taken[0]!r} in each request. Leave it out of settings.")
    return dict(settings or {})


@contextmanager
def asking(name: str) -> Iterator[None]:
    """Also catches what is not the SDK's own, as a stream that breaks raises httpx's errors."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"The request to {name} failed. {_explain(error):.2000}") from error


def _explain(error: Exception) -> str:
    if isinstance(error, ModelError):
        return str(error)
    reason = f"{type(error).__name__}: {error}"
    if isinstance(error, AttributeError | AssertionError | json.JSONDecodeError):
        # The SDKs do not check an answer, and hand on even a page of HTML.
        return f"The answer is not in this API's form. {_CHECK_URL} ({reason})"
    if url := getattr(vars(error).get("request"), "url", None):
        return f"At {url.netloc.decode()}{url.path}, {reason}"
    return reason


def ended_early() -> ModelError:
    return ModelError("The stream ended before the response did.")


def check_is_stream(content_type: str) -> None:
    """The SDKs read any other answer as a stream with no events."""
    if content_type.startswith(("text/html", "application/json")):
        raise ModelError(
            f"The answer is {content_type}, not a stream. {_CHECK_URL} "
            "If the server cannot stream, use stream=False."
        )


def plain(name: str) -> str:
    """Vendors refuse a history with any other name for a tool, even if their model wrote it."""
    return _NOT_IN_A_NAME.sub("_", name[:64]) or "_"


def arguments_of(call: Item, request: Request) -> dict[str, Any]:
    """Always an object: servers refuse a history with any other, even if their model wrote it."""
    given = input_of(call)
    if call["type"] == "custom_tool_call":
        # As a function, a tool that takes text requires one field, which holds the text.
        tools = (tool for tool in request.tools if tool.is_freeform and tool.name == call["name"])
        return {next((tool.parameters["required"][0] for tool in tools), "input"): given}
    return given if isinstance(given, dict) else {}


def written(vendor: Vendor, tools: Iterable[ToolSpec], **fields: Any) -> list[Item]:
    specs = [Spec(tool.name, tool.description, tool.parameters, tool.is_freeform) for tool in tools]
    return [tool | fields for tool in vendor.write_specs(specs)]


def as_answer(output: Item, call_id: str) -> Answer:
    content = list(map(read_part, parts_of(output)))
    return Answer(ModelCall(id=call_id, name=None), content, bool(output.get("is_error")))


def refuse_if_sealed(item: Item) -> None:
    if item.get("type") == "compaction":
        raise ModelError("OpenAI has compacted this history, so only ResponsesModel can read it.")
