"""Measures an image from its header, and scales it down if Pillow is installed."""

import hashlib
import io
import struct
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

SCALED_SIDE = 2000
"""The longest side of a scaled image. Every vendor takes this, in any number of images."""

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MAX_SCALED_BYTES = 1 << 20
# A small file can declare a huge image, or make the decoder pass over it many times.
_MAX_PIXELS = 8192 * 8192
_MAX_SIDE = 65_535
_MAX_JPEG_SCANS = 100
_MAX_JPEG_SEGMENTS = 10_000
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}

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


def size_of(data: bytes) -> Size | None:
    """The size that a PNG, GIF, WebP or JPEG declares. `None` if its header cannot be read."""
    try:
        if data.startswith(b"\x89PNG"):
            return Size(*struct.unpack_from(">II", data, 16))
        if data.startswith(b"GIF8"):
            return Size(*struct.unpack_from("<HH", data, 6))
        if data.startswith(b"RIFF"):
            return _webp_size(data)
        return _jpeg_size(data) if data.startswith(b"\xff\xd8") else None
    except struct.error:
        return None


def _webp_size(data: bytes) -> Size | None:
    match data[8:16]:
        case b"WEBPVP8 ":
            return Size(*(length & 0x3FFF for length in struct.unpack_from("<HH", data, 26)))
        case b"WEBPVP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return Size((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
        case b"WEBPVP8X":
            lengths = struct.unpack_from("3s3s", data, 24)
            return Size(*(int.from_bytes(length, "little") + 1 for length in lengths))
    return None


def _jpeg_size(data: bytes) -> Size | None:
    at = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or marker == 0xFF:  # Padding.
            at += 1
        elif marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return Size(width, height)
        else:
            at += 2 + length
    return None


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
