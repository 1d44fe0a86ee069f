"""Lets a worker, which can open no file, import modules that most cells never need.

The launcher reads their code and maps their libraries. Only a worker that imports one runs it.
"""

import sys
from collections.abc import Iterable
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType


def preload(names: Iterable[str]) -> None:
    """List a package before its modules. What is built in, or not installed, is passed over."""
    specs: dict[str, ModuleSpec] = {}
    for name in names:
        if name in sys.modules or name in sys.builtin_module_names:
            continue
        package = name.rpartition(".")[0]
        parent = specs.get(package) or getattr(sys.modules.get(package), "__spec__", None)
        if package and not parent:
            continue
        spec = PathFinder.find_spec(name, parent and parent.submodule_search_locations)
        if spec and isinstance(spec.loader, ExtensionFileLoader):
            spec.loader = _Mapped(spec)
        elif spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Read(name, spec.loader.path)
        else:
            continue
        specs[name] = spec
    sys.meta_path.insert(0, _Finder(specs))


class _Finder:
    def __init__(self, specs: dict[str, ModuleSpec]) -> None:
        self._specs = specs

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return self._specs.get(name)


class _Read(SourceFileLoader):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        self._code = super().get_code(name)

    def get_code(self, fullname: str | None) -> CodeType | None:
        return self._code


class _Mapped(ExtensionFileLoader):
    def __init__(self, spec: ModuleSpec) -> None:
        super().__init__(spec.name, str(spec.origin))
        self._module = super().create_module(spec)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module
