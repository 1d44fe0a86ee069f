"""`view_image`: an image file in the root, as a data URL."""

import base64
from pathlib import Path
from typing import Literal

from typing_extensions import TypedDict

from codemode.cells.result import ImageBlock
from codemode.formats.media import IMAGE_TYPES, MediaRules
from codemode.tools.function import tool
from codemode.tools.tool import Tool, ToolContext, ToolError
from codemode.workspace.paths import failing_as, locate, read_file, unaliased
from codemode.workspace.recent import RecentImages

MAX_IMAGE_BYTES = 10 << 20  # As base64, it still fits the default `max_value_bytes`.

_ANY_SIZE = MediaRules(IMAGE_TYPES, max_bytes=1 << 40)


class ViewedImage(TypedDict):
    image_url: str
    detail: Literal["high", "original"]


def view_image_tool(root: Path, alias: str, recent: RecentImages) -> Tool:
    @tool(concurrency="parallel", idempotent=True)
    def view_image(
        ctx: ToolContext, path: str, detail: Literal["high", "original"] | None = None
    ) -> ViewedImage:
        """Read a PNG, JPEG, GIF or WebP file in the workspace. To see it, pass it to `image()`."""
        path = unaliased(path, root, alias)
        url = read_image(root, path)
        recent.add(ctx.session_id, path)
        return {"image_url": url, "detail": detail or "high"}

    return view_image


def read_image(root: Path, path: str) -> str:
    """Give its data URL."""
    with failing_as("read", path):
        data = read_file(root, locate(root, path), MAX_IMAGE_BYTES)
    if (image := as_image(data)) is None:
        raise ToolError(f"{path} is no PNG, JPEG, GIF or WebP image. Convert it to one first.")
    return data_url(image)


def as_image(data: bytes) -> ImageBlock | None:
    """With the media type that its bytes show, if that is one that models can read."""
    unlabelled = ImageBlock(mime_type="", data=base64.b64encode(data).decode())
    [block] = _ANY_SIZE.apply([unlabelled])
    return block if isinstance(block, ImageBlock) else None


def data_url(image: ImageBlock) -> str:
    return f"data:{image.mime_type};base64,{image.data}"
