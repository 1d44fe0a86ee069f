"""Tools and probes for the agent's tests."""

from codemode import tool


class Work:
    """Tools that note their runs."""

    def __init__(self, description="Do the optional work."):
        self.runs = []

        @tool(deferred=True, description=description)
        async def optional_work() -> str:
            self.runs.append("optional_work")
            return "worked"

        @tool(deferred=True)
        async def other_job() -> str:
            """Do another job."""
            self.runs.append("other_job")
            return "done"

        @tool(approval=True)
        async def refund(amount: int) -> str:
            self.runs.append(f"refund {amount}")
            return f"refunded {amount}"

        async def note(text: str) -> str:
            self.runs.append(text)
            return "noted"

        self.optional_work, self.other_job = optional_work, other_job
        self.refund, self.note = refund, note


def names(specs):
    return [spec.name for spec in specs]


def loads(items):
    return [item["tools"] for item in items if item["type"] == "tool_load"]


def outputs(items):
    """The text of each answer, once it is checked that every call has exactly one."""
    calls = [item["call_id"] for item in items if item["type"].endswith("_call")]
    answers = [item for item in items if item["type"].endswith("_call_output")]
    assert calls == [item["call_id"] for item in answers]
    assert len(set(calls)) == len(calls)
    return [
        output if isinstance(output, str) else "\n".join(part.get("text", "") for part in output)
        for output in (item["output"] for item in answers)
    ]
