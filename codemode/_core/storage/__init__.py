"""Where stored values and journals are kept."""

from functools import partial
from pathlib import Path

from codemode._core.storage.memory import MemoryStorage
from codemode._core.storage.sql import Storage


def storage_at(url: str | None) -> Storage:
    """Nothing is opened until it is started."""
    if url is None:
        return MemoryStorage()
    text = url if isinstance(url, str) else ""
    path = text.removeprefix("sqlite:///")
    if text.startswith("sqlite:///") and path not in ("", ":memory:"):
        from codemode._core.storage.sqlite import Sqlite

        return Storage(partial(Sqlite, Path(path).expanduser().resolve()))
    if text.startswith(("postgresql://", "postgres://")):
        from codemode._core.storage.postgres import Postgres

        return Storage(partial(Postgres, url))
    # The URL is not quoted, since it may hold a password.
    raise ValueError(
        'storage is "sqlite:///relative.db", "sqlite:////absolute.db" or "postgresql://...". '
        "For memory, leave it out."
    )
