"""The wire formats of model vendors, for `Session.specs` and `Session.respond`."""

from codemode.formats.anthropic import repair_anthropic_history
from codemode.formats.lineage import correlating_call_id
from codemode.formats.turn import Reply
from codemode.formats.vendors import Format, as_message

__all__ = ["Format", "Reply", "as_message", "correlating_call_id", "repair_anthropic_history"]
