"""Reads an OpenAPI document from JSON or YAML, and follows its references."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from codemode._core.util.files import UnreadableFile, read_stream, read_text
from codemode._core.util.steps import step
from codemode._core.util.tasks import log
from codemode._core.util.yaml import Reader
from codemode._core.util.yaml_syntax import InvalidYAML

MAX_BYTES = 64 << 20

OBJECT = (dict, Mapping)  # The first is far quicker to test for.

_MAX_HOPS = 32
_NAME_THE_FILE = "Name the JSON or YAML file itself, such as /openapi.json, not a page about it."
_HINTS = {
    r"(?m)^```": "Remove the Markdown fence.",
    "\xa0": "Replace the no-break spaces with plain ones.",
    r"(?m)^\s*/[/*]|,\s*[]}]": "JSON has no comments, and no comma after the last item.",
}


class OpenAPIError(UnreadableFile):
    """A document that cannot be used. The message names the place."""


class Document:
    """`source` names it in messages. Only with a `folder` may its references name other files."""

    def __init__(self, root: Any, source: str, folder: Path | None = None) -> None:
        if not isinstance(root, Mapping) or not ("openapi" in root or "swagger" in root):
            raise OpenAPIError(
                f"{source} is no OpenAPI document: it has no `openapi` or `swagger` at the top. "
                f"{_NAME_THE_FILE}"
            )
        version = str(root.get("openapi", root.get("swagger")))
        if not re.match(r"[23](\.|$)", version):
            raise OpenAPIError(f"{source} has version {version!r:.40}. Convert it to 2.0 or 3.x.")
        self.root, self.source, self.is_swagger = root, source, version.startswith("2")
        self._folder = folder
        self._files: dict[str, Any] = {"": root}
        self._targets: dict[str, Any] = {}
        self._bytes_left = MAX_BYTES

    @classmethod
    def read(cls, path: Path) -> "Document":
        document = cls(parse(str(path)), str(path), path.parent.resolve())
        document._files[quote(path.name)] = document.root
        return document

    def resolved(self, node: Any, what: str) -> Mapping[str, Any]:
        """Give the object that `node` is or refers to. `what` names it in an error."""
        for _ in range(_MAX_HOPS):
            if not isinstance(node, OBJECT):
                raise OpenAPIError(f"{what} must be an object, not {node!r:.60}")
            if "$ref" not in node:
                return node
            target = self.target(node["$ref"])
            if len(node) > 1 and isinstance(target, OBJECT):
                target = {**target, **{key: node[key] for key in node if key != "$ref"}}
            node = target
        raise OpenAPIError(f"the $ref of {what} leads back to itself")

    def target(self, ref: Any) -> Any:
        if (text := str(ref)) not in self._targets:
            self._targets[text] = self._follow(text)
        return self._targets[text]

    def _follow(self, ref: str) -> Any:
        file, _, pointer = ref.partition("#")
        if file not in self._files:
            try:
                self._files[file] = self._read_neighbour(file)
            except OpenAPIError as error:
                self._files[file] = error
        if isinstance(node := self._files[file], OpenAPIError):
            raise OpenAPIError(f"the $ref {ref!r:.200} is not followed: {node}")
        with suppress(LookupError, TypeError, ValueError):
            for token in unquote(pointer).removeprefix("/").split("/") if pointer else ():
                key = token.replace("~1", "/").replace("~0", "~")
                node = node[key] if isinstance(node, Mapping) and key in node else node[int(key)]
            return node
        raise OpenAPIError(f"the $ref {ref!r:.200} points at nothing")

    def _read_neighbour(self, file: str) -> Any:
        if _is_url(file):
            raise OpenAPIError("nothing is fetched. Bundle the document into one file")
        if self._folder is None:
            raise OpenAPIError("only a document that is given by its path can refer to files")
        try:
            path = (self._folder / unquote(file)).resolve()
            is_inside = path.is_relative_to(self._folder) and path.is_file()
        except (OSError, RuntimeError, ValueError):
            is_inside = False
        if not is_inside:
            raise OpenAPIError("there is no such file in the document's folder")
        name = quote(path.relative_to(self._folder).as_posix())
        if name not in self._files:
            self._bytes_left -= path.stat().st_size
            if self._bytes_left < 0:
                raise OpenAPIError(f"the files come to over {MAX_BYTES >> 20} MiB")
            self._files[name] = parse(str(path))
            # From here on, a reference means the same wherever it stands.
            for node in _references(self._files[name]):
                other, _, pointer = node["$ref"].partition("#")
                if not _is_url(other):
                    node["$ref"] = f"{Path(name).parent / other if other else name}#{pointer}"
        return self._files[name]


def member(holder: Mapping[str, Any], key: str, kind: type[Any] = dict) -> Any:
    """Read a list or object that may be missing or left empty."""
    if (value := holder.get(key)) is None:
        return [] if kind is list else {}
    if not isinstance(value, OBJECT if kind is dict else kind):
        expected = "a list" if kind is list else "an object"
        raise OpenAPIError(f"`{key}` must be {expected}, not {value!r:.60}")
    return value


def is_true(flag: object) -> bool:
    """Read a flag. People put it in quotes, or write YAML 1.1's `yes`."""
    return flag is True or (isinstance(flag, str) and flag.lower() in ("true", "yes"))


def _is_url(file: str) -> bool:
    return bool(re.match(r"//|[A-Za-z][\w+.-]*:", file))


def _references(root: Any) -> Iterator[dict[str, Any]]:
    nodes, seen = [root], set()
    while nodes:
        if isinstance(node := nodes.pop(), dict | list) and id(node) not in seen:
            seen.add(id(node))
            nodes += node.values() if isinstance(node, dict) else node
            if isinstance(node, dict) and isinstance(node.get("$ref"), str):
                yield node


class _YAMLReader(Reader):
    pause = staticmethod(step)

    def repeated(self, key: str) -> None:
        log.warning("An OpenAPI document repeats the key %.80r. The last counts.", key)


def parse(source: str, data: bytes | None = None) -> Any:
    """Parse JSON or YAML. With no `data`, `source` is the path of a file."""
    try:
        text = read_text(source) if data is None else read_stream(io.BytesIO(data), source)
    except UnreadableFile as error:
        raise OpenAPIError(str(error)) from None
    if re.match(r"\s*<(?!<)", text):  # A web page, whose faults as YAML would only mislead.
        raise OpenAPIError(f"{source} is no OpenAPI document, but HTML or XML. {_NAME_THE_FILE}")
    try:
        if re.match(r"\s*(\{|/[/*])", text):
            try:
                return json.loads(text, strict=False)
            except json.JSONDecodeError:
                if not source.lower().endswith((".yaml", ".yml")):
                    raise
        documents = [each for each in _YAMLReader().documents(text) if each is not None]
    except json.JSONDecodeError as error:
        line, column, problem = error.lineno, error.colno, f"not valid JSON: {error.msg}"
    except InvalidYAML as error:
        line, column, problem = error.line, error.column, f"not usable YAML: {error.problem}"
    except (RecursionError, ValueError) as error:
        raise OpenAPIError(f"{source} is nested too deep, or has a huge number.") from error
    else:
        if len(documents) > 1:
            raise OpenAPIError(f"{source}: `---` parts it into several documents. Keep one.")
        return documents[0] if documents else None
    near = "\n".join(text.split("\n", line)[max(line - 2, 0) : line])
    hint = next((f" {hint}" for sign, hint in _HINTS.items() if re.search(sign, near[-500:])), "")
    raise OpenAPIError(f"{source}, line {line}, column {column}: {problem}.{hint}")
