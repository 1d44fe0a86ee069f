"""The images that each session has lately viewed or made, for `num_last_images_to_include`."""

import threading
from collections import OrderedDict

MAX_RECENT = 5
MAX_SESSIONS = 4096


class RecentImages:
    """Keeps only paths, and only for the sessions that were active last."""

    def __init__(self) -> None:
        self._paths: OrderedDict[str, list[str]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, session_id: str, path: str) -> None:
        with self._lock:
            others = [other for other in self._paths.pop(session_id, []) if other != path]
            self._paths[session_id] = [*others, path][-MAX_RECENT:]
            if len(self._paths) > MAX_SESSIONS:
                self._paths.popitem(last=False)

    def of(self, session_id: str) -> list[str]:
        with self._lock:
            return self._paths.get(session_id, [])
