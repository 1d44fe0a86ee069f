"""What people have decided ahead of a cell's calls: the answers to a plan, and grants."""

import json
import time
from collections import defaultdict, deque
from typing import Any

from codemode._core.calls.reads import Cause
from codemode._core.journal.entries import Asked
from codemode._core.journal.state import EXPIRED, JournalState
from codemode._core.tools import values
from codemode._core.tools.call import Approval, DecisionRecord, decision_on


class Consents:
    """An approval is for one call, with exactly its arguments. A denial is for every such call."""

    def __init__(self, past: JournalState) -> None:
        self._past = past
        self._ahead: dict[str, dict[str, deque[Asked]]] = defaultdict(lambda: defaultdict(deque))
        for id, asked in past.asked.items() if past.has_plan or past.grants else ():
            if not asked.call or past.denials.get(id, EXPIRED) != EXPIRED:
                shown = past.unedited.get(id, asked.input)
                self._ahead[asked.tool][_canonical(shown)].append(asked)

    def take(self, tool: str, arguments: Any) -> Asked | None:
        """Give the first question about such a call that still counts. It may be undecided."""
        if tool not in self._ahead:
            return None
        queue = self._ahead[tool].get(_canonical(values.encode(arguments)[1]))
        while queue and queue[0].expires_at <= time.time():
            queue.popleft()
        if not queue:
            return None
        return queue[0] if queue[0].approval_id in self._past.denials else queue.popleft()

    def granted(self, approval: Approval) -> DecisionRecord | None:
        """Answer by a grant, unless the question comes of a read that was made after it."""
        grant, by = self._past.grants.get(approval.tool, (None, None))
        if grant is None or grant.expires_at <= time.time():
            return None
        reads = approval.reason.reads if isinstance(approval.reason, Cause) else {}
        is_covered = reads.items() <= grant.reads.items()
        return decision_on(approval, None, by=by, how="grant") if is_covered else None


def _canonical(wire: bytes) -> str:
    return json.dumps(json.loads(wire), sort_keys=True)
