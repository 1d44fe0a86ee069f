"""Puts a paused cell's plan into questions for a person, and their answers into a `resume`.

The terminal asks the same questions, so this needs no extra.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeAlias, TypedDict

import anyio

from codemode import Approval, Plan, Session
from codemode._core.tools import values

_MAX_CHARACTERS = 8000
_MAX_NOTE = 700
_ROOM_FOR_CALLS = _MAX_CHARACTERS - 2 * _MAX_NOTE - 300
_PLAN_SECONDS = 10
TOO_LONG = (
    f"its arguments cannot be shown to the user in {_MAX_CHARACTERS:,} characters. "
    "Make smaller calls"
)

_HOW = " Approve and accept to run {}, or decline."
_WARNING = " WARNING: it is too long to show whole. What is marked as not shown will be sent too."
_STRING_LENGTHS = (4000, 1000, 200)


@dataclass(frozen=True, slots=True)
class Consent:
    grant: bool = False
    """Whether the rest of the cell may call the same tools without asking."""
    skip: str = ""
    """The numbers of the calls to deny, as the person typed them."""


Verdict: TypeAlias = Consent | str
"""A string is the reason for a denial."""


@dataclass(frozen=True, slots=True)
class Part:
    """As much of a plan as one question can show. An answer decides these calls and no others."""

    approvals: Sequence[Approval]
    notes: Sequence[str]
    place: str

    @property
    def key(self) -> str:
        """It names the calls, so that no answer can be taken for one about other calls."""
        first, *others = ids = [each.id for each in self.approvals]
        return hashlib.sha256(" ".join(ids).encode()).hexdigest()[:32] if others else first

    @property
    def tools(self) -> list[str]:
        """Those that can be granted. A direct call has no rest of a cell."""
        return list(dict.fromkeys(each.tool for each in self.approvals if each.source))

    @property
    def offer(self) -> str:
        names = ", ".join(_visible(_json(name)[1:-1]) for name in self.tools)
        return f"allow any other call to {names} in this cell, without showing it"

    @property
    def seconds_left(self) -> float:
        return min(map(_seconds_left, self.approvals))

    def listing(self) -> list[str]:
        return [f"{n}. {line_of(each)}" for n, each in enumerate(self.approvals, start=1)]

    def wording(self) -> str | None:
        """Show every argument and default. `None` if that cannot be done.

        Only a call that is asked about alone may have its long strings cut.
        """
        if (count := len(self.approvals)) > 1:
            ask = f"Run these {count} tool calls{self.place}?{_HOW.format('them')}"
            return self._text(ask, self.listing())
        (approval,) = self.approvals
        ask = f"Run this tool call{self.place}?{_HOW.format('it')}"
        arguments = values.to_json_data([approval.input, approval.defaults])
        for length in (_MAX_CHARACTERS, *_STRING_LENGTHS):
            try:
                shown = _with_strings_cut(arguments, length)
                lines = [f"{_json(approval.tool)[1:-1]}(", *_lines(shown[0]), ")"]
                lines += ["and by default:", *_lines(shown[1])] if shown[1] else []
            except ValueError:  # An integer with more digits than Python will print.
                return None
            if sum(map(len, lines)) > _MAX_CHARACTERS:
                continue
            text = self._text(ask if shown == arguments else ask + _WARNING, map(_visible, lines))
            if len(text) <= _MAX_CHARACTERS:
                return text
        return None

    def _text(self, ask: str, calls: Iterable[str]) -> str:
        # Indented, so that a client that renders Markdown takes it for code.
        blocks = ("\n".join(f"    {line}" for line in lines) for lines in (self.notes, calls))
        return "\n\n".join([ask, *filter(None, blocks)])


async def parts_of_plan(session: Session, cell_id: str) -> list[Part]:
    """A cell may poll for the effect of a write that no forecast runs, so time is limited."""
    with anyio.move_on_after(_PLAN_SECONDS):
        return parts_of(await session.plan(cell_id))
    pending = [each for each in await session.pending() if each.cell_id == cell_id]
    return parts_of(Plan(approvals=pending, reason=f"The forecast took over {_PLAN_SECONDS} s."))


def parts_of(plan: Plan) -> list[Part]:
    groups: list[list[Approval]] = []
    room = 0
    for approval in plan.approvals:
        line = line_of(approval)
        size = len(f"    999. {line}\n") if line else _MAX_CHARACTERS
        if size > room:
            groups.append([])
            room = _ROOM_FOR_CALLS
        groups[-1].append(approval)
        room -= size
    parts = []
    for number, group in enumerate(groups, start=1):
        why = " ".join(dict.fromkeys(each.reason for each in group if each.reason))
        notes = [_note("Why you are asked", why), _note("The cell may ask for more", plan.reason)]
        place = f" (part {number} of {len(groups)})" if len(groups) > 1 else ""
        parts.append(Part(group, list(filter(None, notes)), place))
    return parts


def line_of(approval: Approval) -> str | None:
    """The whole call. `None` if it has an integer with more digits than Python will print."""
    try:
        given, defaults = map(_json, values.to_json_data([approval.input, approval.defaults]))
    except ValueError:
        return None
    also = f", and by default {defaults}" if approval.defaults else ""
    return _visible(f"{_json(approval.tool)[1:-1]}({given}){also}")


class Decisions(TypedDict):
    approve: list[str]
    deny: dict[str, str]
    grant: list[str]


def decisions_on(parts: Iterable[Part], verdicts: Mapping[str, Verdict]) -> Decisions:
    """The arguments of `resume`. `verdicts` go by each part's key."""
    made = Decisions(approve=[], deny={}, grant=[])
    for part in parts:
        if (verdict := verdicts.get(part.key)) is None:
            continue
        calls = {str(n): each for n, each in enumerate(part.approvals, start=1)}
        skipped = set() if isinstance(verdict, str) else {*verdict.skip.replace(",", " ").split()}
        if not skipped <= calls.keys():
            verdict = "the user's list of calls to leave out could not be read"
        for number, approval in calls.items():
            # `resume` denies expired approvals itself, and refuses a request that names one.
            if not _seconds_left(approval):
                continue
            if isinstance(verdict, str):
                made["deny"][approval.id] = verdict
            elif number in skipped:
                made["deny"][approval.id] = "the user left it out"
            else:
                made["approve"].append(approval.id)
        if isinstance(verdict, Consent) and verdict.grant and part.seconds_left:
            made["grant"] += part.tools
    return made


