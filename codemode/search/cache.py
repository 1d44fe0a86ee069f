"""Vectors by the digest of their text, in a SQLite file that processes may share."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from codemode._core.util.steps import stepwise
from codemode._core.util.tasks import log

MAX_VECTORS = 100_000

_FILE = "vectors-1.db"  # The number is the version of the format.


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "codemode")


class VectorCache:
    """With no folder, or one that cannot be used, it keeps them in memory. The oldest go first."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._in_memory: dict[bytes, bytes] = {}

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found = {key: vector for key in keys if (vector := self._in_memory.get(key))}
        if self._folder:
            with self._or_give_up(), closing(_connect(self._folder)) as database:
                for key in stepwise(keys):
                    found.update(database.execute("SELECT * FROM vectors WHERE key = ?", [key]))
        return found

    def write(self, vectors: Mapping[bytes, bytes]) -> None:
        if self._folder:
            with self._or_give_up(), closing(_connect(self._folder)) as database, database:
                database.executemany("REPLACE INTO vectors VALUES (?, ?)", vectors.items())
                database.execute(
                    "DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?",
                    [MAX_VECTORS],
                )
                return
        self._in_memory.update(vectors)
        if len(self._in_memory) > MAX_VECTORS:
            self._in_memory = dict(list(self._in_memory.items())[-MAX_VECTORS // 2 :])

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, sqlite3.Error) as error:  # RuntimeError: there is no home.
            if folder := self._folder:
                advice = "If it is damaged, delete it. Or else choose another folder"
                log.warning("Vectors are not cached in %s: %s. %s.", folder / _FILE, error, advice)
            self._folder = None


def _connect(folder: Path) -> sqlite3.Connection:
    """Connect for one use, so that neither a thread nor a fork ever shares a connection."""
    folder = folder.expanduser()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    database = sqlite3.connect(folder / _FILE)
    try:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB)")
    except sqlite3.Error:
        database.close()
        raise
    return database
