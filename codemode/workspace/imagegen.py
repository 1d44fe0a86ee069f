"""`image_gen__imagegen`: make or edit an image through a service, and save it in the root."""

import base64
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import anyio.to_thread
from pydantic import Field
from typing_extensions import TypedDict

from codemode.tools.function import tool
from codemode.tools.tool import InvalidArguments, Tool, ToolContext, ToolError
from codemode.workspace.endpoint import Endpoint
from codemode.workspace.images import MAX_IMAGE_BYTES, as_image, data_url, read_image
from codemode.workspace.paths import locate, unaliased
from codemode.workspace.recent import MAX_RECENT, RecentImages
from codemode.workspace.writing import Change, write_all

DEFAULT_MODEL = "gpt-image-2.6-sunburst"
FOLDER = "generated_images"
SECONDS = 300
MAX_REPLY_BYTES = 64 << 20


class GeneratedImage(TypedDict):
    image_url: str
    output_hint: str


def imagegen_tool(endpoint: Endpoint, root: Path, alias: str, recent: RecentImages) -> Tool:
    from codemode.workspace.http import Service  # It needs an extra.

    service = Service(
        name="image",
        endpoint=endpoint,
        seconds=SECONDS,
        max_bytes=MAX_REPLY_BYTES,
        is_repeatable=False,
    )

    @tool(name="image_gen__imagegen", concurrency="exclusive", destructive=True)
    async def imagegen(
        ctx: ToolContext,
        prompt: str,
        referenced_image_paths: Annotated[list[str], Field(max_length=MAX_RECENT)] | None = None,
        num_last_images_to_include: Annotated[int, Field(ge=0, le=MAX_RECENT)] | None = None,
    ) -> GeneratedImage:
        """Make an image and save it in the workspace. To see it, pass it to `generatedImage()`.

        To edit images, give either their paths, or how many to take of the last that this tool
        made or view_image read. Each call costs money.
        """
        if not prompt.strip():
            raise InvalidArguments("prompt is blank")
        given = [unaliased(path, root, alias) for path in referenced_image_paths or ()]
        paths = _references(given, num_last_images_to_include, recent.of(ctx.session_id))
        body: dict[str, Any] = {"prompt": prompt, "model": endpoint.model or DEFAULT_MODEL}
        body |= dict.fromkeys(("background", "quality", "size"), "auto")
        if paths:
            urls = [await anyio.to_thread.run_sync(read_image, root, path) for path in paths]
            body["images"] = [{"image_url": url} for url in urls]
        reply = await service.post("/images/edits" if paths else "/images/generations", body)
        remember = partial(recent.add, ctx.session_id)
        with anyio.CancelScope(shield=True):  # It has been paid for.
            result = await anyio.to_thread.run_sync(_keep, root, _data_in(reply), remember)
        if result is None:
            raise service.error("answered HTTP 200, but with no image in data[0].b64_json", 200)
        return result

    return imagegen


def _references(paths: list[str], count: int | None, known: list[str]) -> list[str]:
    if not count:
        return paths
    if paths:
        raise InvalidArguments(
            "give referenced_image_paths or num_last_images_to_include, not both"
        )
    if len(known) < count:
        raise ToolError(
            f"num_last_images_to_include is {count}, but {len(known)} are known. Only those that "
            "this tool made or view_image read count. Give referenced_image_paths instead."
        )
    return known[-count:]


def _data_in(reply: dict[str, Any]) -> bytes:
    with suppress(LookupError, TypeError, ValueError):
        return base64.b64decode(reply["data"][0]["b64_json"])
    return b""


def _keep(root: Path, data: bytes, remember: Callable[[str], None]) -> GeneratedImage | None:
    if (image := as_image(data)) is None:
        return None
    path = f"{FOLDER}/{secrets.token_hex(8)}.{image.mime_type.removeprefix('image/')}"
    try:
        write_all(root, [Change(locate(root, path), None, data)])
    except ToolError as error:  # Failing the call would lose the image.
        hint = f"The image was made, but not saved. {error}"
    else:
        hint = f"The image was saved as {path}"
        remember(path)
    if len(data) > MAX_IMAGE_BYTES:
        raise ToolError(f"At over {MAX_IMAGE_BYTES >> 20} MiB, the image cannot be shown. {hint}")
    return {"image_url": data_url(image), "output_hint": hint}
