"""Run cells from tests, and fuzz tool dispatch. Needs the `testing` extra."""
