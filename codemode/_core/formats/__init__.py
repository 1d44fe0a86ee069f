"""The wire formats of model vendors, for `Session.specs` and `Session.respond`."""
