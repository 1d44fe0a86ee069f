"""What the launcher loads for its workers, which can open no file. `pathlib` is slow to import."""

from importlib.machinery import PathFinder
from typing import Any

GUEST = __file__.removesuffix("loading.py") + "guest/"


def guest_file(name: str) -> bytes:
    with open(GUEST + name, "rb") as file:  # noqa: PTH123
        return file.read()


def bare_extension(package: str, name: str) -> Any:
    """A package's compiled module, without the slow imports of its `__init__`."""
    found = PathFinder.find_spec(package)
    spec = found and PathFinder.find_spec(f"{package}.{name}", found.submodule_search_locations)
    if not (spec and spec.loader and (module := spec.loader.create_module(spec))):
        raise ModuleNotFoundError(f"codemode needs the package {package}", name=package)
    spec.loader.exec_module(module)
    return module
