"""What can be wrong with a config. No message quotes a value, since any may be a secret."""

from codemode import CodemodeError


class ConfigError(CodemodeError, ValueError):
    """Its message names the file, the entry and the fault."""


class Malformed(Exception):
    """A mistake that no client would accept. In an entry it stops only that entry."""


class Unusable(Exception):
    """A sound entry that cannot work in this process. The other entries go on without it."""


class Omitted(Exception):
    """An entry that is left out on purpose, so there is nothing to warn of."""
