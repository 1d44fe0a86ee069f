"""Turns names and prose into terms, and ranks tools against a query's terms by BM25."""

import itertools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import Stemmer

from codemode._core.tools.tool import Tool
from codemode._core.util.spelling import letters
from codemode._core.util.steps import step

MAX_DESCRIPTION_LENGTH = 4000
MAX_PARAMETERS = 100
MAX_QUERY_TERMS = 64

_K1, _B = 1.2, 0.75
_NAME_WEIGHT = 3
_SYNONYM_WEIGHT = 0.5

_MAX_WORD = 40
_MAX_CACHED_LENGTH, _MAX_CACHED = 40, 1 << 15
_MAPPING = dict, Mapping  # The first is far quicker to check.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Scripts that write no spaces, and Korean, whose words take endings, are read in pairs.
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\s!-/:-@\[-`{{-~\u2000-\u2bff\u3000-\u303f{_UNSPACED}]+")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

_STOP_WORDS = frozenset(
    """
    a about also am an and any are as at be been but by can could did do does for from had has have
    how i if in into is it its just m me my need of on or our please s should so some t than that
    the their them then there these they this those to us ve want was we were what when where which
    who why will with would you your
    """.split()  # noqa: SIM905
)
# What people say for what tools are called. Each word stands for the others in its group.
_ALIKE = """
    create add new make, delete remove, update edit modify change, get read fetch retrieve show,
    search find, directory folder, issue ticket bug, configuration settings, image picture photo,
    execute run
"""
_SHORT_FOR = {
    "config": "configuration",
    "db": "database",
    "dir": "directory",
    "doc": "document",
    "env": "environment",
    "info": "information",
    "mr": "merge request",
    "msg": "message",
    "org": "organization",
    "pr": "pull request",
    "repo": "repository",
}


class Index:
    """The tools of one source. It never changes: a source that changes gets a new one."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = sorted(tools, key=lambda tool: tool.name)
        self.by_spelling: defaultdict[str, list[Tool]] = defaultdict(list)
        self.postings: defaultdict[str, dict[int, float]] = defaultdict(dict)
        documents = [_document(tool) for tool in self.tools]
        lengths = [sum(counts.values()) for counts in documents]
        average = sum(lengths) / len(lengths) if any(lengths) else 1
        for number, (tool, counts) in enumerate(zip(self.tools, documents, strict=True)):
            step()
            damping = _K1 * (1 - _B + _B * lengths[number] / average)
            for term, count in counts.items():
                self.postings[term][number] = count * (_K1 + 1) / (count + damping)
            for name in {tool.name, tool.name.rpartition("__")[2]}:
                self.by_spelling[letters(name)].append(tool)


def named(query: str, indexes: Sequence[Index]) -> list[Tool]:
    """The tools whose name the query is, the closest spelling first."""
    name = query.strip().removeprefix("tools.")
    spelling = letters(name)
    found = [tool for index in indexes for tool in index.by_spelling.get(spelling, ())]
    return sorted(found, key=lambda tool: (tool.name != name, letters(tool.name) != spelling))


def scored(query: str, indexes: Sequence[Index]) -> list[float]:
    """For all the indexes' tools in a row. One that shares no term with the query has 0."""
    count = sum(len(index.tools) for index in indexes)
    scores = [[0.0] * len(index.tools) for index in indexes]
    for term, weight in _weighted_terms(query).items():
        postings = [index.postings.get(term, {}) for index in indexes]
        holders = sum(map(len, postings))
        rarity = weight * math.log(1 + (count - holders + 0.5) / (holders + 0.5))
        for totals, found in zip(scores, postings, strict=True):
            for number, strength in found.items():
                totals[number] += rarity * strength
    return list(itertools.chain.from_iterable(scores))


def as_words(name: str) -> str:
    return _HUMP.sub(" ", " ".join(_WORD.findall(name)))


def _weighted_terms(query: str) -> dict[str, float]:
    said = list(dict.fromkeys(terms(query)))[:MAX_QUERY_TERMS]
    guessed = [other for term in said for other in alike(term)]
    return dict.fromkeys(guessed, _SYNONYM_WEIGHT) | dict.fromkeys(said, 1)


_documents: WeakKeyDictionary[Tool, Counter[str]] = WeakKeyDictionary()


def _document(tool: Tool) -> Counter[str]:
    """Kept for each tool, so that a provider's change costs little for the tools that stay."""
    if (counts := _documents.get(tool)) is None:
        step()
        parameters = itertools.islice(_parameter_names(tool.input_schema, depth=3), MAX_PARAMETERS)
        prose = " ".join([tool.description[:MAX_DESCRIPTION_LENGTH], *parameters])
        counts = Counter(terms(tool.name) * _NAME_WEIGHT + terms(prose))
        _documents[tool] = counts
    return counts


def _parameter_names(schema: Any, depth: int) -> Iterator[str]:
    if not depth or not isinstance(schema, _MAPPING):
        return
    parts: list[Any] = []
    for keyword in ("properties", "$defs", "definitions", "allOf", "anyOf", "oneOf"):
        if (value := schema.get(keyword)) is None:
            continue
        if isinstance(value, _MAPPING):
            parts += value.values()
            if keyword == "properties":
                yield from (str(name)[:100] for name in value)
        elif isinstance(value, list):
            parts += value
    for part in parts[:MAX_PARAMETERS]:
        if isinstance(part, _MAPPING) and part.get("type") in ("object", None):
            yield from _parameter_names(part, depth - 1)


def terms(text: str) -> list[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    chunks = text.replace("_", " ").split()
    return list(itertools.chain.from_iterable(map(_terms_by_chunk.__getitem__, chunks)))


def alike(term: str) -> list[str]:
    return _groups().get(term, [])


def _terms_of(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED.match(word):
        return (*word, *(word[at : at + 2] for at in range(len(word) - 1)))
    parts = _HUMP.split(word)
    if len(parts) > 1:
        parts.append(word)  # "GitHub" is also "github".
    spelt_out = " ".join(_SHORT_FOR.get(part.removesuffix("s"), part) for part in map(_fold, parts))
    return tuple(_stem(part) for part in spelt_out.split() if part not in _STOP_WORDS)


class _TermsByChunk(dict[str, tuple[str, ...]]):
    """Of the text between two spaces. Cells choose what it holds, so it is bounded."""

    def __missing__(self, chunk: str) -> tuple[str, ...]:
        found = tuple(term for word in _WORD.findall(chunk) for term in _terms_of(word[:500]))
        if len(chunk) <= _MAX_CACHED_LENGTH:
            if len(self) >= _MAX_CACHED:
                self.clear()
            self[chunk] = found
        return found


_terms_by_chunk = _TermsByChunk()


def _fold(word: str) -> str:
    """Without case, accents or stray punctuation."""
    word = word[:_MAX_WORD].casefold()
    if word.isascii():
        return word
    letters = unicodedata.normalize("NFD", word)
    return "".join(c for c in letters if unicodedata.category(c) in ("Ll", "Lo", "Lm", "Mc", "Nd"))


def _stem(word: str) -> str:
    # A stemmer may not be shared between threads, and is cheap to make.
    stemmer = Stemmer.Stemmer("russian" if "\u0400" <= word[0] <= "\u04ff" else "english", 0)
    return stemmer.stemWord(word)


@lru_cache(maxsize=1)
def _groups() -> dict[str, list[str]]:
    groups = [terms(group) for group in _ALIKE.split(",")]
    return {term: [other for other in group if other != term] for group in groups for term in group}
