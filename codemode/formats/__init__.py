"""The wire formats of model vendors, for `Session.specs` and `Session.respond`."""

from codemode.formats.lineage import correlating_call_id
from codemode.formats.turn import Reply
from codemode.formats.vendors import Format

__all__ = ["Format", "Reply", "correlating_call_id"]
