"""Keeps one server connected, and its list of tools up to date."""

import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

import anyio
from anyio.abc import TaskStatus

from codemode import ToolError
from codemode._core.tools.values import is_small
from codemode._core.util.extras import needs_extra
from codemode._core.util.redaction import Redactor
from codemode._core.util.steps import in_steps
from codemode._core.util.tasks import log, unwrapped
from codemode.mcp import requests
from codemode.mcp.credentials import Credentials
from codemode.mcp.link import Link
from codemode.mcp.relay import Relay, Unanswered, current_relay
from codemode.mcp.remote import open_http, open_sse
from codemode.mcp.replies import as_data
from codemode.mcp.servers import Permission, Server, SseServer, StdioServer, permission_for
from codemode.mcp.stdio import open_stdio

with needs_extra("mcp"):
    import httpx2
    import mcp_types as types
    from mcp import Client
    from mcp.client.oauth import OAuthError
    from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
    from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

Definitions: TypeAlias = tuple[dict[str, Any], ...]
OnNotice: TypeAlias = Callable[["Connection", Any], Awaitable[None]]

T = TypeVar("T")
Way: TypeAlias = Literal["probe", "handshake", "sse"]
"""How to begin: by asking for the stateless protocol, by the handshake, or on the old transport."""

_STDIO_PROBE_SECONDS, _HTTP_PROBE_SECONDS = 1, 4
_MAY_BE_SSE = ("HTTP 400", "HTTP 404", "HTTP 405")
_BACK_OFF_SECONDS = (0, 0.5, 1, 2, 4, 8, 15, 30, 60)
_MAX_WAIT_SECONDS = 1  # How long a call waits for a back-off to end, or for a new list.
_RELIST_PAUSE_SECONDS = 0.05
_NOTICES = (
    types.ResourceListChangedNotification,
    types.ResourceUpdatedNotification,
    types.PromptListChangedNotification,
)
_UNREACHABLE = (httpx2.ConnectError, httpx2.ConnectTimeout)


