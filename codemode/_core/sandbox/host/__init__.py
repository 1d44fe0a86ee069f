"""The host's side: it starts the launcher, keeps spare workers, and talks to them."""
