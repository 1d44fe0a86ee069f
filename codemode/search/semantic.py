"""Ranks tools by the meaning of a query as well as by its words."""

import hashlib
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import anyio
import anyio.to_thread
import numpy as np
from numpy.typing import NDArray

from codemode._core.catalog.index import as_words
from codemode._core.catalog.ranking import Ranker
from codemode._core.tools.tool import Tool, is_async
from codemode._core.tools.values import well_formed
from codemode._core.util.steps import in_steps, stepwise
from codemode._core.util.text import first_sentence
from codemode.search.cache import VectorCache, default_folder
from codemode.search.model import Model, locate

T = TypeVar("T")
Embed: TypeAlias = Callable[[list[str]], Any | Awaitable[Any]]
Vectors: TypeAlias = NDArray[np.float32]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TEXT_LENGTH = 1000
MAX_SENTENCE_LENGTH = 200
TOOLS_IN_A_BATCH = 16

# How much words count, where meaning counts the rest.
_USUAL_WEIGHT, _UNSURE_WEIGHT, _FOREIGN_WEIGHT = 0.1, 0.3, 1 - 1e-6
_MANY_UNKNOWN = 0.3

_UNEVEN = "its vectors differ in length. If it has changed, give another cache_key"
_STORED = np.dtype("<f2")
_WORD = re.compile(r"[^\W\d_a-zA-Z]|[^\W\d_]{3,}")