class Connection:
    """`run` owns the SDK's client, which must be opened and closed by one task."""

    def __init__(
        self,
        name: str,
        server: Server,
        redactor: Redactor,
        on_change: Callable[[], None],
        on_notice: OnNotice | None,
    ) -> None:
        """`on_notice` comes from a gateway, which also takes the server's questions."""
        self.name, self.server = name, server
        self.definitions: Definitions | None = None
        """The latest list. It outlives the link, so that its tools can say what went wrong."""
        self.first_definitions: Definitions = ()
        self.instructions = ""
        self.capabilities: frozenset[str] = frozenset()
        self.error: str | None = None
        """Why it is down, in words that a model may read."""
        self.tried = anyio.Event()
        """Set when the first attempt has ended, either way."""
        self.subscriptions: set[str] = set()
        """The URIs whose changes a gateway's clients have asked to hear of."""
        self._redactor, self._on_change = redactor, on_change
        self._on_notice = on_notice
        self._credentials = Credentials(name, server, redactor)
        self._signed_in_at: int | None = None
        """As of the start of the latest attempt."""
        self._stderr = ""
        self._callers: list[Relay | None] = []
        self._link = Link(redactor.text)
        self._reported_link: Link | None = None
        self._client: Client | None = None
        self._way: Way = "sse" if isinstance(server, SseServer) else "probe"
        self._attempt = self.tried
        self._failures = 0
        self._retry_at = -math.inf
        self._stale = anyio.Event()
        self._relisted: anyio.Event | None = None

    @property
    def is_up(self) -> bool:
        return self._client is not None and not self._link.lost.is_set()

    @property
    def report(self) -> str | None:
        """`error`, with the end of the server's stderr."""
        return self.error and self.error + self._stderr

    def permission(self, tool: str) -> Permission:
        return permission_for(self.server, tool, self.name)

    async def run(self) -> None:
        login = self._credentials.login
        try:
            while True:
                self._signed_in_at = login.signed_in_at() if login else None
                await self._connect()
                with anyio.CancelScope(deadline=self._retry_at):
                    await (
                        login.signed_in_since(self._signed_in_at)
                        if login
                        else anyio.sleep_forever()
                    )
                    self._retry_at = -math.inf
        finally:
            self._client, self._retry_at = None, math.inf
            self.error, self._stderr = "it was closed.", ""
            self._attempt.set()

    async def _connect(self) -> None:
        """Serve until the link is lost. An old server gets a second try, in the way it knows."""
        if (link := await self._try(self._way)) is None:
            return
        if self._way == "probe" and isinstance(self.server, StdioServer):
            link = await self._try("handshake")
        elif self._way == "probe" and (link.http_error or "").startswith(_MAY_BE_SSE):
            second = await self._try("sse")
            # If both fail, the first has said more, unless the second wants a sign-in.
            link = second and (second if "HTTP 401" in second.explain() else link)
        elif not isinstance(self.server, SseServer):
            self._way = "probe"  # It may have been upgraded.
        if link:
            self._go_down(link, "it was lost")

    async def _try(self, way: Way) -> Link | None:
        """Give the link if it failed before the server had greeted us, which is not reported."""
        self._link = link = Link(self._redactor.text)
        seconds, has_greeted = self.server.startup_seconds, False
        try:
            with anyio.move_on_after(seconds) as startup:
                async with self._open(way, link) as streams:
                    try:
                        async with self._new_client(way, streams) as client:
                            has_greeted, self._way = True, way
                            await self._serve(client, link, startup)
                    except Exception as error:
                        link.lose(self._describe(error, link))
                    if has_greeted:
                        self._go_down(link, "it was lost")
                    startup.cancel()  # Only then does the SDK put a deadline on its shutdown.
        except Exception as error:
            link.lose(self._describe(error, link))
        if not has_greeted and link.lost.is_set():
            return link
        if not has_greeted and isinstance(self.server, StdioServer):  # The probe may have hung it.
            self._way = "handshake" if way == "probe" else "probe"
        self._go_down(link, f"it did not start within startup_seconds ({seconds:g})")
        return None

    def _open(self, way: Way, link: Link) -> Any:
        if isinstance(self.server, StdioServer):
            return open_stdio(self.server, link)
        return (open_sse if way == "sse" else open_http)(self.server, self._credentials, link)

    def _new_client(self, way: Way, streams: Any) -> Client:
        is_local = isinstance(self.server, StdioServer)
        patience = _STDIO_PROBE_SECONDS if is_local else _HTTP_PROBE_SECONDS
        return Client(
            nullcontext(streams),
            mode="auto" if way == "probe" else "legacy",
            message_handler=self._on_message,
            elicitation_callback=self._elicit if self._on_notice else None,
            middleware=[requests.Middleware(patience)],
            cache=None,
            validate_tool_results=False,  # By then the call has run: its result must not be lost.
        )

    async def _serve(self, client: Client, link: Link, startup: anyio.CancelScope) -> None:
        async with anyio.create_task_group() as tasks:
            await tasks.start(self._subscribe, client, link)
            self.definitions = await requests.list_tools(client, self.name)
            startup.deadline = math.inf
            self._go_up(client)
            tasks.start_soon(self._follow, client)
            tasks.start_soon(self._renew_subscriptions, client)
            await link.lost.wait()
            self._go_down(link, "it was lost")
            tasks.cancel_scope.cancel()

    def _go_up(self, client: Client) -> None:
        if not self.tried.is_set():
            self.first_definitions = self.definitions or ()
        self.instructions = (client.instructions or "").strip()
        self.capabilities = frozenset(as_data(client.server_capabilities))
        self._client, self.error = client, None
        self._end_attempt()

    def _go_down(self, link: Link, reason: str) -> None:
        link.lose(reason)
        if link is self._reported_link:
            return
        self._reported_link = link
        before, self.error, self._stderr = self.report, link.explain(), link.stderr_tail()
        if self.report != before:
            log.warning("MCP server %r is down: %s", self.name, self.report)
        was_up, self._client = self._client is not None, None
        delay = _BACK_OFF_SECONDS[min(self._failures + (not was_up), len(_BACK_OFF_SECONDS) - 1)]
        self._retry_at = anyio.current_time() + delay
        self._failures += 1
        self._release_callers()
        if not was_up or delay > _MAX_WAIT_SECONDS:
            self._end_attempt()

    def _end_attempt(self) -> None:
        self._on_change()
        self._attempt.set()
        self._attempt = anyio.Event()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._mark_stale()
        elif self._on_notice and isinstance(message, _NOTICES):
            await self._on_notice(self, message)

    async def _elicit(self, context: object, params: Any) -> types.ElicitResult | types.ErrorData:
        try:
            answer = await self._asker().elicit(await self.redacted(as_data(params)))
        except Unanswered as reason:
            return types.ErrorData(code=types.INVALID_REQUEST, message=str(reason))
        return types.ElicitResult.model_validate(answer)

    def _asker(self) -> Relay:
        """Find whose question this is, which stdio does not say. No other user must get it."""
        if (relay := current_relay.get()) and relay in self._callers:
            return relay
        owners = {relay and relay.owner for relay in self._callers}
        if len(owners) == 1 and (relay := self._callers[-1]):
            return relay
        raise Unanswered("The gateway cannot tell which user this question is for. Try again.")

    def _mark_stale(self) -> None:
        self._relisted = self._relisted or anyio.Event()
        self._stale.set()

    async def _subscribe(
        self, client: Client, link: Link, *, task_status: TaskStatus[None]
    ) -> None:
        """Ask to hear of changed tools, which the stateless protocol does not announce unasked."""
        tools = client.server_capabilities.tools
        is_first = True
        while tools and tools.list_changed:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    if is_first:
                        is_first = False
                        task_status.started()
                    else:
                        self._mark_stale()
                    async for _ in changes:
                        self._mark_stale()
            except (ListenNotSupportedError, SubscriptionLost, MCPError, OAuthError) as error:
                if is_first:
                    break
                if isinstance(error.__cause__, _UNREACHABLE):
                    link.lose(self._describe(error, link))
            await anyio.sleep(_MAX_WAIT_SECONDS)
        task_status.started()

    async def _renew_subscriptions(self, client: Client) -> None:
        """Subscribe again, and announce each resource, which may have changed in between."""
        for uri in list(self.subscriptions):
            with suppress(MCPError, OAuthError, ValueError):
                await requests.subscribe(uri, client)
            params = types.ResourceUpdatedNotificationParams(uri=uri)
            await self._on_message(types.ResourceUpdatedNotification(params=params))

    async def _follow(self, client: Client) -> None:
        while True:
            await self._stale.wait()
            self._stale = anyio.Event()
            try:
                with anyio.fail_after(self.server.startup_seconds):
                    self.definitions = await requests.list_tools(client, self.name)
            except (MCPError, OAuthError, TimeoutError, ValueError) as error:
                reason = self._redactor.text(self._describe(error, self._link))
                log.warning("MCP server %r keeps its old list of tools: %s", self.name, reason)
            self._on_change()
            if not self._stale.is_set():
                self._release_callers()
            await anyio.sleep(_RELIST_PAUSE_SECONDS)

    def _release_callers(self) -> None:
        if self._relisted:
            self._relisted.set()
            self._relisted = None

    async def ready(self) -> Client:
        """Wait for an attempt that is under way or about to be, or else say why it is down."""
        if not self.is_up and self._is_about_to_try():
            await self._attempt.wait()
        if self._client is None or not self.is_up:
            raise ToolError(
                f"The call was not made, and other servers' tools still work. "
                f"MCP server {self.name!r} is down: {self.error or self._link.explain()}"
            )
        return self._client

    def _is_about_to_try(self) -> bool:
        login = self._credentials.login
        if (
            login
            and self._retry_at < math.inf
            and login.signed_in_at() not in (self._signed_in_at, None)
        ):
            return True
        return self._retry_at - anyio.current_time() <= _MAX_WAIT_SECONDS

    async def call(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Give what `send` gives, or raise `ToolError`."""
        try:
            result = await self._call_once(send)
        except _SessionExpired:
            result = await self._call_once(send)
        self._failures = 0
        if self._relisted:  # The cell's next line may use a tool that this call added.
            with anyio.move_on_after(_MAX_WAIT_SECONDS):
                await self._relisted.wait()
        return result

    async def redacted(self, value: Any) -> Any:
        if self._redactor and not is_small(value):
            return await in_steps(partial(self._redactor.data, value))
        return self._redactor.data(value)

    async def _call_once(self, send: Callable[[Client], Awaitable[T]]) -> T:
        client = await self.ready()
        link, seconds = self._link, self.server.call_seconds
        self._callers.append(caller := current_relay.get())
        try:
            with anyio.move_on_after(seconds):
                return await send(client)
        except Exception as error:
            raise await self._failure(error, link) from None  # The cause may hold secrets.
        finally:
            self._callers.remove(caller)
        late = f"MCP server {self.name!r} did not answer within call_seconds ({seconds:g})."
        log.warning("%s%s", late, link.stderr_tail())
        raise ToolError(f"{late} The call was cancelled, but may have taken effect.")

    async def _failure(self, error: Exception, link: Link) -> ToolError:
        server, reason = (
            f"MCP server {self.name!r}",
            await self.redacted(self._describe(error, link)),
        )
        if isinstance(error, SessionNotFoundError):
            link.lose(reason)
            return _SessionExpired(f"The call was not made. {server} is down: {reason}.")
        if isinstance(error, OAuthError):
            return ToolError(f"The call was not made. {server} is not available: {reason}.")
        if isinstance(error.__cause__, _UNREACHABLE):
            link.lose(reason)  # The call may still have run: this can be a try at resuming it.
        if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
            status = link.http_error or "HTTP 400"  # For that one, the transport has checked.
            if "session" in reason.lower() and not status.startswith("HTTP 400"):
                link.lose(reason)
            if not link.http_error and error.code not in (
                types.CONNECTION_CLOSED,
                types.PARSE_ERROR,
            ):
                data = await self.redacted(error.error.data)
                return ToolError(f"{server} answered with an error: {reason}", data)
        return ToolError(
            f"{server} failed during the call, which may have taken effect: check before you "
            f"repeat it. The cause: {link.explain() if link.lost.is_set() else reason}"
        )

    def _describe(self, error: BaseException, link: Link) -> str:
        error = unwrapped(error)
        if isinstance(error, OAuthError):
            return self._credentials.explain(error)
        if isinstance(error, ConnectionClosedError) and error.__cause__:
            return f"{error} ({error.__cause__})" if str(error.__cause__) else str(error)
        if isinstance(error, OSError) and error.filename:
            return f"it could not be started ({error.strerror}: {str(error.filename)!r})"
        if isinstance(error, httpx2.HTTPStatusError) and link.http_error:
            return link.http_error
        reason = str(error) or type(error).__name__
        return f"{reason} ({link.http_error})" if link.http_error else reason


class _SessionExpired(ToolError):
    """The server has forgotten the session, so it ran nothing: the call is safe to send again."""
