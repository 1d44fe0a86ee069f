"""What the fuzzer found."""

from collections import Counter
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, Literal, TypeAlias

from codemode import CodemodeError

FindingKind: TypeAlias = Literal[
    "panic",
    "bad_output",
    "unserialisable",
    "timeout",
    "invalid_input",
    "invariant",
    "not_read_only",
    "not_idempotent",
    "bad_undo",
    "race",
]

_TITLES: dict[FindingKind, str] = {
    "panic": "panicked",
    "bad_output": "gave a result that breaks its output schema",
    "unserialisable": "gave a result that cannot reach a cell",
    "timeout": "timed out",
    "invalid_input": "let invalid input reach its handler",
    "invariant": "broke the invariant",
    "not_read_only": "is marked read_only, but changed the state",
    "not_idempotent": "is marked idempotent, but its repeat changed the state",
    "bad_undo": "has an undo that does not restore the state",
    "race": "has a race",
}


class FuzzUsageError(CodemodeError, ValueError):
    """The tools or the options are wrong, or `reset` or `snapshot` raised."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One way to break a tool, with the fewest calls and smallest arguments found to do it."""

    tool: str
    kind: FindingKind
    message: str
    arguments: Any
    """Of the call that failed, which is the cell's last."""
    cell: str
    """JavaScript that reproduces it, after a reset."""
    reproduced: bool = True
    """Whether it failed again when it was run again. If not, it was not shrunk."""
    exception: BaseException | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.tool} {_TITLES[self.kind]}\n  {self.message}\n{indent(self.cell, '  ')}"


@dataclass(frozen=True, kw_only=True)
class ToolReport:
    """What came of fuzzing one tool."""

    name: str
    examples: int = 0
    """How many different valid inputs reached the handler, each in a call of its own."""
    calls: int = 0
    """How often it was called in all: alone, in sequences and while shrinking."""
    succeeded: int = 0
    """How many of those calls got through. With none, it cannot pass."""
    findings: tuple[Finding, ...] = ()
    reason: str | None = None
    """Why it was skipped."""

    @property
    def status(self) -> Literal["passed", "failed", "skipped"]:
        return "failed" if self.findings else "skipped" if self.reason else "passed"


@dataclass(frozen=True, kw_only=True)
class FuzzReport:
    """What came of fuzzing every tool. The same `seed` gives the same inputs again."""

    seed: int
    tools: tuple[ToolReport, ...]
    notes: tuple[str, ...] = ()
    """What could not be checked, or only in part."""

    @property
    def findings(self) -> list[Finding]:
        return [finding for tool in self.tools for finding in tool.findings]

    @property
    def skipped(self) -> dict[str, str]:
        """The reason, by tool."""
        return {tool.name: tool.reason for tool in self.tools if tool.reason}

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. A finding's `cell` holds its exact arguments, which JSON might not."""
        return {
            "version": 1,
            "seed": self.seed,
            "tools": [
                _fields(tool, "name", "status", "examples", "calls", "succeeded", "reason")
                for tool in self.tools
            ],
            "findings": [
                _fields(finding, "tool", "kind", "message", "cell", "reproduced")
                for finding in self.findings
            ],
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        counts = Counter(tool.status for tool in self.tools)
        totals = ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped"))
        skips = [f"{name} was skipped\n  {reason}" for name, reason in self.skipped.items()]
        through = [f"  {t.name}: {t.succeeded:,} of {t.calls:,}" for t in self.tools if t.calls]
        table = ["\n".join(["Calls that got through", *through])] if through else []
        ending = f"{totals} (seed {self.seed})"
        return "\n\n".join([*map(str, self.findings), *skips, *self.notes, *table, ending])


def _fields(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}
