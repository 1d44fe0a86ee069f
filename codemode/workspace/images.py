"""`view_image`, and the images that a session has seen."""

import base64
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Literal

from typing_extensions import TypedDict

from codemode.cells.result import ImageBlock
from codemode.formats.media import IMAGE_TYPES, MediaRules
from codemode.tools.function import tool
from codemode.tools.tool import Tool, ToolContext, ToolError
from codemode.workspace.paths import failing_as, locate, read_file, unaliased

MAX_IMAGE_BYTES = 10 << 20  # As base64, it still fits the default `max_value_bytes`.
MAX_RECENT = 5
MAX_SESSIONS = 4096

_ANY_SIZE = MediaRules(IMAGE_TYPES, max_bytes=1 << 40)


class ViewedImage(TypedDict):
    image_url: str
    detail: Literal["high", "original"]


class _Recent:
    """The paths of the last images of each session, for the sessions that were active last."""

    def __init__(self) -> None:
        self._paths: OrderedDict[tuple[Path, str], list[str]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, root: Path, session_id: str, path: str) -> None:
        with self._lock:
            others = [other for other in self._paths.pop((root, session_id), []) if other != path]
            self._paths[root, session_id] = [*others, path][-MAX_RECENT:]
            if len(self._paths) > MAX_SESSIONS:
                self._paths.popitem(last=False)

    def paths(self, root: Path, session_id: str) -> list[str]:
        with self._lock:
            return self._paths.get((root, session_id), [])


recent = _Recent()


def view_image_tool(root: Path, *, alias: str | None = None) -> Tool:
    @tool(concurrency="parallel", idempotent=True)
    def view_image(
        ctx: ToolContext, path: str, detail: Literal["high", "original"] | None = None
    ) -> ViewedImage:
        """Read a PNG, JPEG, GIF or WebP file in the workspace. To see it, pass it to `image()`."""
        path = unaliased(path, alias)
        url = read_image(root, path)
        recent.add(root, ctx.session_id, path)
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
