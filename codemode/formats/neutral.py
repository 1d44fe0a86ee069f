"""Tools, calls and answers as no vendor in particular writes them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from codemode.cells.result import Block, TextBlock
from codemode.report.render import text_of

Item: TypeAlias = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Spec:
    name: str
    description: str
    parameters: Item
    prefers_text: bool = False
    """Where a vendor has tools that take bare text, it is offered as one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCall:
    item: Any = None
    """As the vendor gave it."""
    id: Any
    name: Any
    """`None` for a call of a kind that we never offer."""
    input: Any = None
    is_text: bool = False
    """Whether `input` is the bare text of a freeform call."""
    fault: str | None = None
    """Why it cannot be run as it stands."""


@dataclass(frozen=True, slots=True)
class Answer:
    call: ModelCall
    content: list[Block]
    is_error: bool


class Vendor(Protocol):
    """What the module of each format has."""

    def write_spec(self, spec: Spec) -> Item: ...
    def read_calls(self, output: Any) -> list[ModelCall]: ...
    def write_answers(self, answers: Sequence[Answer]) -> list[Item]: ...
    def write_message(self, content: Sequence[Block]) -> Item: ...


CUT_OFF = "This call was cut off before its end, so it was not run. Send a shorter one."


def only_text(content: Sequence[Block]) -> str | None:
    """The content as one string, or `None` if it has media."""
    return text_of(content) if all(isinstance(block, TextBlock) for block in content) else None


def get(item: Any, name: str) -> Any:
    """A field of an SDK's object or of a plain dict, or `None`."""
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def as_list(items: Any) -> list[Any]:
    if isinstance(items, list | tuple):
        return list(items)
    return [] if items is None or isinstance(items, str) else [items]


def function_call(item: Any, id: Any, name: Any, arguments: Any) -> ModelCall:
    """Read arguments that come as JSON text. Some servers send them parsed, or empty."""
    if not isinstance(arguments, str):
        return ModelCall(item=item, id=id, name=name, input={} if arguments is None else arguments)
    try:
        # Models often leave the line ends of their code unescaped.
        parsed = json.loads(arguments.strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        fault = f"The arguments are not valid JSON ({error}), so nothing was run. Send them again."
        return ModelCall(item=item, id=id, name=name, fault=fault)
    return ModelCall(item=item, id=id, name=name, input=parsed)
