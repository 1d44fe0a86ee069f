"""What cells and direct calls did, kept for the host to look at later."""
