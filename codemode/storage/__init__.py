"""Where stored values and journals are kept."""

from codemode.storage.base import Storage
from codemode.storage.memory import MemoryStorage


def storage_at(url: str | None) -> Storage:
    """Nothing is opened until it is started."""
    if url is None:
        return MemoryStorage()
    raise ValueError("storage must be sqlite:///path.db or postgresql://...")
