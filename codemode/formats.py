"""The wire formats of model vendors, for `Session.specs` and `Session.respond`."""

from codemode._core.formats.anthropic import repair_anthropic_history
from codemode._core.formats.lineage import correlating_call_id
from codemode._core.formats.turn import Reply
from codemode._core.formats.vendors import Format, as_message

__all__ = ["Format", "Reply", "as_message", "correlating_call_id", "repair_anthropic_history"]
