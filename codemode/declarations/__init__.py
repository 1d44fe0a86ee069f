"""What the model knows of its tools: JSON Schema as TypeScript, and the text of `exec`.

`reader` turns a schema into the types of `nodes`, `linking` tells which named types are equal,
`names` gives each a name, and `printer` writes them out.
"""

from codemode.declarations.brief import signature, type_text
from codemode.declarations.declare import declare, declare_tool
from codemode.declarations.description import Description, describe_exec
from codemode.declarations.guide import SEARCH_TOOL

__all__ = [
    "SEARCH_TOOL",
    "Description",
    "declare",
    "declare_tool",
    "describe_exec",
    "signature",
    "type_text",
]
