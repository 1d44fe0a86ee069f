"""A sentence embedding model, run by onnxruntime."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from codemode._core.util.extras import needs_extra

MAX_TOKENS = 128

_TOKENIZER = "tokenizer.json"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")


def locate(model: str | Path) -> tuple[Path, Path]:
    """Find the tokenizer and the weights. Only what is not on disk yet is downloaded."""
    folder = Path(model).expanduser()
    if isinstance(model, Path) or folder.is_dir() or model.startswith(("/", ".", "~")):
        files = _files(lambda name: folder / name if (folder / name).is_file() else None)
    else:
        files = _from_hub(model)
    if files is None:
        raise FileNotFoundError(f"it lacks {_TOKENIZER}, or one of {', '.join(_WEIGHTS)}")
    return files


def _from_hub(model: str) -> tuple[Path, Path] | None:
    with needs_extra("semantic"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

    def cached(name: str) -> Path | None:
        found = try_to_load_from_cache(model, name)
        return Path(found) if isinstance(found, str) else None

    def downloaded(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(model, name))
        except RemoteEntryNotFoundError:
            return None

    return _files(cached) or _files(downloaded)


def _files(find: Callable[[str], Path | None]) -> tuple[Path, Path] | None:
    tokenizer = find(_TOKENIZER)
    weights = tokenizer and next(filter(None, map(find, _WEIGHTS)), None)
    return (tokenizer, weights) if tokenizer and weights else None


class Model:
    """Any number of threads may share it."""

    def __init__(self, tokenizer: Path, weights: Path) -> None:
        with needs_extra("semantic"):
            import onnxruntime
            from tokenizers import Tokenizer, Truncation

        settings = Tokenizer.from_file(str(tokenizer))
        settings.padding, settings.truncation = None, Truncation(max_length=MAX_TOKENS)
        self._tokenizer = settings.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The other cores are for the host and its cells.
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self.fingerprint = f"{_checksum(tokenizer)} {_checksum(weights)}"

    def __call__(self, texts: Sequence[str]) -> list[Any]:
        """Embed one text at a time: in a quantised model, a vector would depend on its batch."""
        return [self._embed(text) for text in texts]

    def knows(self, word: str) -> bool:
        """Say whether the vocabulary has the word whole."""
        return len(self._tokenizer.encode(word, add_special_tokens=False)) == 1

    def _embed(self, text: str) -> Any:
        encoded = self._tokenizer.encode(text)
        given = {
            "input_ids": encoded.ids,
            "attention_mask": encoded.attention_mask,
            "token_type_ids": encoded.type_ids,
        }
        inputs = {name: np.array([given[name]], np.int64) for name in self._inputs}
        output = self._session.run(None, inputs)[0][0]
        return output.mean(axis=0) if output.ndim == 2 else output


def _checksum(path: Path) -> str:
    """Sum a file up to tell models apart. It is far quicker than a digest."""
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return f"{stream.tell()}:{checksum}"
