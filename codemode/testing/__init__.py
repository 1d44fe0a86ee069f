"""Run cells from tests, and fuzz tool dispatch. The fuzzer needs the `testing` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from codemode.testing.assertions import assert_calls
from codemode.testing.fakes import Fake
from codemode.testing.gate import Gate
from codemode.testing.recordings import replay

if TYPE_CHECKING:
    from codemode.testing import strategies
    from codemode.testing.fuzzer import check_tools
    from codemode.testing.scripted import ScriptedModel

__all__ = ["Fake", "Gate", "ScriptedModel", "assert_calls", "check_tools", "replay", "strategies"]


def __getattr__(name: str) -> Any:
    """Import Hypothesis and the agent only for what needs them."""
    if name == "strategies":
        return import_module("codemode.testing.strategies")
    if name == "check_tools":
        return import_module("codemode.testing.fuzzer").check_tools
    if name == "ScriptedModel":
        return import_module("codemode.testing.scripted").ScriptedModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
