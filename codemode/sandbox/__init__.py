"""Confined processes that run JavaScript. This layer knows nothing of tools or models.

`pool` and `connection` run in the host. The rest runs in the launcher and its workers, which load
this package alone, so this file stays empty.
"""
