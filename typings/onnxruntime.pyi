from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

class SessionOptions:
    intra_op_num_threads: int

class NodeArg:
    name: str

class InferenceSession:
    def __init__(
        self, path: PathLike[str], options: SessionOptions, providers: Sequence[str], /
    ) -> None: ...
    def get_inputs(self) -> list[NodeArg]: ...
    def run(self, names: None, inputs: Mapping[str, Any], /) -> list[Any]: ...
