"""Offers the operations of a REST API to cells."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread
import httpx2

from codemode import Provider, Tool, ToolContext, ToolError
from codemode._core.catalog.patterns import ToolPatterns
from codemode._core.tools.values import is_small
from codemode._core.util.caller import Caller, new_client
from codemode._core.util.steps import in_steps, step
from codemode._core.util.tasks import log
from codemode.openapi.credentials import (
    Auth,
    Credentials,
    ForEachCall,
    Security,
    check_auth,
    checked_headers,
    for_call,
)
from codemode.openapi.document import MAX_BYTES, Document, OpenAPIError, parse
from codemode.openapi.encoding import Message, encode
from codemode.openapi.exchange import Exchange
from codemode.openapi.operations import WITH_HEADERS, Operation
from codemode.openapi.responses import Reply, Turns
from codemode.openapi.routes import Route, Routes
from codemode.openapi.schemas import Schemas
from codemode.openapi.servers import GIVE_BASE_URL, Servers, base_of, shown

SECONDS = 120

_MAX_NAME = 40
_NO_SERVER = f"names no usable server. {GIVE_BASE_URL}"


class _OperationTool(Tool):
    operation: Operation

    def _check_arguments(self, arguments: Any, ctx: ToolContext) -> None:
        encode(self.operation, arguments)

    def _gives_declared(self, arguments: Any) -> bool:
        expected = self.operation.expected
        return not arguments.get(WITH_HEADERS) and expected(arguments) == expected({})


class OpenAPIProvider(Provider):
    """The operations of an OpenAPI 3 or Swagger 2.0 document, each `<name>__<operationId>`.

    Args:
        spec: A path, a URL or a mapping. It is read when the provider starts.
        base_url: Where every request goes, in place of the document's servers and their paths.
            Give it for a document that you do not trust.
        headers: Sent with every request. It may be a function of `ToolContext`, sync or async.
        auth: A key, a `(user, password)` pair, a dict of those by the name of a security scheme,
            or an `httpx2.Auth`. It may be a function too.
        client: Your own, for certificates, proxies or an app in this process. Its base URL,
            headers, parameters and auth are used, but not its cookies. You close it.
        include: Patterns of the full names or routes to offer, like `shop__get*` or `GET /pets*`.
        exclude: Patterns of those to leave out.
        overrides: For each such pattern, keyword options of `Tool`. Later ones win.
        approve_writes: Every operation that is not a read needs approval.
        max_response_bytes: The most that a response may hold, after decompression.
    """

    _may_be_mcp = False

    def __init__(
        self,
        spec: str | os.PathLike[str] | Mapping[str, Any],
        *,
        name: str | None = None,
        base_url: str | None = None,
        headers: ForEachCall[Mapping[str, str] | None] = None,
        auth: ForEachCall[Auth] = None,
        client: httpx2.AsyncClient | None = None,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        approve_writes: bool = False,
        max_response_bytes: int = 16 << 20,
    ) -> None:
        if not isinstance(spec, str | os.PathLike | Mapping) or (
            isinstance(spec, str) and "\n" in spec
        ):
            raise TypeError("spec is a path, a URL or a dict. Parse a document's text first.")
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME):
            raise ValueError(f"An API's name has 1 to {_MAX_NAME} characters, not {name!r}.")
        if not isinstance(client, httpx2.AsyncClient | None):
            raise TypeError(f"client is an httpx2.AsyncClient, not {type(client)}.")
        if not (isinstance(max_response_bytes, int) and max_response_bytes > 0):
            raise ValueError("max_response_bytes is a whole number above 0.")
        if base_url is None and client:
            base_url = str(client.base_url) or None
        self._base_url = None if base_url is None else base_of(str(base_url))
        if base_url is not None and not self._base_url:
            raise ValueError(
                "The base URL is like https://example.com/v1: http or https and a host, with no "
                "user, password or query. Credentials go in auth or headers."
            )
        self._headers: ForEachCall[Mapping[str, str] | None]
        self._fixed_headers = {} if callable(headers) else checked_headers(headers)
        self._headers = headers if callable(headers) else self._fixed_headers
        self._auth = auth
        check_auth(None if callable(auth) else auth)
        self._patterns = ToolPatterns(include, exclude, overrides)
        self._approval_rules = self._patterns.approval_rules
        self._spec, self._approve_writes, self._limit = spec, approve_writes, max_response_bytes
        self._given_client = self._client = client
        self._tools: tuple[Tool, ...] | None = None
        self._turns = WeakValueDictionary[str, Turns]()
        self._used_mask = ""
        self.name = name
        self.skipped: dict[str, str] = {}
        """Why an operation is no tool, by its id, or else by its route. Filled in at the start."""

    async def start(self) -> None:
        """Read the document, the first time. Raises `OpenAPIError` if it cannot be used."""
        self._client = self._given_client or await anyio.to_thread.run_sync(new_client)
        try:
            if self._tools is None:
                is_url = isinstance(self._spec, str) and re.match("(?i)https?://", self._spec)
                fetched = await self._fetch(self._client) if is_url else (None, b"")
                self._tools = await in_steps(partial(self._load, *fetched))
        except BaseException:
            await self.aclose()
            raise

    def described_tools(self) -> Sequence[Tool]:
        return self._tools or ()

    def _may_supply(self, name: str) -> bool:
        return False  # Its document is read once.

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client and client is not self._given_client:
            with anyio.CancelScope(shield=True):
                await client.aclose()

    async def _fetch(self, client: httpx2.AsyncClient) -> tuple[httpx2.Response, bytes]:
        """Fetch the document. Fixed credentials go along only to the API's own origin."""
        try:
            url = httpx2.URL(str(self._spec))
        except httpx2.InvalidURL as error:
            raise OpenAPIError(f"The URL of the document is not valid: {error}.") from None
        source, credentials = shown(url), None
        if self._base_url and self._base_url.origin == url.origin:
            credentials = Credentials(self._fixed_headers)
        caller = Caller(client, source, ToolError, max_bytes=MAX_BYTES)
        message = Message(headers={"accept": "application/json, application/yaml, */*"})
        try:
            with anyio.fail_after(SECONDS):
                response, data = await Exchange(caller, url, credentials).send(message)
            if not response.is_success:
                raise await Reply(caller, response, data, {}).failure()
            return response, data
        except TimeoutError:
            raise OpenAPIError(f"{source} did not answer within {SECONDS} s.") from None
        except ToolError as error:
            raise OpenAPIError(f"Cannot fetch the document: {error}") from None

    def _load(self, fetched: httpx2.Response | None, data: bytes) -> tuple[Tool, ...]:
        if fetched:
            document = Document(parse(source := shown(fetched.url), data), source)
        elif isinstance(self._spec, Mapping):
            document = Document(self._spec, "The document")
        else:
            document = Document.read(Path(self._spec).expanduser())
        try:
            tools = tuple(self._make_tools(document, fetched))
        except OpenAPIError as error:
            raise OpenAPIError(f"{document.source}: {error}.") from None
        if self.skipped:
            count, first = len(self.skipped), next(iter(self.skipped.values()))
            log.warning(
                "%s: skipped %d of its operations, such as %r.", document.source, count, first
            )
        return tools

    def _make_tools(self, document: Document, fetched: httpx2.Response | None) -> Iterator[Tool]:
        routes = Routes(document)
        schemas, security = Schemas(document), Security(document, routes)
        security.check(self._auth)
        servers = None if self._base_url else Servers(document, fetched)
        read = partial(
            Operation,
            schemas=schemas,
            templates=routes.templates,
            hosts_own=security.places | {("header", name) for name in self._fixed_headers},
            headers_are_optional=callable(self._headers),
        )
        self.skipped, lacks_server = routes.skipped, False
        for route, name in self._offered(routes):
            step()
            try:
                operation = read(route)
                choices = security.choices(route.spec, operation.places)
                base = servers.of(route.spec) if servers else self._base_url
            except OpenAPIError as error:
                routes.skip(str(route), error, route.spec.get("operationId"))
                continue
            lacks_server |= base is None
            if isinstance(self._auth, str) and not callable(self._headers):
                security.chosen(choices, self._auth, self._fixed_headers)  # It may have to ask.
            call = partial(self._call, operation, base, security, choices)
            options = self._options(operation, self._patterns.options(name, str(route)))
            tool = _OperationTool(name, operation.description, operation.schema, call, **options)
            operation.is_safe &= tool.read_only  # Or a retry could double its effect.
            tool.operation, tool._mask = operation, lambda: self._used_mask
            yield tool
        if lacks_server:
            log.warning("%s %s.", document.source, _NO_SERVER)

    def _offered(self, routes: Routes) -> list[tuple[Route, str]]:
        """Pick the routes that pass the patterns, each with its full name."""
        names = [f"{self.name}__{own}" if self.name else own for own in routes.names()]
        if unused := self._patterns.unused(*names, *map(str, routes)):
            log.warning("In OpenAPIProvider's options, no operation matches %s.", unused)
        named = zip(routes, names, strict=True)
        return [(route, name) for route, name in named if self._patterns.offers(name, str(route))]

    def _options(self, operation: Operation, overrides: Mapping[str, Any]) -> dict[str, Any]:
        is_safe = operation.is_safe and overrides.get("read_only", True)
        options: dict[str, Any] = {
            "output_schema": operation.results.schema,
            "timeout": SECONDS,
            "concurrency": "parallel" if is_safe else "cell",
            "idempotent": is_safe,
            "destructive": not is_safe,
            "approval": bool(self._approve_writes) and not is_safe,
            **overrides,
        }
        # An override may say that a GET has effects after all.
        is_read = is_safe and options["idempotent"] and not options["destructive"]
        return {"read_only": is_read} | options

    async def _call(
        self,
        operation: Operation,
        base: httpx2.URL | None,
        security: Security,
        choices: list[list[str]] | None,
        arguments: dict[str, Any],
        ctx: ToolContext,
    ) -> Any:
        label = f"{operation.method} {operation.path}"
        if base is None or self._client is None:
            why = f"its document {_NO_SERVER}" if self._client else "its provider is closed"
            raise ToolError(f"{label} was not sent: {why}.")
        client, write = self._client, partial(encode, operation, arguments)
        message = write() if is_small(arguments) else await in_steps(write)
        auth, headers = await for_call(self._auth, ctx), await for_call(self._headers, ctx)
        try:
            credentials = security.credentials(choices, auth, headers)
        except OpenAPIError as error:
            raise ToolError(f"{label} was not sent: {error}.") from None
        turns = self._turns.get(ctx.session_id) or self._turns.setdefault(ctx.session_id, Turns())
        async with AsyncExitStack() as call:
            caller = Caller(
                client,
                label,
                ToolError,
                max_bytes=self._limit,
                secrets=credentials.secrets,
                on_large=partial(turns.take, call),
            )
            try:
                answer = await Exchange(caller, base, credentials).send(message, operation)
            except httpx2.InvalidURL:
                raise caller.error("was not sent: its URL is too long or not valid") from None
            reply = Reply(caller, *answer, operation.expected(arguments))
            try:
                return await reply.result(turns, with_headers=arguments.get(WITH_HEADERS) is True)
            finally:  # An error's data is masked too, as when a conflict gives the current record.
                self._used_mask = self._used_mask or caller.redactor.used_mask()
