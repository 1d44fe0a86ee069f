"""The parsers behind guest/documents.js. Each is imported by the first call that needs it."""

import json
import sys
from importlib import import_module
from types import ModuleType

MAX_DEPTH = 200

MODULES = (
    *(f"{__name__}.{name}" for name in ("csv", "html", "xml", "yaml")),
    *("csv", "_csv", "pyexpat", "selectolax", "selectolax.lexbor", "yaml"),
    *(f"yaml.{name}" for name in ("_yaml", "composer", "constructor", "cyaml", "dumper")),
    *(f"yaml.{name}" for name in ("emitter", "error", "events", "loader", "nodes", "parser")),
    *(f"yaml.{name}" for name in ("reader", "representer", "resolver", "scanner", "serializer")),
    *("yaml.tokens", "base64", "datetime", "_datetime"),
)
"""All that the parsers import, and the launcher has not."""


class Malformed(Exception):
    """Its message is for the model."""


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
    if "logging" not in sys.modules:
        # selectolax makes a logger that only its editing methods use. The real module would
        # bring a dozen others with it.
        sys.modules["logging"] = stand_in = ModuleType("logging")
        vars(stand_in)["getLogger"] = lambda name: None
    return import_module(f"{__name__}.{name}")
