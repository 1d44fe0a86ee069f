"""JSON Schema: references, validation, and declarations in TypeScript."""
