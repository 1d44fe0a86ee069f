"""Links a request to the call that it answers."""

from typing import Any

from codemode._core.formats.neutral import as_list, get

# The outputs that a client writes, and the fields that may name their call.
_LINKS = {
    "apply_patch_call_output": ("call_id",),
    "computer_call_output": ("call_id",),
    "custom_tool_call_output": ("call_id",),
    "function_call_output": ("call_id",),
    "local_shell_call_output": ("call_id", "id"),
    "mcp_approval_response": ("approval_request_id",),
    "shell_call_output": ("call_id",),
    "tool_result": ("tool_use_id",),
}
# These are the client's only if they say so.
_EITHER_SIDE = ("tool_search_output", "video_metadata_call_output", "video_read_call_output")


def correlating_call_id(items: Any) -> str | None:
    """Give the id of the call that a follow-up request answers, from its last item.

    `items` is the request's `input` or `messages`, in any of the formats. The result is `None` if
    the last item is a call, a message, or an output that the server wrote.
    """
    last = as_list(items)[-1:]
    if not last:
        return None
    item = last[0]
    if get(item, "role") == "user":
        results = [b for b in as_list(get(item, "content")) if get(b, "type") == "tool_result"]
        item = results[-1] if results else None
    kind = get(item, "type")
    if get(item, "role") == "tool":
        fields: tuple[str, ...] = ("tool_call_id",)
    elif kind in _EITHER_SIDE:
        fields = ("call_id",) if get(item, "execution") == "client" else ()
    else:
        fields = _LINKS.get(str(kind), ())
    links = (get(item, field) for field in fields)
    return next((link for link in links if link and isinstance(link, str)), None)
