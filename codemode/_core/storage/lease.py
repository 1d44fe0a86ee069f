"""A runtime's lease in PostgreSQL: the sign that it is alive, and still owns what it wrote.

The lease is a row, which a thread renews, so that neither a lost connection nor a blocked event
loop ends it. It lasts until its holder deletes it, or another replica does once it has expired.
A holder that has lost it is fenced by the position in each append.

Nobody can renew while the database is down, so that time must not count. A replica deletes expired
leases only when it has itself been renewing without a gap for as long as a lease lasts.
"""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from codemode._core.storage.base import StorageError
from codemode._core.storage.locks import WriterLock
from codemode._core.storage.schema import Sql
from codemode._core.storage.threads import Attempt, attempt_within
from codemode._core.util.tasks import log

LEASE_SECONDS = 30.0
RENEW_SECONDS = 5.0
_ATTEMPT_SECONDS = 5.0
_RETRY_SECONDS = 0.25
_GRACE_SECONDS = 2.0

_RENEW = """
    INSERT INTO codemode_leases VALUES (?, now())
    ON CONFLICT (writer) DO UPDATE SET renewed = now() RETURNING extract(epoch FROM now())::float8
"""
_EXPIRED = """
    SELECT writer FROM codemode_leases
    WHERE greatest(renewed, pg_postmaster_start_time()) < now() - make_interval(secs => ?)
"""
_DELETE_EXPIRED = f"DELETE FROM codemode_leases WHERE writer IN ({_EXPIRED} FOR UPDATE SKIP LOCKED)"
_IS_HELD = "SELECT 1 FROM codemode_leases WHERE writer = ?"


class Lease:
    def __init__(self, writer: int, transact: Callable[[Callable[[Sql], Any], Attempt], Any]):
        self._writer, self._transact = writer, transact
        self._lock: WriterLock | None = None
        self._renewer: threading.Thread | None = None
        self._is_over = threading.Event()
        self._renewed = self._unbroken_since = 0.0  # On the database's clock.

    def acquire(self, attempt: Attempt, *, holder: object) -> None:
        """It is renewed until it is released, or its holder is dropped without being closed."""
        self._lock_on_this_machine()
        self._renew(attempt)
        renewer = threading.Thread(
            target=self._keep_renewing,
            args=[weakref.ref(holder)],
            name="codemode lease",
            daemon=True,
        )
        renewer.start()
        self._renewer = renewer
        # A new replica must find the cells of those that died long ago. It cannot tell whether
        # the database has only just come back, so it gives their holders a moment to renew.
        if expired := self._transact(lambda sql: sql.rows(_EXPIRED, LEASE_SECONDS), attempt):
            if not all(self._has_died_here(writer) for (writer,) in expired):
                time.sleep(_GRACE_SECONDS)
            self._transact(lambda sql: sql.rows(_DELETE_EXPIRED, LEASE_SECONDS), attempt)

    def release(self) -> None:
        self._stop()
        if self._renewer:
            self._renewer.join()
        # If the row cannot be deleted, the lock file stays to show that we are gone.
        with suppress(StorageError), attempt_within(_ATTEMPT_SECONDS) as attempt:
            if self._renewed:
                delete = "DELETE FROM codemode_leases WHERE writer = ?"
                self._transact(lambda sql: sql.rows(delete, self._writer), attempt)
            if self._lock:
                self._lock.remove()

    def disown(self) -> None:
        self._is_over = threading.Event()  # The parent's may have been copied while locked.
        self._stop()

    def is_held_by(self, sql: Sql, writer: int) -> bool:
        return not self._has_died_here(writer) and bool(sql.rows(_IS_HELD, writer))

    def _stop(self) -> None:
        self._is_over.set()
        if self._lock:
            self._lock.release()

    def _keep_renewing(self, holder: weakref.ref[object]) -> None:
        is_failing = False
        while not self._is_over.wait(_RETRY_SECONDS if is_failing else RENEW_SECONDS):
            if holder() is None:
                self._stop()
                return
            if self._lock:
                self._lock.touch()
            try:
                with attempt_within(_ATTEMPT_SECONDS) as attempt:
                    self._renew(attempt)
                is_failing = False
            except RuntimeError as error:  # Storage has failed, or no thread could be started.
                if not (is_failing or self._is_over.is_set()):
                    log.warning("Renewing the lease failed, and will be retried: %s", error)
                is_failing = True

    def _renew(self, attempt: Attempt) -> None:
        def renew(sql: Sql) -> tuple[float, float]:
            ((now,),) = sql.rows(_RENEW, self._writer)
            since = now if now - self._renewed > LEASE_SECONDS / 2 else self._unbroken_since
            if now - since >= LEASE_SECONDS:
                sql.rows(_DELETE_EXPIRED, LEASE_SECONDS)
            return now, since

        self._renewed, self._unbroken_since = self._transact(renew, attempt)

    def _lock_on_this_machine(self) -> None:
        """Without a folder that only we can write to, others learn of our death by the lease."""
        with suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"codemode-writers-{os.getuid()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            if (status := folder.lstat()).st_uid == os.getuid() and not status.st_mode & 0o022:
                self._lock = WriterLock(folder, self._writer)
                self._lock.acquire()

    def _has_died_here(self, writer: int) -> bool:
        return self._lock is not None and self._lock.is_held_by(writer) is False
