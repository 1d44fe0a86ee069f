"""Which tools a request offers, and which the model may call."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

from codemode import Session, Tool, ToolCall
from codemode._core.catalog.catalog import Catalog
from codemode._core.formats.neutral import Spec
from codemode._core.formats.offer import _direct_spec, offer
from codemode._core.interface import Host
from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.util.tasks import log
from codemode.agent.model import Discovery, Item, Request, ToolSpec, is_load

SEARCH = "tool_search"
_ROOM_FOR_LOADS = 32
"""Where a model takes fewer tools than there are, this many of its places are for loaded ones."""


class _Entry(NamedTuple):
    spec: ToolSpec
    digest: str
    """Of the spec. A tool whose digest changes must be loaded again."""


class Toolbox:
    """With no `discovery`, it offers `exec`, `wait` and the tools that no cell may call."""

    def __init__(
        self, session: Session, discovery: Discovery | None, max_tools: int | None
    ) -> None:
        self._session, self._discovery, self._max_tools = session, discovery, max_tools
        self._catalog = Host.catalog_of(session)
        self._tools: dict[str, Tool] = {}
        self._entries: dict[Tool, _Entry | None] = {}
        self._listed: list[ToolSpec] = []
        self._deferred: dict[str, _Entry] = {}

    def refresh(self) -> None:
        """Follow the providers' changes."""
        catalog, known = self._catalog, self._entries
        if not self._discovery:
            self._listed = list(map(_as_offered, offer(catalog, (), freeform=True)))
            return
        tools = {name: tool for name, tool in catalog.available().items() if tool.callers != "cell"}
        tools |= {name: tool for name in catalog.for_model_alone() if (tool := catalog.find(name))}
        if tools == self._tools:
            return
        self._tools = tools
        self._entries = {
            tool: known[tool] if tool in known else _entry(catalog, name)
            for name, tool in self._tools.items()
        }
        listed = dict.fromkeys(self._names_to_list())
        self._listed = self._specs(listed)
        self._deferred = {
            entry.spec.name: entry
            for name, tool in self._tools.items()
            if name not in listed and (entry := self._entries[tool])
        }

    def _names_to_list(self) -> list[str]:
        declared = self._catalog.for_model_alone()  # No search finds these.
        room = self._session.limits.max_description_tokens * BYTES_PER_TOKEN
        for name in self._session.tools(deferred=False):
            # The description may have room for a tool only in brief, and a spec is always whole.
            size = sum(len(json.dumps(asdict(spec))) for spec in self._specs([name]))
            if size <= room or not self._catalog.description.is_partial:
                declared.append(name)
                room -= size
        if self._max_tools and len(self._tools) > self._max_tools:
            declared = declared[: max(0, self._max_tools - _ROOM_FOR_LOADS - 1)]
        return [*declared, SEARCH]

    def _latest_loaded(self, items: list[Item]) -> list[str]:
        """As many loaded tools as the model has room for, in the order of their loading."""
        loaded = self.loaded(items)
        if self._max_tools is None:
            return loaded
        latest = set(self.loaded(items[::-1])[: self._max_tools - len(self._listed)])
        return [name for name in loaded if name in latest]

    def request(self, instructions: str, items: list[Item]) -> Request:
        """Loads of tools that have since changed or gone are left out of its input."""
        narrowed = (self._narrowed(item) if is_load(item) else item for item in items)
        input = [item for item in narrowed if item]
        if self._discovery == "native":
            tools, deferred = self._listed, [entry.spec for entry in self._deferred.values()]
        else:
            loaded = [self._deferred[name].spec for name in self._latest_loaded(input)]
            tools, deferred = [*self._listed, *loaded], []
        return Request(instructions=instructions, input=input, tools=tools, deferred_tools=deferred)

    def loaded(self, items: list[Item]) -> list[str]:
        names = (name for item in items if is_load(item) for name in self._still_loaded(item))
        return list(dict.fromkeys(names))

    def load(self, names: Iterable[str], **origin: str) -> list[Item]:
        """Make the item that loads the deferred tools among `names`, if there are any."""
        tools = [name for name in dict.fromkeys(names) if name in self._deferred]
        digests = [self._deferred[name].digest for name in tools]
        item = {"type": "tool_load", "tools": tools, "digests": digests, **origin}
        return [item] if tools else []

    def found_by(self, call: ToolCall) -> list[str] | None:
        """The names that a search gave. `None` for another call, or a result of another shape."""
        matches = call.output.get("tools") if isinstance(call.output, dict) else call.output
        if call.name != SEARCH or not isinstance(matches, list):
            return None
        names = [str(each.get("name") if isinstance(each, dict) else each) for each in matches]
        return [spec.name for spec in self._specs(names)]

    def refusal(self, name: str, items: list[Item]) -> str | None:
        """Why the model may not call this, if it may not."""
        listed = [spec.name for spec in self._listed]
        if name in listed or name in self.loaded(items):
            return None
        if not self._discovery:
            advice = f"Call tools from a cell: send {listed[0]} `await tools.name({{}})`."
        elif name in self._deferred:
            return f"{name} is not loaded, so it was not run. Search for it, then call it again."
        else:
            advice = "Search for the one you need." if self._deferred else "Use one of the list."
        return f"There is no tool named {name[:100]!r} here, so nothing was run. {advice}"

    def tool(self, name: str) -> Tool | None:
        return None if name in self._catalog.layout.reserved_names else self._catalog.find(name)

    def _specs(self, cell_names: Iterable[str]) -> list[ToolSpec]:
        entries = (self._entries[self._tools[name]] for name in cell_names if name in self._tools)
        return [entry.spec for entry in entries if entry]

    def _still_loaded(self, load: Item) -> list[str]:
        return [
            name
            for name, digest in zip(load["tools"], load["digests"], strict=True)
            if name in self._deferred and self._deferred[name].digest == digest
        ]

    def _narrowed(self, load: Item) -> Item | None:
        kept = self.load(self._still_loaded(load))
        return load | kept[0] if kept else None


def _entry(catalog: Catalog, name: str) -> _Entry | None:
    try:
        spec = _as_offered(_direct_spec(catalog, name, freeform=True))
    except ValueError as error:
        log.warning("%s It is left out.", error)
        return None
    return _Entry(spec, hashlib.sha256(json.dumps(asdict(spec)).encode()).hexdigest()[:16])


def _as_offered(spec: Spec) -> ToolSpec:
    return ToolSpec(
        name=spec.name,
        description=spec.description,
        parameters=spec.parameters,
        is_freeform=spec.prefers_text,
    )
