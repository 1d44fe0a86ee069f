"""The tables behind guest/intl. The launcher reads them, and a cell parses only those it uses."""

import os
from collections.abc import Callable
from typing import Any

_FOLDER = __file__.removesuffix("intl.py") + "guest/intl/data/"


def _read(name: str) -> bytes:
    with open(_FOLDER + name, "rb") as file:  # noqa: PTH123  (pathlib is slow to load)
        return file.read()


_TABLES = {name.removesuffix(".json"): _read(name) for name in os.listdir(_FOLDER)}  # noqa: PTH208

FUNCTIONS: dict[str, Callable[..., Any]] = {"intlTable": lambda name: _TABLES[name].decode()}
