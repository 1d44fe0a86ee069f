"""What the vendors' models share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from codemode.agent.items import Item, input_of
from codemode.agent.model import ModelError

_OURS = ("input", "instructions", "messages", "model", "stream", "system", "tools")


def checked_settings(name: str, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if not (isinstance(name, str) and name.strip()):
        raise ValueError(f"A model's name is text that is not blank, not {name!r}.")
    if taken := [key for key in settings or () if key in _OURS]:
        raise ValueError(f"The agent sets {taken[0]!r} in each request. Leave it out of settings.")
    return dict(settings or {})


@contextmanager
def asking(name: str) -> Iterator[None]:
    """Also catches what is not the SDK's own, as a stream that breaks raises httpx's errors."""
    try:
        yield
    except Exception as error:
        reason = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"The request to {name} failed. {reason}") from error


def ended_early() -> ModelError:
    return ModelError("The stream ended before the response did.")


def arguments_of(call: Item) -> dict[str, Any]:
    """Always an object: servers refuse a history with any other, even if their model wrote it."""
    given = input_of(call)
    if call["type"] == "custom_tool_call":
        return {"input": given}
    return given if isinstance(given, dict) else {}


def refuse_if_sealed(item: Item) -> None:
    if item.get("type") == "compaction":
        raise ModelError("OpenAI has compacted this history, so only ResponsesModel can read it.")
