"""What the model knows of its tools: JSON Schema as TypeScript, and the text of `exec`.

`reader` turns a schema into the types of `nodes`, `names` names those that a `$ref` points at,
and `printer` writes them out. `declare` does all that for a tool.
"""

# For the layers above. With no `__all__`, none of this is public.
from codemode.declarations.declare import declare as declare
from codemode.declarations.declare import declare_tool as declare_tool
from codemode.declarations.declare import signature as signature
from codemode.declarations.declare import type_text as type_text
from codemode.declarations.description import SEARCH_TOOL as SEARCH_TOOL
from codemode.declarations.description import Description as Description
from codemode.declarations.description import describe_exec as describe_exec
