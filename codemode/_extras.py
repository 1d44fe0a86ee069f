"""Says what to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ImportError):
    pass


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of the packages that `extra` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name}, from codemode's {extra!r} extra. "
            f'In a clone of codemode, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
