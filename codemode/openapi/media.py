"""What a media type means for a cell, and the encoding of a text."""

import json
import re
from contextlib import suppress
from email.message import Message
from functools import lru_cache
from typing import Literal, TypeAlias

from w3lib.encoding import html_body_declared_encoding, resolve_encoding

Kind: TypeAlias = Literal["json", "form", "multipart", "text", "bytes"]

_TEXT_TYPE = re.compile(
    r"^text/|[/+](x-)?(xml|yaml|toml|ndjson|jsonl|json-seq|javascript|graphql|csv|sql|jwt)$"
)


def essence_of(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


@lru_cache(256)
def kind_of(media_type: str) -> Kind:
    essence = essence_of(media_type)
    if re.search(r"[/+](x-amz-)?json(-1\.\d)?$", essence):
        return "json"
    if essence in ("application/x-www-form-urlencoded", "multipart/form-data"):
        return "multipart" if essence.startswith("multipart") else "form"
    return "text" if _TEXT_TYPE.search(essence) else "bytes"


def encoding_of(data: bytes, content_type: str) -> str:
    """Name the encoding that a byte order mark, a header or the markup declares, or else UTF-8."""
    if (marked := json.detect_encoding(data)) != "utf-8":
        return marked
    (headers := Message())["content-type"] = content_type
    label = headers.get_content_charset()
    if not label and re.match(rb"\s*<", data):
        label = html_body_declared_encoding(data)
    with suppress(LookupError, ValueError):  # Python has no such encoding.
        "a".encode(encoding := resolve_encoding(label or "utf-8") or str(label))
        return encoding
    return "utf-8"
