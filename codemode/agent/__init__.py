"""A small agent loop."""
