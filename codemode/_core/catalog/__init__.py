"""Which tool a name means, and the search for one."""
