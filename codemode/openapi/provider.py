"""Offers the operations of a REST API to cells."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread
import httpx2

from codemode import Provider, Tool, ToolContext, ToolError
from codemode._core.catalog.patterns import ToolPatterns
from codemode._core.tools.tool import InvalidArguments
from codemode._core.tools.values import is_small, walk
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
from codemode.openapi.operations import METHODS, WITH_HEADERS, Operation, member
from codemode.openapi.paths import read_template
from codemode.openapi.responses import Reply, Turns
from codemode.openapi.schemas import Schemas
from codemode.openapi.servers import GIVE_BASE_URL, Servers, base_of, shown

MAX_OPERATIONS = 20_000
MAX_DESCRIBED = 100
"""Of a larger API, the description could only hold the first few names in the alphabet."""
SECONDS = 120

_MAX_NAME, _MAX_ID = 40, 200
_NO_SERVER = f"names no usable server. {GIVE_BASE_URL}"
_MASK = "[redacted]"


class _Entry(NamedTuple):
    method: str
    path: str
    spec: Mapping[str, Any]

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"


class _Fetched(NamedTuple):
    home: httpx2.URL
    address: httpx2.URL
    """Where redirects led."""
    data: bytes


class _OperationTool(Tool):
    operation: Operation
    paths: Mapping[str, list[str]]

    def _check_arguments(self, arguments: Any, ctx: ToolContext) -> None:
        encode(self.operation, arguments, self.paths)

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
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._turns = WeakValueDictionary[str, Turns]()
        self._has_masked = False
        self.name = name
        self.skipped: dict[str, str] = {}
        """Why an operation is no tool, by its id, or else by its route. Filled in at the start."""

    async def start(self) -> None:
        """Read the document, the first time. Raises `OpenAPIError` if it cannot be used."""
        self._client = self._given_client or await anyio.to_thread.run_sync(new_client)
        try:
            if self._tools is None:
                is_url = isinstance(self._spec, str) and re.match("(?i)https?://", self._spec)
                fetched = await self._fetch(self._client, str(self._spec)) if is_url else None
                self._tools = await in_steps(partial(self._load, fetched))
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

    async def _fetch(self, client: httpx2.AsyncClient, address: str) -> _Fetched:
        """Fetch the document. Fixed credentials go along only to the API's own origin."""
        try:
            url = httpx2.URL(address)
        except httpx2.InvalidURL as error:
            raise OpenAPIError(f"The URL of the document is not valid: {error}.") from None
        source, credentials = shown(url), None
        if self._base_url and self._base_url.origin == url.origin:
            credentials = Credentials(self._fixed_headers)
        caller = Caller(client, source, ToolError, max_bytes=MAX_BYTES)
        message = Message(headers={"accept": "application/json, application/yaml, */*"})
        try:
            with anyio.fail_after(SECONDS):
                response, data = await Exchange(caller, credentials).send("GET", url, message)
            if not response.is_success:
                raise await Reply(caller, response, data, {}).failure()
            return _Fetched(url, response.url, data)
        except TimeoutError:
            raise OpenAPIError(f"{source} did not answer within {SECONDS} s.") from None
        except ToolError as error:
            raise OpenAPIError(f"Cannot fetch the document: {error}") from None

    def _load(self, fetched: _Fetched | None) -> tuple[Tool, ...]:
        if fetched:
            source = shown(fetched.address)
            document = Document(parse(source, fetched.data), source)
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

    def _make_tools(self, document: Document, fetched: _Fetched | None) -> Iterator[Tool]:
        schemas, security = Schemas(document), Security(document)
        security.check(self._auth)
        entries = list(self._entries(document))
        if not entries and not self.skipped:
            raise OpenAPIError("it has no operations under `paths`")
        hosts_own = security.places | {("header", name) for name in self._fixed_headers}
        is_secured = bool(document.root.get("security")) or any(
            e.spec.get("security") for e in entries
        )
        offered = self._offered(entries)
        home, address, _ = fetched or (None, None, None)
        servers = None if self._base_url else Servers(document, home, address)
        lacks_server = False
        for entry, name in offered:
            step()
            try:
                operation = Operation(
                    *entry,
                    document,
                    schemas,
                    hosts_own=hosts_own,
                    headers_are_optional=callable(self._headers),
                )
                choices = security.choices(entry.spec, operation.places, is_used=is_secured)
                base = servers.of(entry.spec) if servers else self._base_url
            except OpenAPIError as error:
                self._skip(entry.route, error, entry.spec.get("operationId"))
                continue
            lacks_server |= base is None
            if isinstance(self._auth, str) and not callable(self._headers):
                security.chosen(choices, self._auth, self._fixed_headers)  # It may have to ask.
            call = partial(self._call, operation, base, security, choices)
            given = self._patterns.options(name, entry.route)
            is_safe = operation.is_safe and given.get("read_only", True)
            options: dict[str, Any] = {
                "output_schema": operation.output_schema,
                "deferred": len(offered) > MAX_DESCRIBED,
                "timeout": SECONDS,
                "concurrency": "parallel" if is_safe else "cell",
                "idempotent": is_safe,
                "destructive": not is_safe,
                "approval": bool(self._approve_writes) and not is_safe,
            }
            options |= given
            # An override may say that a GET has effects after all.
            is_read = is_safe and options["idempotent"] and not options["destructive"]
            options.setdefault("read_only", is_read)
            description, schema = operation.description, operation.input_schema
            tool = _OperationTool(name, description, schema, call, **options)
            tool.operation, tool.paths = operation, self._paths
            yield tool
        if lacks_server:
            log.warning("%s %s.", document.source, _NO_SERVER)

    def _offered(self, entries: list[_Entry]) -> list[tuple[_Entry, str]]:
        """Pick the entries that pass the patterns, each with its full name."""
        names = [f"{self.name}__{own}" if self.name else own for own in _names(entries)]
        if unused := self._patterns.unused(*names, *(entry.route for entry in entries)):
            log.warning("In OpenAPIProvider's options, no operation matches %s.", unused)
        named = zip(entries, names, strict=True)
        return [(entry, name) for entry, name in named if self._patterns.offers(name, entry.route)]

    def _skip(self, route: str, error: OpenAPIError, operation_id: object = None) -> None:
        key = str(operation_id or route)
        self.skipped[route if key in self.skipped else key] = f"{route}: {error}"

    def _entries(self, document: Document) -> Iterator[_Entry]:
        paths = {**member(document.root, "paths"), **member(document.root, "x-ms-paths")}
        count = 0
        self._paths.clear()
        self.skipped.clear()
        for path, listed in paths.items():
            if (path := str(path)).startswith("x-"):
                continue
            try:
                item = document.resolved(listed or {}, "the path")
            except OpenAPIError as error:
                self._skip(path, error)
                continue
            template = read_template(path, re.findall(r"\w+", path)).path
            for method in (str(key) for key in item if str(key).lower() in METHODS):
                if (count := count + 1) > MAX_OPERATIONS:
                    raise OpenAPIError(f"it has over {MAX_OPERATIONS:,} operations")
                route = f"{method.upper()} {path}"
                self._paths[method.upper()].append(template)
                try:
                    spec = document.resolved(item[method], "the operation")
                except OpenAPIError as error:
                    self._skip(route, error)
                    continue
                shared = {"servers": item.get("servers"), "path_parameters": item.get("parameters")}
                yield _Entry(method.upper(), path, {**shared, **spec})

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
        client, write = self._client, partial(encode, operation, arguments, self._paths)
        message = write() if is_small(arguments) else await in_steps(write)
        auth, headers = await for_call(self._auth, ctx), await for_call(self._headers, ctx)
        try:
            credentials = security.credentials(choices, auth, headers)
        except OpenAPIError as error:
            raise ToolError(f"{label} was not sent: {error}.") from None
        # A resumed call may have read the mask in another process.
        may_have_mask = self._has_masked or (ctx.resumed and bool(auth or headers))
        if may_have_mask and not operation.is_safe and any(map(_has_mask, walk(arguments))):
            raise InvalidArguments(
                f"{_MASK} stands for a secret in an earlier result, and would overwrite it. "
                "Leave that field out"
            )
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
                url = httpx2.URL(str(base).rstrip("/") + message.path)
                answer = await Exchange(caller, credentials).send(operation.method, url, message)
            except httpx2.InvalidURL:
                raise caller.error("was not sent: its URL is too long or not valid") from None
            reply = Reply(caller, *answer, operation.expected(arguments))
            try:
                return await reply.result(turns, with_headers=arguments.get(WITH_HEADERS) is True)
            finally:  # An error's data is masked too, as when a conflict gives the current record.
                self._has_masked |= caller.redactor.is_mask_in(_MASK)


def _has_mask(value: Any) -> bool:
    if isinstance(value, bytes):
        return _MASK.encode() in value
    return isinstance(value, str) and _MASK in value


def _names(entries: Sequence[_Entry]) -> Iterator[str]:
    """Name the operations. An id that is the first of its spelling is kept, and others make way."""
    ids = [str(entry.spec.get("operationId") or "").strip()[:_MAX_ID] for entry in entries]
    reserved, taken, counts = set(ids), set(), defaultdict[str, int](lambda: 1)
    for entry, own in zip(entries, ids, strict=True):
        words = re.findall(r"[^\W_]+", entry.path.replace("{", "by ").replace("}", " "))
        name = stem = own or "_".join([entry.method.lower(), *words])[:_MAX_ID]
        while name in taken or (name != own and name in reserved):
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        yield name
