"""Keeps from a vendor the images and sounds that would make it refuse the whole request."""

import base64
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

import anyio.to_thread

from codemode._core.formats.images import SCALED_SIDE, CannotScale, Size, scaled, size_of
from codemode._core.results import AudioBlock, Block, ImageBlock, TextBlock

Media: TypeAlias = ImageBlock | AudioBlock

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
AUDIO_TYPES = ("audio/wav", "audio/mpeg")

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "image/svg+xml": re.compile(rb"<\?xml|<svg"),
    "audio/wav": re.compile(rb"RIFF....WAVE", re.DOTALL),
    "audio/mpeg": re.compile(rb"ID3|\xff[\xf2\xf3\xfa\xfb]"),
}
_USUAL_NAMES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/wave": "audio/wav",
    "audio/x-wav": "audio/wav",
}
_MAX_PIXELS_SCALED = 512 << 20
"""For one request or reply. It bounds the time that scaling takes."""


@dataclass(frozen=True, slots=True)
class MediaRules:
    """What a vendor takes. Sizes in bytes are of base64."""

    types: Collection[str]
    max_bytes: int
    max_side: float = math.inf
    max_large_count: float = math.inf
    """In a request with more images than this, no side may be over `SCALED_SIDE`."""
    max_count: float = math.inf
    max_total_bytes: float = math.inf

    def apply(self, content: Iterable[Block]) -> list[Block]:
        """Put a note in place of each block that cannot be sent as it is, and drop blank text."""
        return _without_blanks(b if isinstance(b, TextBlock) else self._checked(b) for b in content)

    async def fit(
        self, contents: Iterable[Iterable[Block]], *, is_whole_request: bool = False
    ) -> list[list[Block]]:
        """Like `apply`, for all that is sent together. It scales an image where that saves it.

        If there is too much, the oldest is left out. Unless this is the whole request, more images
        may join these, so they are scaled for that where they can be.
        """
        fitted = list(map(_without_blanks, contents))
        media = [
            (content, index, block)
            for content in fitted
            for index, block in enumerate(content)
            if not isinstance(block, TextBlock)
        ]
        image_count = sum(isinstance(block, ImageBlock) for *_, block in media)
        rules = replace(self, max_side=SCALED_SIDE) if image_count > self.max_large_count else self
        may_grow = not is_whole_request and self.max_large_count < math.inf
        budget = _Budget(rules, SCALED_SIDE if may_grow else rules.max_side)
        for content, index, block in reversed(media):
            content[index : index + 1] = await budget.admit(block)
        return fitted

    def read(self, block: Media) -> tuple[Block, Size | None, bytes]:
        """Give the block with its true label, or a note. Then its size, if known, and its bytes."""
        text = block.data.rstrip("=")
        text += "=" * (-len(text) % 4)
        try:
            data = base64.b64decode(text, validate=True)
        except ValueError:
            return left_out(block, "its data is not valid base64"), None, b""
        # Vendors check the label against the bytes, and tools often label them wrongly.
        mime_type = type_of(data) or _USUAL_NAMES.get(block.mime_type, block.mime_type)
        accepted = [name for name in self.types if name.startswith(block.type)]
        if mime_type not in accepted:
            takes = f"use {', '.join(accepted)}" if accepted else f"it takes no {block.type}"
            return left_out(block, f"this model cannot read {mime_type}; {takes}"), None, b""
        return replace(block, mime_type=mime_type, data=text), size_of(data), data

    def excess(self, block: Media, size: Size | None) -> str | None:
        """How the block is too large, if it is."""
        if size and max(size) > self.max_side:
            return f"it is {size} pixels, and no side may be over {self.max_side}"
        if len(block.data) > self.max_bytes:
            return f"it is over {self.max_bytes >> 20} MiB as base64"
        return None

    def _checked(self, given: Media) -> Block:
        block, size, _ = self.read(given)
        if isinstance(block, TextBlock):
            return block
        excess = self.excess(block, size)
        return left_out(block, excess) if excess else block


class _Budget:
    """What is left of one request's limits, as its media are admitted from the newest back."""

    def __init__(self, rules: MediaRules, scale_over: float) -> None:
        self._rules, self._scale_over = rules, scale_over
        self._count, self._bytes = rules.max_count, rules.max_total_bytes
        self._pixels = _MAX_PIXELS_SCALED

    async def admit(self, given: Media) -> list[Block]:
        if self._count > 0 and self._bytes >= 0:
            blocks = await self._made_to_fit(given)
            if not isinstance(blocks[0], TextBlock):
                self._count -= 1
                self._bytes -= len(blocks[0].data)
            if self._bytes >= 0:
                return blocks
        return [left_out(given, "a request can hold only the latest ones")]

    async def _made_to_fit(self, given: Media) -> list[Block]:
        block, size, data = await anyio.to_thread.run_sync(self._rules.read, given)
        if isinstance(block, TextBlock):
            return [block]
        excess = self._rules.excess(block, size)
        if size and (excess or max(size) > self._scale_over):
            try:
                return await self._scaled(block, size, data)
            except CannotScale as reason:
                excess = excess and f"{excess}; {reason}"
        return [left_out(block, excess) if excess else block]

    async def _scaled(self, block: Media, size: Size, data: bytes) -> list[Block]:
        if size.pixels > self._pixels:
            raise CannotScale("it is too much to scale")
        self._pixels -= size.pixels
        small = await scaled(data, size)
        block = replace(
            block, mime_type=small.mime_type, data=base64.b64encode(small.data).decode()
        )
        if small.size == size:
            return [block]
        return [block, TextBlock(f"[That image was scaled from {size} to {small.size} pixels.]")]


OPENAI_MEDIA = MediaRules((*IMAGE_TYPES, *AUDIO_TYPES), max_bytes=20 << 20)
COMMON_MEDIA = MediaRules(IMAGE_TYPES, max_bytes=5 << 20)
"""The types and the size of file that every vendor accepts."""


def type_of(data: bytes) -> str | None:
    """The media type that a file's first bytes show."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)


def left_out(block: Media, reason: str) -> TextBlock:
    return TextBlock(f"[An {block.type} was left out: {reason}.]")


def _without_blanks(content: Iterable[Block]) -> list[Block]:
    return [block for block in content if not isinstance(block, TextBlock) or block.text.strip()]
