"""Has a `Record` or a `CellResult` show itself in a notebook. They cannot import their own page."""

from codemode._core.history.record import Record, record_of
from codemode._core.results import CellResult


def _as_html(shown: Record | CellResult) -> str:
    from codemode._core.history.page import fragment  # Few hosts ever need it.

    return fragment(shown if isinstance(shown, Record) else record_of(shown))


def show_in_notebooks() -> None:
    for kind in Record, CellResult:
        setattr(kind, "_repr_html_", _as_html)  # noqa: B010