def is_granted(part: Part, parts: Iterable[Part], verdicts: Mapping[str, Verdict]) -> bool:
    """Whether the answers to earlier parts leave nothing to ask about this one."""
    granted = decisions_on(parts, verdicts)["grant"]
    return all(each.tool in granted for each in part.approvals)


def _seconds_left(approval: Approval) -> float:
    return max(0, (approval.expires_at - datetime.now(UTC)).total_seconds())


def _note(heading: str, text: str | None) -> str:
    """The text may hold a cell's own words, so it is kept to one short line."""
    line = _visible(f"{heading}: {text}") if text else ""
    return line if len(line) <= _MAX_NOTE else f"{line[: _MAX_NOTE - 1]}…"


def _with_strings_cut(arguments: Any, length: int) -> Any:
    def cut(leaf: Any) -> Any:
        if not isinstance(leaf, str) or len(leaf) <= length:
            return leaf
        end = length // 2
        return f"{leaf[:end]}…[{len(leaf) - 2 * end:,} characters not shown]…{leaf[-end:]}"

    return values.map_leaves(arguments, cut)


def _lines(arguments: Any) -> list[str]:
    if not isinstance(arguments, dict):
        return [f"  {_json(arguments)}"]
    return [f"  {_json(name)}: {_json(value)}" for name, value in arguments.items()]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _visible(line: str) -> str:
    """Escape characters that are invisible, or that reorder other text."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)
