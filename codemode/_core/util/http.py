"""What all our HTTP clients share."""

LOOPBACK = ("localhost", "127.0.0.1", "::1")
"""A proxy from the environment could not reach this machine's own services."""
UNPROXIED = {f"all://[{host}]" if ":" in host else f"all://{host}": None for host in LOOPBACK}
"""For a client's `mounts`."""
