"""The path at which `SandboxError` was released."""

from codemode.sandbox.host.pool import SandboxError

__all__ = ["SandboxError"]
