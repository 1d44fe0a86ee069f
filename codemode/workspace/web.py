"""`web__run`: search and read the web, through a service."""

from typing import TYPE_CHECKING, Any

from codemode import Tool, ToolContext
from codemode._core.tools.tool import InvalidArguments
from codemode.workspace.endpoint import Endpoint

if TYPE_CHECKING:
    from codemode._core.util.caller import Caller

SECONDS = 45
MAX_REPLY_BYTES = 1 << 20
MAX_OUTPUT_TOKENS = 10_000
MAX_SEARCHES = 4
MAX_ENTRIES = 10

_DESCRIPTION = (
    "Search the web and read pages, or look up prices, weather, sports and the time. Give at least "
    "one list. A `ref_id` is a URL or an id from an earlier result, and `recency` is in days. Four "
    "searches need a `response_length` of medium or long."
)
# How the service is thought to begin a failure that it reports as output. None has been verified.
_FAILURES = ("Error parsing function call", "Found no tool response", "Internal Error (")

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}


def _entries(required: dict[str, Any], most: int = MAX_ENTRIES, **optional: Any) -> dict[str, Any]:
    entry = {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }
    return {"type": "array", "items": entry, "maxItems": most}


_FILTERS: dict[str, Any] = {"recency": _NUMBER, "domains": {"type": "array", "items": _TEXT}}
_COMMANDS = {
    "search_query": _entries({"q": _TEXT}, MAX_SEARCHES, **_FILTERS),
    "image_query": _entries({"q": _TEXT}, **_FILTERS),
    "open": _entries({"ref_id": _TEXT}, lineno=_NUMBER),
    "click": _entries({"ref_id": _TEXT, "id": _NUMBER}),
    "find": _entries({"ref_id": _TEXT, "pattern": _TEXT}),
    "finance": _entries({"ticker": _TEXT, "type": _TEXT}, market=_TEXT),
    "weather": _entries({"location": _TEXT}, start=_TEXT, duration=_NUMBER),
    "time": _entries({"utc_offset": _TEXT}),
    "sports": _entries(
        {"fn": _TEXT, "league": _TEXT},
        team=_TEXT,
        opponent=_TEXT,
        date_from=_TEXT,
        date_to=_TEXT,
        num_games=_NUMBER,
        locale=_TEXT,
    ),
}
_ARGUMENTS = {
    "type": "object",
    "properties": {**_COMMANDS, "response_length": {"enum": ["short", "medium", "long"]}},
    "additionalProperties": False,
}


def web_tool(endpoint: Endpoint) -> Tool:
    from codemode.workspace.http import Service  # It needs an extra.

    service = Service(
        name="web",
        endpoint=endpoint,
        seconds=SECONDS,
        max_bytes=MAX_REPLY_BYTES,
        is_repeatable=True,
    )

    async def ask(commands: dict[str, Any], session_id: str) -> str:
        body = {
            "id": session_id,
            **({"model": endpoint.model} if endpoint.model else {}),
            "commands": commands,
            "settings": {"allowed_callers": ["direct"], "external_web_access": True},
            "max_output_tokens": MAX_OUTPUT_TOKENS,
        }
        return await service.post("/alpha/search", body, _output)

    async def run(arguments: dict[str, Any], ctx: ToolContext) -> str:
        return "\n".join([await ask(commands, ctx.session_id) for commands in _requests(arguments)])

    return Tool(
        "web__run",
        _DESCRIPTION,
        _ARGUMENTS,
        run,
        output_schema=_TEXT,
        concurrency="parallel",
        destructive=True,  # It costs money.
    )


def _output(reply: dict[str, Any], caller: "Caller") -> str:
    if not isinstance(reply.get("output"), str):
        raise caller.error("answered HTTP 200, but with no `output` text", {"status": 200})
    output = caller.redactor.text(reply["output"])
    if output.lstrip().startswith(_FAILURES):
        data = {"status": 200, "output": output}  # The message is cut, and good results may follow.
        raise caller.error(f"answered HTTP 200, but with an error: {output}", data)
    return output


def _requests(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a call into requests, since the service takes one sports entry in each."""
    lists = {name: arguments[name] for name in _COMMANDS if arguments.get(name)}
    length = {name: value for name, value in arguments.items() if name not in _COMMANDS}
    if not lists:
        raise InvalidArguments('give at least one entry, as in {search_query: [{q: "..."}]}')
    is_short = arguments.get("response_length", "short") == "short"
    if is_short and len(lists.get("search_query", ())) == MAX_SEARCHES:
        raise InvalidArguments('four searches need a response_length of "medium" or "long"')
    sports = [{"sports": [entry | {"tool": "sports"}]} for entry in lists.pop("sports", ())]
    first, *rest = sports or [{}]
    return [commands | length for commands in (lists | first, *rest)]
