"""Where the values of `store` are kept."""
