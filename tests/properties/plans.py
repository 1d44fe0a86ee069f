"""What the state machine may do, and the cells that it may run."""

import json
from dataclasses import dataclass

from hypothesis import strategies as st

TOOL_NAMES = (
    *("quick", "held", "held", "alone", "alone_held", "alone_in_thread", "uncancellable"),
    *("provided", "provided", "fail", "panic", "strict"),
)


@dataclass(frozen=True)
class Batch:
    """Calls that a cell makes at once, after it has printed the batch's number."""

    tools: list[str]
    is_awaited: bool
    yields_first: bool


@dataclass(frozen=True)
class Plan:
    batches: list[Batch]
    ending: str

    def calls(self, cell):
        """The tool, the unique key and the batch's number of each call, in order."""
        return [
            (tool, f"{cell}.{number}.{place}", number)
            for number, batch in enumerate(self.batches)
            for place, tool in enumerate(batch.tools)
        ]

    def source(self, cell):
        lines = [
            "const seen = {};",
            "const call = async (name, key) => { try { return await tools[name]({key}) }",
            "  catch { return null } };",
            "const note = async (name, key) => seen[key] = await call(name, key);",
        ]
        for number, batch in enumerate(self.batches):
            calls = json.dumps([call[:2] for call in self.calls(cell) if call[2] == number])
            lines.append(f"text({number});" + "yield_control();" * batch.yields_first)
            if batch.is_awaited:
                lines.append(f"await Promise.all({calls}.map(each => note(...each)));")
            else:
                lines.append(f"{calls}.map(each => call(...each));")
        endings = {"return": "return seen", "throw": "throw new Error('planned')"}
        return "\n".join([*lines, endings[self.ending]])


def step(name, *arguments):
    return st.tuples(st.just(name), *arguments)


tools = st.sampled_from(TOOL_NAMES)
batches = st.builds(Batch, st.lists(tools, max_size=5), st.booleans(), st.booleans())
plans = st.builds(
    Plan, st.lists(batches, min_size=1, max_size=4), st.sampled_from(["return", "return", "throw"])
)
sessions = st.integers(0, 1)
picks = st.integers(0, 7)
patience = st.sampled_from([0, 0.005, 30])
# Cancelling from inside an event lands between two messages of the worker, as no timer would.
cancel_at_line = st.sampled_from([None, None, 1, 2])

actions = st.one_of(
    step("exec", sessions, plans, patience, st.none()),
    step("exec", sessions, plans, patience, cancel_at_line),
    step("wait", picks, patience, cancel_at_line),
    step("interrupt", picks),
    step("terminate", picks),
    step("cancel", picks),
    step("call", sessions, tools),
    step("release", picks),
    step("provide", st.sampled_from([None, "first", "second"])),
    step("kill", st.sampled_from(["workers", "workers", "one worker", "launcher"]), picks),
)
paces = st.sampled_from(["settle", "settle", "tick", "rush"])
steps = st.lists(st.tuples(actions, paces), min_size=15, max_size=40)
