"""JSON Schema as TypeScript.

`reader` turns a schema into the types of `nodes`, `names` names those that a `$ref` points at,
and `printer` writes them out. `declare` does all that for a tool.
"""
