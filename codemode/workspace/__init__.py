"""Standard tools for coding agents."""

from codemode.workspace.endpoint import Endpoint
from codemode.workspace.workspace import Workspace

__all__ = ["Endpoint", "Workspace"]
