"""Models on the vendors' official SDKs, each imported only when its model is made."""
