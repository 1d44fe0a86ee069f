"""The gateway's answers to requests for resources and prompts, and its notices of their changes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import anyio
from pydantic import BaseModel, ValidationError

from codemode import AudioBlock, ImageBlock, TextBlock
from codemode._core.formats.media import AUDIO_TYPES, COMMON_MEDIA, IMAGE_TYPES, MediaRules
from codemode._core.util.extras import needs_extra
from codemode.mcp.connection import Connection
from codemode.mcp.gateway.gateway import Gateway
from codemode.mcp.gateway.passthrough import PROMPTS, RESOURCES, TEMPLATES, Kind
from codemode.mcp.replies import as_data
from codemode.mcp.requests import Data, read_resource, result_of, subscribe

with needs_extra("mcp"):
    from mcp import Client, MCPError, types
    from mcp.server import ServerRequestContext
    from mcp.server.session import ServerSession
    from mcp_types.version import MODERN_PROTOCOL_VERSIONS

Model = TypeVar("Model", bound=BaseModel)
Context = ServerRequestContext[Any, Any]

_MAX_LISTENERS = _MAX_SUBSCRIPTIONS = 1000
_WITH_AUDIO = replace(COMMON_MEDIA, types=(*IMAGE_TYPES, *AUDIO_TYPES))


def is_stateless(ctx: Context) -> bool:
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS


def media_of(ctx: Context) -> MediaRules:
    return COMMON_MEDIA if ctx.protocol_version == "2024-11-05" else _WITH_AUDIO


@dataclass(slots=True)
class _Listener:
    session: ServerSession
    uris: set[str] = field(default_factory=set)

    def notices_for(self, notice: Any, prefix: str) -> list[Any]:
        """An update goes only to a subscriber, who may know the URI with its server's prefix."""
        if not isinstance(notice, types.ResourceUpdatedNotification):
            return [notice]
        uris = self.uris & {notice.params.uri, prefix + notice.params.uri}
        renamed = (notice.params.model_copy(update={"uri": uri}) for uri in uris)
        return [notice.model_copy(update={"params": params}) for params in renamed]


