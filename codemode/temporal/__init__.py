"""Run cells on Temporal: each cell is a workflow, and each of its tool calls an activity."""

from codemode._core.util.extras import needs_extra

with needs_extra("temporal"):
    from codemode.temporal.plugin import CodeModePlugin
    from codemode.temporal.session import TemporalSession, exec_in_workflow

__all__ = ["CodeModePlugin", "TemporalSession", "exec_in_workflow"]
