"""What the fuzzer found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FindingKind: TypeAlias = Literal[
    "panic", "bad_output", "unserialisable", "timeout", "invalid_input"
]

_TITLES: dict[FindingKind, str] = {
    "panic": "panicked",
    "bad_output": "gave a result that breaks its output schema",
    "unserialisable": "gave a result that cannot reach a cell",
    "timeout": "timed out",
    "invalid_input": "let invalid input reach its handler",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One way to break a tool, with the smallest arguments that were found to do it."""

    tool: str
    kind: FindingKind
    message: str
    arguments: Any
    cell: str
    """One line that reproduces it."""
    exception: BaseException | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.tool} {_TITLES[self.kind]}\n  {self.message}\n  {self.cell}"


@dataclass(frozen=True, kw_only=True)
class ToolReport:
    """What came of fuzzing one tool."""

    name: str
    examples: int = 0
    """How many different valid inputs reached the handler."""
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
                {"name": t.name, "status": t.status, "examples": t.examples, "reason": t.reason}
                for t in self.tools
            ],
            "findings": [
                {"tool": f.tool, "kind": f.kind, "message": f.message, "cell": f.cell}
                for f in self.findings
            ],
        }

    def __str__(self) -> str:
        counts = Counter(tool.status for tool in self.tools)
        totals = ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped"))
        skips = [f"{name} was skipped\n  {reason}" for name, reason in self.skipped.items()]
        return "\n\n".join([*map(str, self.findings), *skips, f"{totals} (seed {self.seed})"])
