"""The one way to a handler, for direct and nested calls: validate, approve, admit, run, record."""
