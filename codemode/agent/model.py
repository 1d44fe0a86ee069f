"""What the loop needs of a model."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from codemode import CodemodeError
from codemode.agent.items import Item

Discovery: TypeAlias = Literal["rebuild", "native"]
Stop: TypeAlias = Literal["done", "cut_off", "unfinished"]
OnText: TypeAlias = Callable[[str], Awaitable[None]]


class ModelError(CodemodeError, RuntimeError):
    """A request failed, after the SDK's own retries. `Agent.resume` tries it again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]
    is_freeform: bool = False
    """Whether to offer it as taking bare text, where the vendor has such tools."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    instructions: str
    input: list[Item]
    tools: list[ToolSpec]
    deferred_tools: list[ToolSpec]
    """For the vendor's own search. Empty unless discovery is "native"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    input_tokens: int = 0
    """Cached ones included."""
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Response:
    items: list[Item]
    usage: Usage = Usage()
    stop: Stop = "done"
    """"cut_off" by a limit or a filter; or "unfinished", if the vendor wants to be asked again."""
    loaded_tools: Sequence[str] = ()
    """The deferred tools that the vendor's search found in this step."""


class Model(Protocol):
    @property
    def discoveries(self) -> Sequence[Discovery]:
        """Those that it can do, its default first."""

    async def respond(self, request: Request, on_text: OnText) -> Response:
        """Give `on_text` the text as it comes. Raise if the response is not whole."""

    async def compact(self, request: Request) -> Response | None:
        """Give items to stand for `request.input`, or `None` to be asked for a summary."""
