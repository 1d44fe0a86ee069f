"""Rankers for `tool_search`, to give to `Runtime(search=...)`."""

from codemode._core.util.extras import needs_extra

with needs_extra("semantic"):
    from codemode.search.semantic import Semantic

__all__ = ["Semantic"]
