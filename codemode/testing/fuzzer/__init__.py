"""Calls tools from real cells, alone and in sequences, and reports what breaks."""

from codemode._core.util.extras import needs_extra

with needs_extra("testing"):
    from codemode.testing.fuzzer._report import Finding, FuzzReport, FuzzUsageError, ToolReport
    from codemode.testing.fuzzer._run import check_tools, fuzz

__all__ = ["Finding", "FuzzReport", "FuzzUsageError", "ToolReport", "check_tools", "fuzz"]
