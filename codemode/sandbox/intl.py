"""The tables behind guest/intl. The launcher reads them, and a cell parses only those it uses."""

import os
from collections.abc import Callable
from typing import Any

from codemode.sandbox.loading import GUEST, guest_file

_FOLDER = "intl/data/"
_TABLES = {
    name.removesuffix(".json"): guest_file(_FOLDER + name)
    for name in os.listdir(GUEST + _FOLDER)  # noqa: PTH208
}

FUNCTIONS: dict[str, Callable[..., Any]] = {"intlTable": lambda name: _TABLES[name].decode()}
