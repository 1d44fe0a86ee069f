"""What the model knows of its tools: JSON Schema as TypeScript, and the text of `exec`.

`reader` turns a schema into the types of `nodes`, `linking` tells which named types are equal,
`names` gives each a name, and `printer` writes them out.
"""

# For the layers above. With no `__all__`, none of this is public.
from codemode.declarations.brief import signature as signature
from codemode.declarations.brief import type_text as type_text
from codemode.declarations.declare import declare as declare
from codemode.declarations.declare import declare_tool as declare_tool
from codemode.declarations.description import Description as Description
from codemode.declarations.description import describe_exec as describe_exec
from codemode.declarations.guide import SEARCH_TOOL as SEARCH_TOOL
