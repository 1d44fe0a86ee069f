"""`view_image` reads an image in the root. `image_gen__imagegen` has a service make or edit one."""

import base64
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import anyio
import anyio.to_thread
from pydantic import Field
from typing_extensions import TypedDict

from codemode import ImageBlock, Tool, ToolContext, ToolError
from codemode._core.formats.media import IMAGE_TYPES, type_of
from codemode._core.tools.function import tool
from codemode._core.tools.tool import InvalidArguments
from codemode.workspace.endpoint import Endpoint
from codemode.workspace.paths import failing_as, locate, read_file, unaliased
from codemode.workspace.writing import Change, locked, write_all

if TYPE_CHECKING:
    from codemode._core.util.caller import Caller

MAX_RECENT = 5
MAX_SESSIONS = 4096
DEFAULT_MODEL = "gpt-image-2.6-sunburst"
FOLDER = "generated_images"
SECONDS = 300
MAX_REPLY_BYTES = 64 << 20
MAX_IMAGE_BYTES = 10 << 20  # As base64, it still fits the default `max_value_bytes`.


class RecentImages:
    """The paths that the latest sessions have viewed or made, for `num_last_images_to_include`."""

    def __init__(self) -> None:
        self._paths: OrderedDict[str, list[str]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, session_id: str, path: str) -> None:
        with self._lock:
            others = [other for other in self._paths.pop(session_id, []) if other != path]
            self._paths[session_id] = [*others, path][-MAX_RECENT:]
            if len(self._paths) > MAX_SESSIONS:
                self._paths.popitem(last=False)

    def of(self, session_id: str) -> list[str]:
        with self._lock:
            return self._paths.get(session_id, [])


class ViewedImage(TypedDict):
    image_url: str
    detail: Literal["high", "original"]


def view_image_tool(root: Path, alias: str, recent: RecentImages) -> Tool:
    @tool(concurrency="parallel", read_only=True)
    def view_image(
        ctx: ToolContext, path: str, detail: Literal["high", "original"] | None = None
    ) -> ViewedImage:
        """Read a PNG, JPEG, GIF or WebP file in the workspace. To see it, pass it to `image()`."""
        path = unaliased(path, root, alias)
        url = _read_image(root, path)
        recent.add(ctx.session_id, path)
        return {"image_url": url, "detail": detail or "high"}

    return view_image


def _read_image(root: Path, path: str) -> str:
    """Give its data URL."""
    with failing_as("read", path):
        data = read_file(root, locate(root, path), MAX_IMAGE_BYTES)
    if type_of(data) not in IMAGE_TYPES:
        raise ToolError(f"{path} is no PNG, JPEG, GIF or WebP image. Convert it to one first.")
    return _as_image(data).url


def _as_image(data: bytes) -> ImageBlock:
    return ImageBlock(mime_type=str(type_of(data)), data=base64.b64encode(data).decode())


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
            urls = [await anyio.to_thread.run_sync(_read_image, root, path) for path in paths]
            body["images"] = [{"image_url": url} for url in urls]
        route = "/images/edits" if paths else "/images/generations"
        data = await service.post(route, body, _image_in)
        with anyio.CancelScope(shield=True):  # It has been paid for.
            remember = partial(recent.add, ctx.session_id)
            return await anyio.to_thread.run_sync(_keep, root, data, remember)
        raise AssertionError("a shield lets no cancellation in")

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


def _image_in(reply: dict[str, Any], caller: "Caller") -> bytes:
    with suppress(LookupError, TypeError, ValueError):
        if type_of(data := base64.b64decode(reply["data"][0]["b64_json"])) in IMAGE_TYPES:
            return data
    raise caller.error("answered HTTP 200, but with no image in data[0].b64_json", {"status": 200})


def _keep(root: Path, data: bytes, remember: Callable[[str], None]) -> GeneratedImage:
    image = _as_image(data)
    path = f"{FOLDER}/{secrets.token_hex(8)}.{image.mime_type.removeprefix('image/')}"
    try:
        with failing_as("open", "the workspace"), locked(root):
            write_all(root, [Change(locate(root, path), None, data)])
    except ToolError as error:  # Failing the call would lose the image.
        hint = f"The image was made, but not saved. {error}"
    else:
        hint = f"The image was saved as {path}"
        remember(path)
    if len(data) > MAX_IMAGE_BYTES:
        raise ToolError(f"At over {MAX_IMAGE_BYTES >> 20} MiB, the image cannot be shown. {hint}")
    return {"image_url": image.url, "output_hint": hint}
