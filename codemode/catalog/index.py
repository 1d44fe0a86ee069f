"""Ranks tools against a query by BM25."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from codemode.catalog.names import letters
from codemode.catalog.words import alike, terms
from codemode.tools.tool import Tool

MAX_DESCRIPTION_LENGTH = 4000
MAX_PARAMETERS = 100
MAX_QUERY_TERMS = 64

_K1, _B = 1.2, 0.75
_NAME_WEIGHT = 3
_SYNONYM_WEIGHT = 0.5


class Index:
    """The tools of one source. It never changes: a source that changes gets a new one."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = sorted(tools, key=lambda tool: tool.name)
        self.by_spelling: defaultdict[str, list[Tool]] = defaultdict(list)
        self.postings: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        documents = [_document(tool) for tool in self.tools]
        lengths = [sum(counts.values()) for counts in documents]
        average = sum(lengths) / len(lengths) if any(lengths) else 1
        for number, (tool, counts) in enumerate(zip(self.tools, documents, strict=True)):
            damping = _K1 * (1 - _B + _B * lengths[number] / average)
            for term, count in counts.items():
                self.postings[term].append((number, count * (_K1 + 1) / (count + damping)))
            for name in {tool.name, tool.name.rpartition("__")[2]}:
                self.by_spelling[letters(name)].append(tool)


def ranked(query: str, indexes: Sequence[Index]) -> Iterator[Tool]:
    """Tools of that name, then those that share a term with it, best first. Some come twice."""
    name = query.strip().removeprefix("tools.")
    spelling = letters(name)
    named = [tool for index in indexes for tool in index.by_spelling.get(spelling, ())]
    yield from sorted(named, key=lambda tool: (tool.name != name, letters(tool.name) != spelling))

    tools = list(itertools.chain.from_iterable(index.tools for index in indexes))
    scores = [[0.0] * len(index.tools) for index in indexes]
    for term, weight in _weighted_terms(query).items():
        postings = [index.postings.get(term, ()) for index in indexes]
        holders = sum(map(len, postings))
        rarity = weight * math.log(1 + (len(tools) - holders + 0.5) / (holders + 0.5))
        for totals, found in zip(scores, postings, strict=True):
            for number, strength in found:
                totals[number] += rarity * strength
    score = list(itertools.chain.from_iterable(scores))
    matches = itertools.compress(range(len(tools)), score)
    yield from map(tools.__getitem__, sorted(matches, key=score.__getitem__, reverse=True))


def _weighted_terms(query: str) -> dict[str, float]:
    said = list(dict.fromkeys(terms(query)))[:MAX_QUERY_TERMS]
    guessed = [other for term in said for other in alike(term)]
    return dict.fromkeys(guessed, _SYNONYM_WEIGHT) | dict.fromkeys(said, 1)


_documents: WeakKeyDictionary[Tool, Counter[str]] = WeakKeyDictionary()


def _document(tool: Tool) -> Counter[str]:
    """Kept for each tool, so that a provider's change costs little for the tools that stay."""
    if (counts := _documents.get(tool)) is None:
        parameters = itertools.islice(_parameter_names(tool.input_schema, depth=3), MAX_PARAMETERS)
        prose = " ".join([tool.description[:MAX_DESCRIPTION_LENGTH], *parameters])
        counts = Counter(terms(tool.name) * _NAME_WEIGHT + terms(prose))
        _documents[tool] = counts
    return counts


def _parameter_names(schema: Any, depth: int) -> Iterator[str]:
    if not depth or not isinstance(schema, Mapping):
        return
    parts: list[Any] = []
    for keyword in ("properties", "$defs", "definitions", "allOf", "anyOf", "oneOf"):
        if (value := schema.get(keyword)) is None:
            continue
        if isinstance(value, Mapping):
            parts += value.values()
            if keyword == "properties":
                yield from (str(name)[:100] for name in value)
        elif isinstance(value, list):
            parts += value
    for part in parts[:MAX_PARAMETERS]:
        if isinstance(part, Mapping) and part.get("type") in ("object", None):
            yield from _parameter_names(part, depth - 1)
