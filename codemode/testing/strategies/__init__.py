"""Hypothesis strategies for arguments, values, schemas and whole cells."""

from codemode._core.util.extras import needs_extra

with needs_extra("testing"):
    from codemode.testing.strategies._arguments import CannotGenerate, arguments, invalid_arguments
    from codemode.testing.strategies._cells import CellExample, call_source, cells
    from codemode.testing.strategies._data import schemas, values

__all__ = [
    "CannotGenerate",
    "CellExample",
    "arguments",
    "call_source",
    "cells",
    "invalid_arguments",
    "schemas",
    "values",
]
