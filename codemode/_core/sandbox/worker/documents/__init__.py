"""The parsers behind guest/documents.js. Each is imported by the first call that needs it."""

import json
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

MAX_DEPTH = 200

MODULES = (
    *(f"{__name__}.{name}" for name in ("csv", "csv_layout", "html", "html_text", "xml")),
    *(f"{__name__}.{name}" for name in ("yaml", "yaml_writer")),
    *("csv", "_csv", "pyexpat", "selectolax", "selectolax.lexbor", "bisect", "_bisect"),
    *("ryml", "ryml.ryml", "ryml._ryml", "ryml.version", "__future__"),
    *("codemode._core.util.yaml", "codemode._core.util.yaml_syntax"),
)
"""All that the parsers import, and the launcher has not."""

# The libraries import these for functions that are not used here. Each would bring a dozen others.
_STAND_INS: dict[str, dict[str, object]] = {
    "logging": {"getLogger": lambda name: None},
    "deprecation": {"deprecated": lambda **notice: lambda function: function},
}


class Malformed(Exception):
    """Its message is for the model."""


def column_keys(header: Sequence[str | None]) -> list[str]:
    """Give each column a key, so that none is lost for want of a name of its own."""
    names = [f"column_{n}" if name is None else name for n, name in enumerate(header, 1)]
    taken, repeats, keys = set(names), dict[str, int](), []
    for name in names:
        key = name
        while name in repeats and key in taken:
            repeats[name] += 1
            key = f"{name}_{repeats[name]}"
        repeats.setdefault(name, 1)
        taken.add(key)
        keys.append(key)
    return keys


def run(request: str) -> str:
    """`[format, function, arguments...]` gives JSON, "!" and a message, or "" if memory ran out."""
    try:
        name, function, *arguments = json.loads(request)
        result: str = getattr(_parser(name), function)(*arguments)
        return result
    except Malformed as error:
        return "!" + json.dumps(str(error))
    except MemoryError:
        return ""


def _parser(name: str) -> ModuleType:
    sys.dont_write_bytecode = True  # A worker that writes a file is killed.
    for module, contents in _STAND_INS.items():
        if module not in sys.modules:
            sys.modules[module] = ModuleType(module)
            vars(sys.modules[module]).update(contents)
    return import_module(f"{__name__}.{name}")
