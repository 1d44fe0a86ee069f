"""The spellings of a tool's name."""

import re
from functools import lru_cache

VENDOR_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
"""What every vendor accepts as the name of a tool that is offered directly."""

_NOT_IN_IDENTIFIERS = re.compile(r"[^A-Za-z0-9_$]")


@lru_cache(1 << 12)
def alias_of(name: str) -> str:
    if name.isidentifier():
        return name
    alias = _NOT_IN_IDENTIFIERS.sub("_", name)
    return "_" + alias if alias[:1].isdigit() else alias
