"""`--allow`, `--deny` and `--ask`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from codemode.catalog.names import alias_of


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    allow: Sequence[str] = ()
    """With none, all that is not denied is allowed."""
    deny: Sequence[str] = ()
    ask: Sequence[str] = ()

    def permits(self, name: str) -> bool:
        is_allowed = not self.allow or any(matches(name, pattern) for pattern in self.allow)
        return is_allowed and not any(matches(name, pattern) for pattern in self.deny)

    def asks(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.ask)

    def unused(self, names: Collection[str]) -> list[str]:
        """The patterns that match nothing. A misspelt one would deny nothing, in silence."""
        patterns = [*self.allow, *self.deny, *self.ask]
        return [p for p in patterns if not any(matches(name, p) for name in names)]


def matches(name: str, pattern: str) -> bool:
    """People copy a name from the server (`get-sum`) or from a cell (`get_sum`)."""
    return fnmatchcase(name, pattern) or fnmatchcase(alias_of(name), pattern)
