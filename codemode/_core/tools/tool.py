"""A tool: a name, a schema and a handler."""

import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    Unpack,
    get_args,
)

from typing_extensions import TypeVar

from codemode._core.errors import CodemodeError
from codemode._core.tools.resources import ResourceScope

Deps = TypeVar("Deps", default=Any, covariant=True)
Schema: TypeAlias = Mapping[str, Any] | bool
Concurrency: TypeAlias = Literal["cell", "parallel", "exclusive"]
Callers: TypeAlias = Literal["cell", "model", "both"]
RegexSyntax: TypeAlias = Literal["ecma262", "engine"]
"""How a schema's patterns are read: as JavaScript does, or as pydantic does, with Unicode `\\w`."""

MAX_NAME_LENGTH = 256
DECIMAL = "decimal"
"""The `format` of a string that holds an exact number."""


class SessionScope(NamedTuple):
    """What our own tools may know of the session that calls them."""

    max_value_bytes: int = 16 << 20
    resources: ResourceScope | None = None
    may_define: "Callable[[str, Callable[[Tool], bool]], bool] | None" = None
    """The session's `Catalog.may_define`."""
    as_observed: "Callable[[Tool], Tool] | None" = None
    """Gives a tool with the result type that this session has observed."""
    reads: "Callable[[], Awaitable[dict[str, str]]] | None" = None
    """Gives the tools that the session has had a result from. See calls/reads.py."""
    is_past_known: bool = False


@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[Deps]):
    """Who is calling. A parameter of this type is filled in, and hidden from the model."""

    session_id: str
    cell_id: str | None
    """`None` in a direct call."""
    call_id: str
    """An idempotency key: no other call has it, and it stays the same when this one is resumed.

    It is the `id` of the call's record, except in a direct call that was given an id."""
    deps: Deps = field(repr=False)
    """What was given as `deps` to `Runtime.session` or `Runtime.run`."""
    resumed: bool = False
    """Whether the call has been through the middleware before: it paused there for approval, or a
    crash cut it off. Middleware that charges for calls skips these, and so charges once."""
    planning: bool = False
    """Whether the call is part of a forecast by `Session.plan`, in which only reads run."""
    _scope: SessionScope = field(default=SessionScope(), repr=False, compare=False)
    _ordinal: int = field(default=1, repr=False, compare=False)
    """The call's place among its cell's calls to this tool, in every run. For a budget."""
    _issued_at: float = field(default=0.0, repr=False, compare=False)
    """The `perf_counter` at which the host heard of the call, before any queue."""
    _defaults: Any = field(default=None, repr=False, compare=False)
    """Those that a rule or a person was shown. A `default_factory` must not give others now."""


def scope_of(ctx: ToolContext[Any]) -> SessionScope:
    return ctx._scope


Handler: TypeAlias = Callable[[Any, ToolContext], Any]
Undo: TypeAlias = Callable[[Any, Any, ToolContext], Any]
ApprovalRule: TypeAlias = Callable[[Any, ToolContext], Awaitable[bool] | bool]


