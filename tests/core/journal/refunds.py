"""A shop whose refunds need approval and can be taken back."""

from codemode import ToolContext, ToolError, tool

LOOP = """
for (let id = 0; id < {}; id++) {{
  const {{amount}} = await tools.order({{id}});
  const receipt = await tools.refund({{id, amount}});
  await tools.log({{line: `refunded ${{id}}: ${{receipt.id}}`}});
}}
"done"
"""


class Shop:
    def __init__(self, approval=True):
        self.amounts, self.refunds, self.lines, self.reversals = {}, [], [], []
        self.stuck = set()

        async def order(id: int) -> dict:
            return {"amount": self.amounts.get(id, 10 + id)}

        async def refund(id: int, amount: int, currency: str = "EUR") -> dict:
            self.refunds.append((id, amount))
            return {"id": f"r{id}", "ok": True}

        async def log(line: str) -> None:
            self.lines.append(line)

        async def charge(args, result, ctx: ToolContext):
            self.reversals.append((args, result, ctx.call_id))
            if args["id"] in self.stuck:
                raise ToolError("the card is blocked")
            self.refunds.remove((args["id"], args["amount"]))

        self.tools = [
            tool(order, read_only=True),
            tool(refund, approval=approval, undo=charge),
            log,
        ]


def ids(asking):
    return [approval.id for approval in asking.approvals]
