"""Measures an image from its header, and scales it down if Pillow is installed."""

import hashlib
import io
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

import anyio
import anyio.to_thread
import imagesize  # type: ignore[import-untyped]
from anyio.lowlevel import RunVar

SCALED_SIDE = 2000
"""The longest side of a scaled image. Every vendor takes this, in any number of images."""

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MAX_SCALED_BYTES = 1 << 20
# A small file can declare a huge image, or make the decoder pass over it many times.
_MAX_PIXELS = 8192 * 8192
_MAX_SIDE = 65_535
_MAX_JPEG_SCANS = 100
_MAX_HEADER_READS = 50_000

_decoding = RunVar[anyio.CapacityLimiter]("decoding")


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def within(self, side: int) -> "Size":
        factor = min(1, side / max(self))
        return Size(*(max(1, round(length * factor)) for length in self))


class Scaled(NamedTuple):
    mime_type: str
    data: bytes
    size: Size


class CannotScale(Exception):
    """Its message says why, for the model to read."""


class _Header(io.BytesIO):
    """Ends after so many reads, since a JPEG may begin with millions of empty segments."""

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        return super().read(size) if self.reads <= _MAX_HEADER_READS else b""


def size_of(data: bytes) -> Size | None:
    """The size that a PNG, GIF, WebP or JPEG declares. `None` if its header cannot be read."""
    if not data.startswith((b"\x89PNG", b"GIF8", b"RIFF", b"\xff\xd8")):
        return None
    size = Size(*imagesize.get(_Header(data), exif_rotation=False))
    return size if size.width >= 0 else None


async def scaled(data: bytes, size: Size) -> Scaled:
    """Scale to `SCALED_SIDE` in a thread, one image at a time. Raises `CannotScale`."""
    if not 0 < size.pixels <= _MAX_PIXELS or max(size) > _MAX_SIDE:
        raise CannotScale("it is too large to scale")
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise CannotScale("the host needs Pillow to scale it") from None
    known = _results(await anyio.to_thread.run_sync(lambda: hashlib.sha256(data).digest()))
    if not known:
        if _decoding.get(None) is None:
            _decoding.set(anyio.CapacityLimiter(1))
        known.append(await anyio.to_thread.run_sync(_scale, data, size, limiter=_decoding.get()))
    if known[0] is None:
        raise CannotScale("it could not be scaled")
    return known[0]


@lru_cache(maxsize=100)
def _results(digest: bytes) -> list[Scaled | None]:
    """A place for one image's result, since each request has the images of the one before."""
    return []


def _scale(data: bytes, size: Size) -> Scaled | None:
    from PIL import Image, ImageOps

    is_jpeg = data.startswith(b"\xff\xd8")
    if is_jpeg and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        return None
    try:
        # `closing` frees the pixels, which the image's own `with` does not.
        with closing(Image.open(io.BytesIO(data), formats=_FORMATS)) as original:
            if original.size != size:  # The limits were checked against `size`.
                return None
            # Sampling first keeps the copies below small.
            image = original.resize(size.within(2 * SCALED_SIDE), Image.Resampling.NEAREST)
        if image.mode == "I;16":  # `convert` would clip it to white.
            image = image.point(lambda value: value / 256)
        image = image.convert("RGBA").resize(size.within(SCALED_SIDE), Image.Resampling.LANCZOS)
        image = ImageOps.exif_transpose(image)
    except Exception:  # Pillow's decoders raise many types for a damaged file.
        return None
    opaque = Image.new("RGB", image.size, "white")
    opaque.paste(image, mask=image)
    attempts = [("jpeg", opaque, quality) for quality in (85, 50, 15)]
    # PNG keeps the text of a screenshot sharp.
    for format, source, quality in attempts if is_jpeg else [("png", image, 0), *attempts]:
        source.save(file := io.BytesIO(), format, quality=quality, icc_profile=None)
        if file.tell() <= _MAX_SCALED_BYTES:
            return Scaled(f"image/{format}", file.getvalue(), Size(*image.size))
    return None
