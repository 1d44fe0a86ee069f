"""Which tool a name means, and the one dispatcher that every call passes."""
