"""Confined processes that run JavaScript. This layer knows nothing of tools or models.

`pool`, `connection` and `reading` run in the host, and `protocol` and `shorten` on both sides. The
rest runs in the launcher and its workers, which load this package alone, so this file stays empty.
"""
