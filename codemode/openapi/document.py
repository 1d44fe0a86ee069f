"""Reads an OpenAPI document from JSON or YAML, and follows its references."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

from codemode._util.files import UnreadableFile, read_stream, read_text
from codemode._util.steps import step
from codemode._util.tasks import log

MAX_BYTES = 64 << 20
MAX_DEPTH = 200
MAX_ALIASED_VALUES = 1_000_000

OBJECT = (dict, Mapping)  # The first is far quicker to test for.

_MAX_HOPS = 32
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# OpenAPI asks for YAML 1.2, in which dates, `no`, `=` and `1:30` are text. So is `007`, here.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,99})(\.\d*)?|(\.\d+))([eE][-+]?\d{1,2})?", re.ASCII)
_WORDS = {"": None, "~": None} | {
    spell(word): value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spell in (str.lower, str.title, str.upper)
}
_NAME_THE_FILE = "Name the JSON or YAML file itself, such as /openapi.json, not a page about it."
_HINTS = {
    r"(?m)^```": "Remove the Markdown fence.",
    "\xa0": "Replace the no-break spaces with plain ones.",
    r"(?m)^\s*/[/*]|,\s*[]}]": "JSON has no comments, and no comma after the last item.",
    r"(?m)^ *\t *[^\s\"{}\]]": "Indent with spaces, not tabs.",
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
        """The object that `node` is or refers to. `what` names it in an error."""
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


def is_true(flag: object) -> bool:
    """People put it in quotes, or write YAML 1.1's `yes`."""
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


def parse(source: str, data: bytes | None = None) -> Any:
    """With no `data`, `source` is the path of a file."""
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
        return _from_yaml(text)
    except json.JSONDecodeError as error:
        line, column, problem = error.lineno, error.colno, f"not valid JSON: {error.msg}"
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        line, column = error.problem_mark.line + 1, error.problem_mark.column + 1
        problem = f"not usable YAML: {error.problem}"
    except yaml.reader.ReaderError as error:
        before = text[: text.find(chr(error.character))]
        line, column = before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1
        problem = f"YAML does not allow the character U+{error.character:04X}. Remove it"
    except (RecursionError, ValueError) as error:
        raise OpenAPIError(f"{source} is nested too deep, or has a huge number.") from error
    near = "\n".join(text.split("\n", line)[max(line - 2, 0) : line])
    hint = next((f" {hint}" for sign, hint in _HINTS.items() if re.search(sign, near[-500:])), "")
    raise OpenAPIError(f"{source}, line {line}, column {column}: {problem}.{hint}")


@dataclass(slots=True)
class _Collection:
    value: Any
    anchor: str | None = None
    count_before: int = 0
    key: str | None = None
    own_keys: set[str] = field(default_factory=set)

    def add(self, value: Any) -> str:
        """Take the next item, key or value. Give what is wrong with it, if anything is."""
        if type(self.value) is list:
            self.value.append(value)
        elif self.key is None:
            if isinstance(value, dict | list):
                return "a key must be text. Put it in quotes"
            self.key = str(value)
            if self.key in self.own_keys:
                log.warning("An OpenAPI document repeats the key %.80r. The last counts.", self.key)
            self.own_keys.add(self.key)
        elif self.key == "<<":
            for merged in value if type(value) is list else [value]:
                for key, item in merged.items() if type(merged) is dict else ():
                    self.value.setdefault(key, item)
            self.key = None
        else:
            self.value[self.key], self.key = value, None
        return ""


def _from_yaml(text: str) -> Any:
    """Built from the parser's events, as the library's own builder bounds no depth or alias."""
    stack = [_Collection([])]
    anchors: dict[str, tuple[Any, int]] = {}
    count = aliased = 0
    value: Any
    event: Any
    for event in yaml.parse(text, _LOADER):
        step()
        kind, parent, problem = type(event), stack[-1], ""
        is_key = parent.key is None and type(parent.value) is dict
        if kind is yaml.ScalarEvent:
            is_plain = event.implicit[0] or str(event.tag).endswith((":int", ":float", ":bool"))
            value, count = (
                _scalar(event.value) if is_plain and not is_key else event.value,
                count + 1,
            )
            if event.anchor:
                anchors[event.anchor] = value, 1
        elif kind is yaml.AliasEvent:
            value, size = anchors.get(event.anchor, (None, 0))
            count, aliased = count + size, aliased + size
            if not size:
                problem = f"*{event.anchor} is not defined before it, or contains itself"
            elif aliased > MAX_ALIASED_VALUES:
                problem = f"its aliases stand for over {MAX_ALIASED_VALUES:,} values"
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            stack.append(
                _Collection({} if kind is yaml.MappingStartEvent else [], event.anchor, count)
            )
            if len(stack) <= MAX_DEPTH:
                continue
            problem = f"it is nested over {MAX_DEPTH} deep"
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            value, count = stack.pop().value, count + 1
            if parent.anchor:
                anchors[parent.anchor] = value, count - parent.count_before
        else:
            continue
        if problem := problem or stack[-1].add(value):
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
    documents = [each for each in stack[0].value if each is not None]
    if len(documents) > 1:
        raise yaml.MarkedYAMLError(
            problem="`---` parts it into several documents. Keep one", problem_mark=event.start_mark
        )
    return documents[0] if documents else None


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    return text
