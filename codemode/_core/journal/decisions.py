"""What a person asks of `resume`, checked against a journal and made into entries."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from codemode._core.calls.approval import checked_edit, meaning_of, what_changed
from codemode._core.catalog.catalog import Catalog
from codemode._core.journal import entries
from codemode._core.journal.state import EXPIRED, JournalState
from codemode._core.limits import Limits
from codemode._core.report.render import refused
from codemode._core.tools import values
from codemode._core.tools.tool import InvalidArguments, Tool, ToolContext

_MAX_REASON_LENGTH = 100_000
_MAX_NAME_LENGTH = 1000
_USAGE = (
    "Write resume(cell_id, approve=[id], deny={id: reason}, edit={id: arguments}, grant=[name], "
    "settle={id: result}, retry=[id]). Each id or name is a string, such as approval.id."
)


class ResumeOptions(TypedDict, total=False):
    """The options of `Session.resume`, for those who pass them on."""

    approve: Iterable[str]
    deny: Mapping[str, str] | None
    edit: Mapping[str, Any] | None
    grant: Iterable[str]
    settle: Mapping[str, Any] | None
    retry: Iterable[str]
    by: str | None


class Decisions:
    """The arguments of `Session.resume`."""

    def __init__(
        self,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
        edit: Mapping[str, Any] | None = None,
        grant: Iterable[str] = (),
        settle: Mapping[str, Any] | None = None,
        retry: Iterable[str] = (),
        by: str | None = None,
    ) -> None:
        if not all(isinstance(each, Mapping | None) for each in (deny, edit, settle)):
            raise TypeError(_USAGE)
        self.deny, self.edit, self.settle = dict(deny or {}), dict(edit or {}), dict(settle or {})
        self.approve = list(dict.fromkeys(names_in(approve) + names_in(self.edit)))
        self.grant, self.retry, self.by = names_in(grant), names_in(retry), signature(by)
        self.ids = self.approve + self.retry + names_in([*self.deny, *self.settle])
        if both := set(self.approve) & set(self.deny):
            raise refused("bad_request", f"Approval {min(both)} is both approved and denied.")
        if both := set(self.retry) & set(self.settle):
            raise refused("bad_request", f"Call {min(both)} is both settled and retried.")


def names_in(given: Iterable[str]) -> list[str]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    names = list(given) if is_list else []
    if not (is_list and all(isinstance(name, str) for name in names)):
        raise TypeError(_USAGE)
    return names


def signature(by: str | None) -> str | None:
    if by is not None and not (isinstance(by, str) and len(by) <= _MAX_NAME_LENGTH):
        raise TypeError(f"by is a string of up to {_MAX_NAME_LENGTH:,} characters.")
    return by and values.well_formed(by)


class Check:
    """Each method raises `Refused` for a decision that cannot be carried out."""

    def __init__(
        self, asked: Decisions, past: JournalState, catalog: Catalog, limits: Limits
    ) -> None:
        self._asked, self._past, self._catalog, self._limits = asked, past, catalog, limits
        self._changes: list[entries.Edited | entries.Settled] = []
        self.has_news = False

    async def open_ids(self, *, is_running: bool) -> list[str]:
        """List those that are not decided yet. To repeat a decision is no fault."""
        asked, past = self._asked, self._past
        if strange := [id for id in (*asked.approve, *asked.deny) if id not in past.asked]:
            raise refused(
                "unknown_approval", f"Cell {past.cell_id} has no approval {strange[0]!r:.100}."
            )
        self._refuse_contrary()
        edits = [await self._edited(id, given) for id, given in asked.edit.items()]
        cut_off = {} if is_running else past.cut_off
        cut_off |= {past.attempt_id(number): number for number in cut_off.values()}
        settled = [self._settled(id, cut_off) for id in (*asked.settle, *asked.retry)]
        self._changes = [change for change in (*edits, *settled) if change]
        return [id for id in asked.ids if id not in past.decided or id in cut_off]

    async def claim(self, reads: dict[str, str], *, is_interrupted: bool) -> list[entries.Entry]:
        """After `open_ids`: give the claim, with the decisions that are new."""
        asked, past, now = self._asked, self._past, time.time()
        approved = [id for id in asked.approve if id not in past.decided]
        denied = {
            id: str(reason or "")[:_MAX_REASON_LENGTH]
            for id, reason in asked.deny.items()
            if id not in past.decided
        }
        if late := [id for id in approved if past.asked[id].expires_at <= now]:
            raise refused("expired", f"Approval {late[0]} has expired.")
        expired = {a.approval_id: EXPIRED for a in past.undecided if a.expires_at <= now}
        edited = {each.approval_id for each in self._changes if isinstance(each, entries.Edited)}
        lapsed = {past.asked[id].tool for id in (*denied, *edited)}
        if not approved:  # A request that is repeated must not answer a later question.
            lapsed |= past.ever_granted
        tools = [name for name in map(self._granted, asked.grant) if name not in lapsed]
        named = {*approved, *expired}
        answered = [
            a.approval_id for a in past.undecided if a.tool in tools and a.approval_id not in named
        ]
        due = [past.asked[id] for id in approved + answered if id not in edited]
        if is_interrupted and not denied:
            # Its last resume may not have got as far as the calls that it approved.
            known = {0, *past.started, *past.ended, *past.settled}
            due += [
                a
                for id, a in past.asked.items()
                if id in past.decided and id not in past.denials and a.call not in known
            ]
        for question in due:
            tool, given = self._tool_of(question), values.decode(question.input)
            if change := await what_changed(tool, given, question.schema_digest):
                raise refused("tool_changed", change)
        self.has_news = bool(approved or denied or expired or self._changes or tools)
        lines: list[entries.Entry] = [
            entries.Resumed(os.urandom(8).hex(), approved + answered, expired | denied)
        ]
        lines += [] if asked.by is None else [entries.Signed(asked.by)]
        expiry = now + self._limits.approval_seconds
        return (
            lines
            + self._changes
            + ([entries.Granted(tools, answered, reads, expiry)] if tools else [])
        )

    def _refuse_contrary(self) -> None:
        """Or the second person would believe that their decision had gone through."""
        past = self._past
        for id in filter(past.denials.__contains__, self._asked.approve):
            if past.denials[id] == EXPIRED:
                raise refused("expired", f"Approval {id} has expired.")
            raise refused("bad_request", f"Approval {id} is already decided: it was denied.")
        for id in self._asked.deny:
            if id in past.decided and id not in past.denials:
                raise refused("bad_request", f"Approval {id} is already decided: it was approved.")

    async def _edited(self, id: str, given: Any) -> entries.Edited | None:
        """`None` if the arguments are those that the approval already has."""
        past = self._past
        asked = past.asked[id]
        if id in past.decided and given == values.decode(asked.input):
            return None  # A repeated resume gives its result again, even if the tool is gone.
        tool = self._tool_of(asked)
        call_id = past.call_key(asked.call)
        ctx = ToolContext(
            session_id=past.session_id, cell_id=past.cell_id, call_id=call_id, deps=None
        )
        try:
            wire = await checked_edit(tool, given, ctx, self._limits.max_value_bytes)
        except InvalidArguments as error:
            message = f"The edit of {id} has invalid arguments for {tool.name}: {error}."
            raise refused("bad_request", message) from error
        is_same = values.decode(wire) == values.decode(asked.input)
        if id in past.decided and not is_same:  # Or its author would believe that it had been run.
            raise refused("bad_request", f"Approval {id} is already decided, without this edit.")
        if is_same:
            return None
        return entries.Edited(id, wire, await meaning_of(tool, values.decode(wire)))

    def _settled(self, id: str, cut_off: Mapping[str, int]) -> entries.Settled | None:
        """`None` if that is what was decided before."""
        past, limit = self._past, self._limits.max_value_bytes
        if id not in cut_off and id not in past.settlements:
            message = f"Cell {past.cell_id} has no call {id!r:.100} that was cut off."
            raise refused("bad_request", message)
        try:
            wire = values.encode(self._asked.settle[id])[1] if id in self._asked.settle else b""
        except values.Unserialisable as error:
            raise refused(
                "bad_request", f"The result of {id} cannot be serialised: {error}."
            ) from error
        if len(wire) > limit:
            raise refused("bad_request", f"The result of {id} is over max_value_bytes ({limit:,}).")
        if id not in cut_off and wire != past.settlements[id].value:
            raise refused("bad_request", f"Call {id} is already decided otherwise.")
        if id in cut_off and not wire and id != (attempt := past.attempt_id(cut_off[id])):
            advice = f"See if it took effect this time. Then settle it, or retry {attempt!r}."
            raise refused("bad_request", f"Call {id} was retried, and cut off again. {advice}")
        return entries.Settled(cut_off[id], wire) if id in cut_off else None

    def _granted(self, name: str) -> str:
        if (tool := self._catalog.find(name)) is None:
            raise refused("bad_request", f"This session has no tool {name!r:.100} to grant.")
        return tool.name

    def _tool_of(self, asked: entries.Asked) -> Tool:
        tool = self._catalog.find(asked.tool)
        if tool is None or tool.name != asked.tool:
            message = f"The tool {asked.tool!r} is gone, or this session does not allow it."
            raise refused("tool_changed", message)
        return tool
