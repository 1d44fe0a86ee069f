"""Standard tools for coding agents."""
