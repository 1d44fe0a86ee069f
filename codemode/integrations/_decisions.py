"""What a person decided about a paused cell, in our terms or in a framework's."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Approved(NamedTuple):
    edit: Any = None
    """The arguments to run with, in place of the cell's."""
    tool: str | None = None
    """The tool that the edit was meant for, if the framework's decision names one."""


class Denied(NamedTuple):
    reason: str


class Decisions:
    """`Session.resume` checks these, and refuses an approval that is both approved and denied."""

    def __init__(
        self,
        approve: Iterable[str],
        deny: Mapping[str, str] | None,
        edit: Mapping[str, Any] | None,
        by: str | None,
        others: Mapping[str, Approved | Denied],
        **unchanged: Any,
    ) -> None:
        if isinstance(approve, str | bool) or not all(
            isinstance(each, Mapping | None) for each in (deny, edit)
        ):
            raise TypeError(
                "Write resume(cell_id, approve=[id], deny={id: reason}, edit={id: arguments})."
            )
        approved = {id: each for id, each in others.items() if isinstance(each, Approved)}
        denied = {id: each.reason for id, each in others.items() if isinstance(each, Denied)}
        edits = {id: each.edit for id, each in approved.items() if each.edit is not None}
        self.edits = {**(edit or {}), **edits}
        self.tools = {id: each.tool for id, each in approved.items() if each.tool is not None}
        self.keywords: dict[str, Any] = {
            "approve": [*approve, *approved],
            "deny": {**(deny or {}), **denied},
            "edit": self.edits,
            "by": by,
            **unchanged,
        }
