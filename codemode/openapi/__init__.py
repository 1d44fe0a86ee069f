"""The operations of a REST API as tools. It needs the `openapi` extra."""

from codemode._core.util.extras import needs_extra

with needs_extra("openapi"):
    from codemode.openapi.document import OpenAPIError
    from codemode.openapi.provider import OpenAPIProvider

__all__ = ["OpenAPIError", "OpenAPIProvider"]
