"""What cells and direct calls did, kept for the host to look at later."""

from codemode.history.page import to_html
from codemode.history.record import CallRecord, Record, RecordStatus, Run
from codemode.history.stored import History
from codemode.tools.call import DecisionRecord

__all__ = ["CallRecord", "DecisionRecord", "History", "Record", "RecordStatus", "Run", "to_html"]
