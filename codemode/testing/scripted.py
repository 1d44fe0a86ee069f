"""A model that plays a script, for testing agents."""

import json
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

from codemode.agent import Request, Response
from codemode.agent.model import Discovery, Item, OnText, function_call, message

Part: TypeAlias = str | tuple[str, Any]
Step: TypeAlias = Part | list[Part] | Exception | Callable[[Request], "Step"]


class ScriptedModel:
    """Each step answers one request, and `requests` records them.

    A step is a message, a call `(name, input)`, a list of those, an exception to raise, or a
    function of the request that gives a step. As a vendor's search would, it loads any of the
    request's `deferred_tools` that a step calls.

    Args:
        discovery: Its default. It can do both.
        summary: What a compaction gives, using no step. With `None`, a step gives the summary.
    """

    def __init__(
        self,
        steps: Iterable[Step],
        *,
        discovery: Discovery = "rebuild",
        summary: str | None = "[The conversation so far, in short.]",
    ) -> None:
        if isinstance(steps, str):
            raise TypeError(f"steps is a list, as in [{steps!r}].")
        self.steps = list(steps)
        """Those not yet played."""
        self.requests: list[Request] = []
        self.discoveries: Sequence[Discovery] = (
            ("native", "rebuild") if discovery == "native" else ("rebuild", "native")
        )
        self._summary = summary
        self._calls = 0

    async def respond(self, request: Request, on_text: OnText) -> Response:
        self.requests.append(deepcopy(request))
        if not self.steps:
            raise AssertionError(f"The script has no step for request {len(self.requests)}.")
        step = self.steps.pop(0)
        while callable(step):
            step = step(request)
        if isinstance(step, Exception):
            raise step
        items = []
        for part in step if isinstance(step, list) else [step]:
            if isinstance(part, str):
                await on_text(part)
                items.append(message("assistant", part))
            else:
                items.append(self._call(*part))
        called = {item.get("name") for item in items}
        loaded = [spec.name for spec in request.deferred_tools if spec.name in called]
        return Response(items=items, loaded_tools=loaded)

    async def compact(self, request: Request) -> Response | None:
        return None if self._summary is None else Response(items=[message("user", self._summary)])

    def _call(self, name: str, input: Any) -> Item:
        self._calls += 1
        id = f"call_{self._calls}"
        if isinstance(input, str):
            return {"type": "custom_tool_call", "call_id": id, "name": name, "input": input}
        return function_call(id, name, json.dumps(input))
