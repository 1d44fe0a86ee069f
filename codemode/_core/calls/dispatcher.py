"""What the calls of one session share, and what a call brings from before a resume."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from codemode._core.calls.admission import ReadWriteLock
from codemode._core.calls.approval import Approver, Decision
from codemode._core.calls.outcome import Outcome
from codemode._core.calls.reads import Reads
from codemode._core.calls.threads import Threads
from codemode._core.calls.tracing import Tracing
from codemode._core.catalog.catalog import Catalog
from codemode._core.learning.learner import ObservedTypes
from codemode._core.limits import Limits
from codemode._core.schema.validation import Validation
from codemode._core.tools.call import Approval, DecisionRecord, Middleware, ToolCall


class Prior(NamedTuple):
    """What is known of a call from before its cell was resumed."""

    may_have_run: bool = False
    approval: Approval | None = None
    decision: Decision | None = None
    settled: bytes | None = None
    """The result that a person has given for it, after a crash."""


NO_PRIOR = Prior()

Remote: TypeAlias = Callable[
    [ToolCall, Prior, int], Awaitable[tuple[Outcome, tuple[DecisionRecord, ...]]]
]
"""Has another machine dispatch a call, at most once however often it is asked. It takes the call's
`ToolContext._ordinal`, and also gives its approver's answers."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Dispatcher:
    catalog: Catalog
    middleware: Sequence[Middleware]
    threads: Threads
    lock: ReadWriteLock
    """An "exclusive" tool holds it alone."""
    tracing: Tracing
    limits: Limits
    approver: Approver | None
    reads: Reads
    masks: Reads
    """Those that the session has been shown in place of a secret."""
    remote: Remote | None = None
    expose_errors: tuple[type[Exception], ...] = ()
    """For a tool that lists none."""
    validation: Validation = field(default_factory=Validation)
    observed: ObservedTypes | None = None
