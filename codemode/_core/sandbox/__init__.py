"""Confined processes that run JavaScript. This layer knows nothing of tools or models.

`host` runs in the application; `worker`, `source` and `guest` in the launcher and its workers;
`protocol` and `shorten` on both sides. Every worker loads this file, so it imports nothing.
"""
