"""Draws a session as trees: an agent's turns, or the records of any host's cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from codemode._core.tools.preview import preview
from codemode.agent.model import input_of, is_call, said_in
from codemode.agent.records import Answered, Compacted, Requested, Said, Started
from codemode.agent.records import Record as AgentRecord
from codemode.cli.terminal import MAX_ROWS, milliseconds
from codemode.history import DecisionRecord, Record, Run


@dataclass(slots=True)
class _Node:
    label: str
    children: list["_Node"] = field(default_factory=list)
    outcome: str = ""

    def add(self, label: str) -> "_Node":
        self.children.append(child := _Node(label))
        return child

    def lines(self, first: str = "", rest: str = "") -> Iterator[str]:
        yield first + " ".join(f"{self.label} {self.outcome}".split())
        for child in self.children:
            branch, trunk = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            yield from child.lines(rest + branch, rest + trunk)


def draw_turns(saved: Sequence[AgentRecord]) -> Iterator[str]:
    """Requests are siblings. If each sat under the call it answers, a long turn would not fit."""
    turns: list[_Node] = []
    calls: dict[str, _Node] = {}
    for record in saved:
        match record:
            case Said(text=text):
                turns.append(_Node(f"user {preview(text)} at {in_utc(record.at)}"))
            case Requested():
                request = turns[-1].add(_describe(record))
                if said := said_in(record.items):
                    request.add(f"said {preview(said)}")
                for item in filter(is_call, record.items):
                    label = f"{item['call_id']} {item['name']}({preview(input_of(item))})"
                    calls[item["call_id"]] = call = request.add(label)
                    call.outcome = "not started"
            case Started(cell_id=None):
                calls[record.call_id].outcome = "started, with no result yet"
            case Answered():
                _add_result(calls[record.call_id], record)
            case Compacted():
                turns[-1].add(f"compaction, {milliseconds(record.seconds)}")
    for turn in turns:
        yield from turn.lines()


def _describe(request: Requested) -> str:
    facts = [f"request {request.number}", milliseconds(request.seconds)]
    if request.answers:
        facts.insert(1, f"answers {request.answers} of request {request.parent}")
    if usage := request.usage.input_tokens:
        facts.append(f"{usage:,} tokens in, {request.usage.output_tokens:,} out")
    if request.error is not None:
        facts.append(f"failed: {preview(request.error)}")
    return ", ".join(facts)


def _add_result(call: _Node, result: Answered) -> None:
    outcome = f"{result.status}, {milliseconds(result.seconds)}"
    if result.cell_id is None:
        call.outcome = outcome
        return
    call.outcome = ""
    cell = call.add(f"cell {result.cell_id} {outcome}")
    for nested in result.calls[:MAX_ROWS]:
        offset = milliseconds(max(0, (nested.at - result.at).total_seconds()))
        cell.add(f"{nested.name} {nested.status}, {milliseconds(nested.seconds)}, at +{offset}")
    if len(result.calls) > MAX_ROWS:
        cell.add(f"… and {len(result.calls) - MAX_ROWS} more; --json lists them all")


def draw_record(record: Record, *, with_session: bool) -> Iterator[str]:
    name = f"call {record.call_id}" if record.is_direct else f"cell {record.cell_id or '(refused)'}"
    where = f" in {record.session_id!r}" if with_session else ""
    cell = _Node(f"{name}{where} {record.status}, at {in_utc(record.started_at)}")
    if record.source is not None:
        cell.add(f"source {preview(record.source)}")
    for run in record.runs:
        for decision in run.decisions[:MAX_ROWS]:
            cell.add(_describe_decision(decision))
        _add_run(cell, run)
    if error := record.error:
        place = f", line {error.line}" if error.line and not record.is_direct else ""
        failure = cell.add(
            f"error ({record.refusal or error.kind}{place}) {preview(error.message)}"
        )
        lines = str(record.source or "").split("\n")
        if error.line and record.source and error.line <= len(lines):
            failure.add(f"at {lines[error.line - 1].strip():.200}")
    return cell.lines()


def in_utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _describe_decision(decision: DecisionRecord) -> str:
    who = f" by {preview(decision.by)}" if decision.by else ""
    if decision.how in ("settle", "retry", "undo"):
        return f"{decision.tool}: {decision.how}{who}"
    who += "" if decision.how == "asked" else f", in a {decision.how}"
    if not decision.approved:
        return f"{decision.tool} denied{who}: {preview(decision.reason)}"
    edit = "" if decision.edit is None else f", edited to {preview(decision.edit)}"
    return f"{decision.tool} approved{who}{edit}"


def _add_run(cell: _Node, run: Run) -> None:
    """Of too many calls, those that went wrong are the last to be left out."""
    shown = {call.id for call in sorted(run.calls, key=lambda call: call.success)[:MAX_ROWS]}
    for call in (call for call in run.calls if call.id in shown):
        offset = milliseconds(max(0, (call.started_at - run.started_at).total_seconds()))
        arguments = "" if call.input is None else preview(call.input)
        node = cell.add(
            f"{call.name}({arguments}) {call.status}, {milliseconds(call.duration)}, at +{offset}"
        )
        if call.exception:
            node.add(f"raised {call.exception!s:.200}")
        elif call.status == "failed" and call.output:
            node.add(f"said {preview(call.output)}")
    if len(run.calls) > MAX_ROWS:
        cell.add(f"… and {len(run.calls) - MAX_ROWS} more; --json lists them all")
    if run.output:
        cell.add(f"output {preview(run.output)}")
