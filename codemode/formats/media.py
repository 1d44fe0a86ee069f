"""Keeps from a vendor the images and sounds that would make it refuse the whole request."""

import base64
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from codemode.cells.result import AudioBlock, Block, ImageBlock, TextBlock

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


@dataclass(frozen=True, slots=True)
class MediaRules:
    types: Collection[str]
    max_bytes: int
    """Of base64."""

    def apply(self, content: Iterable[Block]) -> list[Block]:
        """Put a line of text in place of what cannot be sent, and drop text that is empty."""
        blocks = (b if isinstance(b, TextBlock) else self._checked(b) for b in content)
        return [block for block in blocks if not isinstance(block, TextBlock) or block.text.strip()]

    def _checked(self, block: ImageBlock | AudioBlock) -> Block:
        text = block.data.rstrip("=")
        text += "=" * (-len(text) % 4)
        try:
            data = base64.b64decode(text, validate=True)
        except ValueError:
            return _left_out(block, "its data is not valid base64")
        # Vendors check the label against the bytes, and tools often label them wrongly.
        found = (name for name, signature in _SIGNATURES.items() if signature.match(data))
        mime_type = next(found, _USUAL_NAMES.get(block.mime_type, block.mime_type))
        accepted = [name for name in self.types if name.startswith(block.type)]
        if mime_type not in accepted:
            takes = f"use {', '.join(accepted)}" if accepted else f"it takes no {block.type}"
            return _left_out(block, f"this model cannot read {mime_type}; {takes}")
        if len(text) > self.max_bytes:
            return _left_out(block, f"it is over {self.max_bytes >> 20} MiB as base64")
        return replace(block, mime_type=mime_type, data=text)


OPENAI_MEDIA = MediaRules((*IMAGE_TYPES, *AUDIO_TYPES), max_bytes=20 << 20)
COMMON_MEDIA = MediaRules(IMAGE_TYPES, max_bytes=5 << 20)
"""What every vendor accepts. It is all that Anthropic does."""


def _left_out(block: ImageBlock | AudioBlock, reason: str) -> TextBlock:
    return TextBlock(f"[An {block.type} was left out: {reason}.]")
