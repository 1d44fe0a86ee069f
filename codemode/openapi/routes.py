"""Lists a document's operations, and names them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from codemode.openapi.document import Document, OpenAPIError, member
from codemode.openapi.paths import read_template

MAX_OPERATIONS = 20_000

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
_MAX_ID = 200


class Route(NamedTuple):
    method: str
    path: str
    spec: Mapping[str, Any]
    """The operation, with its path's `servers` and `path_parameters`."""

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


class Routes(list[Route]):
    def __init__(self, document: Document) -> None:
        self.templates: dict[str, list[str]] = defaultdict(list)
        """The paths of all operations, by method."""
        self.skipped: dict[str, str] = {}
        paths = {**member(document.root, "paths"), **member(document.root, "x-ms-paths")}
        for path in paths:
            if not str(path).startswith("x-"):
                self._add(document, str(path), paths[path] or {})
            if len(self) + len(self.skipped) > MAX_OPERATIONS:
                raise OpenAPIError(f"it has over {MAX_OPERATIONS:,} operations")
        if not self and not self.skipped:
            raise OpenAPIError("it has no operations under `paths`")

    def skip(self, route: str, error: OpenAPIError, operation_id: object = None) -> None:
        key = str(operation_id or route)
        self.skipped[route if key in self.skipped else key] = f"{route}: {error}"

    def names(self) -> list[str]:
        """Name each. An id that is the first of its spelling is kept, and others make way."""
        ids = [str(route.spec.get("operationId") or "").strip()[:_MAX_ID] for route in self]
        reserved, taken, repeats = set(ids), dict[str, None](), Counter[str]()
        for route, own in zip(self, ids, strict=True):
            words = re.findall(r"[^\W_]+", route.path.replace("{", "by ").replace("}", " "))
            name = stem = own or "_".join([route.method.lower(), *words])[:_MAX_ID]
            while name in taken or (name != own and name in reserved):
                repeats[stem] += 1
                name = f"{stem}_{repeats[stem] + 1}"
            taken[name] = None
        return list(taken)

    def _add(self, document: Document, path: str, listed: Any) -> None:
        try:
            item = document.resolved(listed, "the path")
        except OpenAPIError as error:
            self.skip(path, error)
            return
        template = read_template(path, re.findall(r"\w+", path)).path
        shared = {"servers": item.get("servers"), "path_parameters": item.get("parameters")}
        for key in (key for key in item if str(key).lower() in _METHODS):
            self.templates[method := key.upper()].append(template)
            try:
                spec = document.resolved(item[key], "the operation")
                self.append(Route(method, path, {**shared, **spec}))
            except OpenAPIError as error:
                self.skip(f"{method} {path}", error)
