"""Saved cells as tools. `cell_file` is their format, and `provider` serves a folder of them."""