class Resources:
    def __init__(self, gateway: Gateway, client_of: Callable[[Context], str | None]) -> None:
        self._gateway, self._servers, self._client_of = gateway, gateway.passthrough, client_of
        self._listeners: dict[str, _Listener] = {}
        """The clients with a session that have asked for any of this, the latest last."""

    def handlers(self) -> dict[str, Any]:
        """As the SDK's server takes them."""
        return {
            "on_list_resources": partial(self._list, RESOURCES, types.ListResourcesResult),
            "on_list_resource_templates": partial(
                self._list, TEMPLATES, types.ListResourceTemplatesResult
            ),
            "on_list_prompts": partial(self._list, PROMPTS, types.ListPromptsResult),
            "on_read_resource": self._read,
            "on_get_prompt": self._get_prompt,
            "on_completion": self._complete,
            "on_subscribe_resource": self._subscribe,
            "on_unsubscribe_resource": self._unsubscribe,
        }

    async def announce(self, connection: Connection, notice: Any) -> None:
        kind = PROMPTS if isinstance(notice, types.PromptListChangedNotification) else RESOURCES
        if not self._servers.offers(connection, kind):
            return
        for listener in [*self._listeners.values()]:
            for each in listener.notices_for(notice, RESOURCES.prefix(connection.name)):
                with anyio.move_on_after(1):
                    await listener.session.send_notification(each)

    async def _begin(self, ctx: Context) -> _Listener:
        if not await self._gateway.ready():
            raise MCPError(types.INTERNAL_ERROR, "Servers are still starting. Try again.")
        listener = _Listener(ctx.session)
        if (key := self._client_of(ctx)) and not is_stateless(ctx):
            listener = self._listeners[key] = self._listeners.pop(key, listener)
            if len(self._listeners) > _MAX_LISTENERS:
                del self._listeners[next(iter(self._listeners))]
        return listener

    async def _list(self, kind: Kind, result: type[Model], ctx: Context, _: object) -> Model:
        await self._begin(ctx)
        items = []
        for item in await self._servers.items(kind):
            with suppress(ValidationError):  # The client would refuse the whole list for it.
                items += as_data(result.model_validate({kind.items: [item]}))[kind.items]
        return result.model_validate({kind.items: items})

    async def _read(
        self, ctx: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        await self._begin(ctx)
        found = await self._servers.ask(RESOURCES, params.uri, read_resource)
        result = _parsed(types.ReadResourceResult, found, "contents")
        result.contents = [_checked_contents(media_of(ctx), each) for each in result.contents]
        return result

    async def _get_prompt(
        self, ctx: Context, params: types.GetPromptRequestParams
    ) -> types.GetPromptResult:
        async def send(name: str, client: Client) -> Data:
            return await result_of(client.get_prompt(name, params.arguments))

        await self._begin(ctx)
        found = await self._servers.ask(PROMPTS, params.name, send)
        result = _parsed(types.GetPromptResult, found, "description", "messages")
        for message in result.messages:
            message.content = _checked_block(media_of(ctx), message.content)
        return result

    async def _complete(
        self, ctx: Context, params: types.CompleteRequestParams
    ) -> types.CompleteResult:
        ref = params.ref
        kind, field = (PROMPTS, "name") if ref.type == "ref/prompt" else (RESOURCES, "uri")

        async def send(key: str, client: Client) -> Data:
            if client.server_capabilities.completions is None:
                return {"completion": {"values": []}}
            given = params.context and params.context.arguments
            own = ref.model_copy(update={field: key})
            return as_data(await client.complete(own, as_data(params.argument), given or None))

        await self._begin(ctx)
        found = await self._servers.ask(kind, getattr(ref, field), send)
        return _parsed(types.CompleteResult, found, "completion")

    async def _subscribe(
        self, ctx: Context, params: types.SubscribeRequestParams
    ) -> types.EmptyResult:
        listener = await self._begin(ctx)
        if len(listener.uris) >= _MAX_SUBSCRIPTIONS:
            message = f"A client has at most {_MAX_SUBSCRIPTIONS:,} subscriptions. End one first."
            raise MCPError(types.INVALID_REQUEST, message)
        await self._servers.ask(RESOURCES, params.uri, subscribe)
        listener.uris.add(params.uri)
        return types.EmptyResult()

    async def _unsubscribe(
        self, ctx: Context, params: types.UnsubscribeRequestParams
    ) -> types.EmptyResult:
        """The server is not told, since other clients share its connection."""
        (await self._begin(ctx)).uris.discard(params.uri)
        return types.EmptyResult()


def _parsed(model: type[Model], result: Data, *fields: str) -> Model:
    try:
        return model.model_validate({name: result[name] for name in fields if name in result})
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise MCPError(
            types.INTERNAL_ERROR, f"The server's answer is invalid at {place}."
        ) from None


def _checked_block(media: MediaRules, block: types.ContentBlock) -> types.ContentBlock:
    """An image that a vendor refuses would spoil the conversation, however it got there."""
    if isinstance(block, types.EmbeddedResource):
        return block.model_copy(update={"resource": _checked_contents(media, block.resource)})
    if not isinstance(block, types.ImageContent | types.AudioContent):
        return block
    kind = ImageBlock if block.type == "image" else AudioBlock
    (checked,) = media.apply([kind(data=block.data, mime_type=block.mime_type)])
    if isinstance(checked, TextBlock):
        return types.TextContent(text=checked.text)
    return block.model_copy(update={"data": checked.data, "mime_type": checked.mime_type})


def _checked_contents(
    media: MediaRules, contents: types.TextResourceContents | types.BlobResourceContents
) -> types.TextResourceContents | types.BlobResourceContents:
    """Only what a client would show the model as an image. Other files pass as they are."""
    if isinstance(contents, types.TextResourceContents) or contents.mime_type not in IMAGE_TYPES:
        return contents
    (checked,) = media.apply([ImageBlock(data=contents.blob, mime_type=contents.mime_type)])
    if isinstance(checked, TextBlock):
        return types.TextResourceContents(uri=contents.uri, text=checked.text)
    return contents.model_copy(update={"blob": checked.data, "mime_type": checked.mime_type})
