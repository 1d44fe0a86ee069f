"""Says what to install when an optional package is missing, or of the wrong version."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from codemode._core.errors import CodemodeError


class MissingExtra(CodemodeError, ImportError):
    pass


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of the packages that `extra` installs."""
    try:
        yield
    except MissingExtra:
        raise
    except ImportError as error:
        package = (error.name or "a package").partition(".")[0]
        is_installed = sys.modules.get(package) is not None
        needed = f"another version of {package} ({error})" if is_installed else package
        raise MissingExtra(
            f"This needs {needed}, from codemode's {extra!r} extra. "
            f'In a clone of codemode, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
