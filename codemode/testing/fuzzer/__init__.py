"""Calls tools with generated arguments, through real cells, and reports what breaks."""

from codemode._core.util.extras import needs_extra

with needs_extra("testing"):
    from codemode.testing.fuzzer._report import Finding, FuzzReport, ToolReport
    from codemode.testing.fuzzer._run import FuzzUsageError, check_tools, fuzz

__all__ = ["Finding", "FuzzReport", "FuzzUsageError", "ToolReport", "check_tools", "fuzz"]
