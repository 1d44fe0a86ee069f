"""What a caller is told of a name that no tool has."""

from codemode._core.catalog.catalog import Catalog
from codemode._core.schema.typescript.declare import signature
from codemode._core.util.spelling import MAX_COMPARED, nearest


def unknown_tool(name: str, catalog: Catalog) -> str:
    if reason := catalog.why_missing(name):
        return f"The tool {name[:100]!r} cannot be used. {reason}"
    names = catalog.resembling(name)
    if guess := nearest(name, names):
        advice = f"Did you mean {guess}? Signature: {signature(guess, names[guess])}"
    elif len(names) > MAX_COMPARED:
        advice = "ALL_TOOLS lists the tools."
    else:
        advice = f"The tools are: {', '.join(names)}." if names else "There are no tools."
    return f"There is no tool named {name[:100]!r}. {advice}"
