"""Python functions behind guest/variables. Each takes and gives flat JSON text."""

import json
from functools import cached_property

from codemode._core.sandbox.source import Program, tests_for_tools
from codemode._core.sandbox.source.scopes import (
    Scopes,
    Unkeepable,
    is_assigned_first,
    maybe_declared,
)

METHODS = "maybe_declared", "is_assigned_first", "recipe", "restored"


class SourceReader:
    """What the guest cannot learn from the engine about the code of a cell that is compiled."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @cached_property
    def _scopes(self) -> Scopes:
        return Scopes(self._program.body)

    def maybe_declared(self) -> str:
        return json.dumps(maybe_declared(self._program.body))

    def is_assigned_first(self, request: str) -> bool:
        return is_assigned_first(self._program.body, *json.loads(request))

    def recipe(self, request: str) -> str:
        """`[text, line]` gives how to make that function again, or the fault that prevents it."""
        try:
            recipe = self._scopes.recipe(*json.loads(request))
        except Unkeepable as fault:
            return json.dumps({"fault": str(fault)})
        return json.dumps({**recipe._asdict(), "tests_for_tools": tests_for_tools(recipe.code)})

    def restored(self, request: str) -> None:
        """`[code]` has been run, and so may make functions of its own."""
        self._scopes.add(*json.loads(request))
