"""Lets pydantic read `typing.TypedDict` on Python 3.11.

It refuses that class because such a dict does not record its bases, from which only pydantic's own
config and validators would be inherited. Its fields are all there.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, is_typeddict

_patching = threading.RLock()


@contextmanager
def any_typed_dict() -> Iterator[None]:
    if sys.version_info >= (3, 12):
        yield
        return
    from pydantic._internal import _decorators, _generate_schema

    with _patching:
        supported, get_bases = _generate_schema._SUPPORTS_TYPEDDICT, _decorators.get_bases

        def known_bases(tp: Any) -> tuple[Any, ...]:
            return getattr(tp, "__orig_bases__", ()) if is_typeddict(tp) else get_bases(tp)

        _generate_schema._SUPPORTS_TYPEDDICT, _decorators.get_bases = True, known_bases
        try:
            yield
        finally:
            _generate_schema._SUPPORTS_TYPEDDICT, _decorators.get_bases = supported, get_bases