class ToolError(CodemodeError):
    """Raise it from a handler or middleware to fail the call with a message that the model reads.

    Args:
        message: What the cell finds in the error's `message`.
        data: What the cell finds in the error's `data`.
        fatal: End the cell too. No `catch` runs, and only writes that have started go on.
    """

    # For a subclass that does not call this `__init__`.
    data: Any = None
    fatal = False

    def __init__(self, message: str, data: Any = None, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.message = str(message)
        self.data = data
        self.fatal = fatal


class InvalidArguments(ToolError):
    """Says what is wrong with the arguments. The dispatcher adds the tool's signature."""


ErrorTypes: TypeAlias = type[Exception] | Iterable[type[Exception]]


def error_types(given: ErrorTypes, owner: str) -> tuple[type[Exception], ...]:
    kinds = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(f"The expose_errors of {owner} must list exception classes.")
    return kinds


class Schemas(Protocol):
    @property
    def regex_syntax(self) -> RegexSyntax: ...
    @property
    def input(self) -> Schema: ...
    @property
    def output(self) -> Schema | None: ...


@dataclass(eq=False)
class _GivenSchemas:
    input: Schema
    output: Schema | None
    regex_syntax: RegexSyntax = "ecma262"


class Completed(NamedTuple):
    """Arguments with the defaults that their handler will get."""

    arguments: Any
    defaults: dict[str, Any]


class ToolOptions(TypedDict, total=False):
    """The options that `Tool`, `Tool.freeform` and `@tool` share."""

    deferred: bool
    timeout: float | None
    expose_errors: type[Exception] | Iterable[type[Exception]]
    concurrency: Concurrency
    cancellable: bool
    destructive: bool
    approval: bool | ApprovalRule
    idempotent: bool
    read_only: bool
    undo: Undo | None
    final: bool
    callers: Callers


class Tool:
    """A tool made from a raw JSON Schema. For a typed function, use `tool`.

    Args:
        name: What a cell calls it, as in `tools.name(...)`.
        description: What the model reads about it. It may be empty.
        input_schema: The JSON Schema of its arguments. A call that does not fit is refused.
        handler: A function of `(args, ctx)`, sync or async. `args` is plain data, usually a dict,
            and `ctx` is a `ToolContext`. What it returns goes to the cell.
        output_schema: The JSON Schema of its result, which the model sees as the return type.
            Results are not checked against it. Without one, the type is `unknown`.
        deferred: Leave it out of the description. It stays callable.
        timeout: Seconds that the handler may take before the call fails.
        expose_errors: Exception types whose message the model may read, like `ToolError`'s.
        concurrency: "cell" overlaps the calls of a cell and keeps direct calls in order,
            "parallel" overlaps both, and "exclusive" runs alone in its session.
        cancellable: If false, a handler that has started is always waited for, past `timeout` too.
        destructive: It does what cannot be undone, so the fuzzer calls it only when it is named.
        approval: Whether a call needs consent: always, or when `approval(args, ctx)` says so.
        idempotent: A call whose end is unknown after a crash may be run again.
        read_only: It changes nothing, and so is idempotent. Only such a call is cancelled when it
            outlives its cell's code by `linger_seconds`.
        undo: A function of `(args, result, ctx)`, sync or async, that takes a call back for
            `Session.undo`. It gets the arguments that ran, with their defaults, and the result.
        final: A successful call ends the cell, with its result as the value, and the agent's turn.
        callers: "cell" refuses direct calls. "model" refuses cells, and is offered beside `exec`.
    """

    is_freeform = False
    """Whether it takes one string in place of an object."""
    _instructions = ""
    """What its source says of all its tools. The model reads it once."""
    _only_asks = False
    """Its arguments are a question, and are stored nowhere, though a call has a cost."""
    _mask: Callable[[], str] | None = None
    """Gives the mask that its source has put in place of a secret, or "" while it has not."""

    def __init__(
        self,
        name: str,
        description: str,
        input_schema: Schema,
        handler: Handler,
        *,
        output_schema: Schema | None = None,
        deferred: bool = False,
        timeout: float | None = None,
        expose_errors: type[Exception] | Iterable[type[Exception]] = (),
        concurrency: Concurrency = "cell",
        cancellable: bool = True,
        destructive: bool = False,
        approval: bool | ApprovalRule = False,
        idempotent: bool = False,
        read_only: bool = False,
        undo: Undo | None = None,
        final: bool = False,
        callers: Callers = "both",
    ) -> None:
        _check_name(name)
        if not isinstance(description, str):
            raise TypeError(f"The description of {name!r} must be a string; it may be empty.")
        if not isinstance(input_schema, Mapping | bool):
            raise TypeError(f"The input_schema of {name!r} must be a JSON Schema, as a dict.")
        if not isinstance(output_schema, Mapping | bool | None):
            raise TypeError(f"The output_schema of {name!r} must be a JSON Schema, as a dict.")
        if not callable(handler):
            raise TypeError(f"The handler of {name!r} must be a function of (args, ctx).")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"The timeout of {name!r} must be a positive number of seconds.")
        if concurrency not in (modes := get_args(Concurrency)):
            raise ValueError(f"The concurrency of {name!r} is one of {modes}, not {concurrency!r}.")
        if not (isinstance(approval, bool) or callable(approval)):
            raise TypeError(f"The approval of {name!r} is a bool, or a function of (args, ctx).")
        if not (undo is None or callable(undo)):
            raise TypeError(f"The undo of {name!r} is a function of (args, result, ctx).")
        if callers not in (choices := get_args(Callers)):
            raise ValueError(f"The callers of {name!r} are one of {choices}, not {callers!r}.")
        exposed = error_types(expose_errors, repr(name))

        self.name = name
        self.description = description
        self._schemas: Schemas = _GivenSchemas(input_schema, output_schema)
        self.handler = handler
        self.deferred = deferred
        self.timeout = timeout
        self.expose_errors = exposed
        self.concurrency = concurrency
        self.cancellable = cancellable
        self.destructive = destructive
        self.approval = approval
        self.idempotent = idempotent or read_only
        self.read_only = read_only
        self.undo = undo
        self.final = final
        self.callers = callers
        self._is_async = is_async(handler)

    @property
    def input_schema(self) -> Schema:
        return self._schemas.input

    @property
    def output_schema(self) -> Schema | None:
        return self._schemas.output

    @staticmethod
    def freeform(
        name: str,
        description: str,
        handler: Handler,
        *,
        output_schema: Schema | None = None,
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """Make a tool that takes one string: `handler(text, ctx)`."""
        made = Tool(
            name, description, {"type": "string"}, handler, output_schema=output_schema, **options
        )
        made.is_freeform = True
        return made

    def _check_arguments(self, arguments: Any, ctx: ToolContext) -> Completed | None:
        """Raise `InvalidArguments` for what the schema accepts and the handler would not.

        Give what the handler would make of them, unless the schema says it all.
        """

    def _gives_declared(self, arguments: Any) -> bool:
        """Whether `output_schema` describes the result of a call with these arguments."""
        return True

    def _renamed(self, name: str) -> Self:
        _check_name(name)
        renamed = copy.copy(self)
        renamed.name = name
        return renamed

    def _as_declared(self, result: Any) -> Any:
        """Give the handler's result the fields that `output_schema` tells the model of."""
        return result

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"A tool's name has 1 to {MAX_NAME_LENGTH} characters, not {name!r}.")


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )
