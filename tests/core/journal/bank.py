"""Tools with effects that can be counted."""

from support import TOOLS, short

from codemode import ToolContext, tool


class Bank:
    def __init__(self, approval=True):
        self.done = []
        self.tools = [*TOOLS, self.note, tool(self.refund, approval=approval)]

    async def note(self, what: str) -> int:
        self.done.append(what)
        return len(self.done)

    async def refund(self, amount: int, ctx: ToolContext) -> str:
        self.done.append((amount, short(ctx.call_id), ctx.deps))
        return f"refunded {amount}"


def ids(result):
    return [approval.id for approval in result.approvals]
