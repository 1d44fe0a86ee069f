"""What cells and direct calls did, kept for the host to look at later."""

from codemode._core.history.page import to_html
from codemode._core.history.record import CallRecord, Record, RecordStatus, Run
from codemode._core.history.stored import History
from codemode._core.tools.call import DecisionRecord

__all__ = ["CallRecord", "DecisionRecord", "History", "Record", "RecordStatus", "Run", "to_html"]