class Semantic(Ranker):
    """Mixes an embedding model with BM25. If the model cannot be had, BM25 goes on alone.

    Args:
        model: A name on Hugging Face, or a folder, with `tokenizer.json` and an ONNX model. Or a
            function, sync or async, that gives a vector for each text in a list.
        wait_seconds: How long a search waits for vectors before it uses words alone, and says so.
            With `None`, it waits until they are ready.
        multilingual: Whether the model reads other languages than English. If not, their queries
            are ranked by words first.
        cache_folder: Where vectors are kept. By default, `codemode` in the user's cache folder.
        cache_key: Names the model behind a function, whose vectors are otherwise kept in memory.
        on_progress: Is called with the number of tools that have been embedded, and their total.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Embed = DEFAULT_MODEL,
        *,
        wait_seconds: float | None = 10,
        multilingual: bool = False,
        cache_folder: str | os.PathLike[str] | None = None,
        cache_key: str | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> None:
        if not (model and isinstance(model, str | os.PathLike)) and not callable(model):
            raise TypeError(f"model is a name, a folder or a function of texts, not {model!r}.")
        if not (wait_seconds is None or isinstance(wait_seconds, int | float)):
            raise TypeError(f"wait_seconds is a number or None, not {wait_seconds!r}.")
        if wait_seconds is not None and not wait_seconds >= 0:
            raise ValueError(f"wait_seconds is 0 or more, not {wait_seconds!r}.")
        if not (on_progress is None or callable(on_progress)):
            raise TypeError(f"on_progress is a function of (done, total), not {on_progress!r}.")
        self._wait_seconds = wait_seconds
        self._source = Path(model) if isinstance(model, os.PathLike) else model
        self._embed: Embed | None = model if callable(model) else None
        self._name = getattr(model, "__name__", "a function") if callable(model) else str(model)
        self._fingerprint = cache_key or ""
        self._is_multilingual, self._on_progress = multilingual, on_progress
        folder = Path(cache_folder) if cache_folder else default_folder()
        self._cache = VectorCache(None if callable(model) and not cache_key else folder)

    async def _load(self) -> None:
        if self._embed or callable(source := self._source):
            return
        files = await in_steps(lambda: locate(source))
        model = await _in_thread(lambda: Model(*files))
        self._embed, self._fingerprint = model, model.fingerprint

    async def _prepare(self, tools: Sequence[Tool], turn: anyio.Lock) -> Vectors:
        keys = await in_steps(lambda: list(map(self._key, stepwise(tools))))
        vectors = await in_steps(lambda: self._cache.read(keys))
        missing = [(key, tool) for key, tool in zip(keys, tools, strict=True) if key not in vectors]
        for at in range(0, len(missing), TOOLS_IN_A_BATCH):
            self._report(at, len(missing))
            async with turn:
                vectors |= await self._add(dict(missing[at : at + TOOLS_IN_A_BATCH]))
        if missing:
            self._report(len(missing), len(missing))
        return await _in_thread(lambda: _matrix([vectors[key] for key in keys]))

    async def _order(
        self, query: str, prepared: Sequence[Vectors], by_words: Sequence[float]
    ) -> Iterable[int]:
        (vector,) = await self._vectors([well_formed(query)])
        return await _in_thread(lambda: self._mixed(query, vector, prepared, by_words))

    def _mixed(
        self, query: str, vector: Vectors, prepared: Sequence[Vectors], by_words: Sequence[float]
    ) -> Iterable[int]:
        if any(matrix.shape[1] != len(vector) for matrix in prepared):
            raise ValueError(_UNEVEN)
        # Not `@`, which would wake the threads of BLAS.
        meaning = np.concatenate([np.einsum("ij,j->i", matrix, vector) for matrix in prepared])
        words, weight = np.array(by_words), self._weight_of_words(query)
        scores = (1 - weight) * meaning.clip(0) + weight * words / (words.max() or 1)
        return map(int, np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)])

    def _weight_of_words(self, query: str) -> float:
        """Weigh words more where the model does not know them, or does not read their language."""
        if self._is_multilingual:
            return _USUAL_WEIGHT
        words, model = _WORD.findall(query), self._embed
        foreign = sum(not word.isascii() for word in words)
        unknown = foreign
        if isinstance(model, Model):
            unknown += sum(word.isascii() and not model.knows(word) for word in words)
        has_many = unknown > _MANY_UNKNOWN * len(words)
        if foreign and has_many:
            return _FOREIGN_WEIGHT
        return _UNSURE_WEIGHT if foreign or has_many else _USUAL_WEIGHT

    def _key(self, tool: Tool) -> bytes:
        content = f"{self._fingerprint}\0{tool.name}\0{tool.description[:MAX_TEXT_LENGTH]}"
        return hashlib.blake2b(content.encode(errors="replace"), digest_size=16).digest()

    async def _add(self, tools: dict[bytes, Tool]) -> dict[bytes, bytes]:
        """Embed tools. A long description drowns the purpose, so its first sentence counts too."""
        known = await in_steps(lambda: self._cache.read(list(tools)))  # By another, meanwhile.
        if not (tools := {key: tool for key, tool in tools.items() if key not in known}):
            return known
        pairs = [_texts(tool) for tool in tools.values()]
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        found = dict(zip(texts, await self._vectors(texts), strict=True))
        means = _unit(np.array([found[whole] + found[brief] for whole, brief in pairs]))
        added = {key: row.tobytes() for key, row in zip(tools, means.astype(_STORED), strict=True)}
        await _in_thread(lambda: self._cache.write(added))
        return known | added

    async def _vectors(self, texts: list[str]) -> Vectors:
        embed = self._embed
        assert embed
        given: Any
        if isinstance(embed, Model):
            given = await _in_thread(lambda: embed(texts))
        else:  # It may hang, so its thread is not waited for.
            given = embed(texts) if is_async(embed) else await in_steps(lambda: embed(texts))
        vectors = np.array(list(await given if inspect.isawaitable(given) else given), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size:
            raise ValueError(f"for {len(texts)} texts, it gave an array of shape {vectors.shape}")
        if not np.isfinite(vectors).all():
            raise ValueError("it gave a vector that is not finite")
        return _unit(vectors)

    def _report(self, done: int, total: int) -> None:
        if self._on_progress:
            self._on_progress(done, total)


def _texts(tool: Tool) -> tuple[str, str]:
    name, description = as_words(tool.name), tool.description[:MAX_TEXT_LENGTH].strip()
    sentence = first_sentence(description)[:MAX_SENTENCE_LENGTH]
    whole, brief = (" ".join(f"{name}: {text}".split()) for text in (description, sentence))
    return well_formed(whole), well_formed(brief)


def _unit(vectors: Vectors) -> Vectors:
    lengths: Vectors = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.where(lengths, lengths, 1)).astype(np.float32)


def _matrix(rows: list[bytes]) -> Vectors:
    if len(set(map(len, rows))) > 1:
        raise ValueError(_UNEVEN)
    return np.frombuffer(b"".join(rows), _STORED).reshape(len(rows), -1).astype(np.float32)


async def _in_thread(function: Callable[[], T]) -> T:
    """Run it in a thread and always wait: native code that runs on can abort Python's exit."""
    return await anyio.to_thread.run_sync(function, limiter=anyio.CapacityLimiter(1))
