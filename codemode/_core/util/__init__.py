"""Plumbing that several packages share. Workers import it too, so this file stays empty."""
