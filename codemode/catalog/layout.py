"""How tools are put to the model."""

from dataclasses import dataclass, replace
from typing import Self

from codemode.catalog.names import VENDOR_NAME
from codemode.limits import Limits


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    exec_name: str
    wait_name: str
    max_tokens: int = 0
    can_yield: bool = True

    def __post_init__(self) -> None:
        for name in self.reserved_names:
            if not (isinstance(name, str) and VENDOR_NAME.fullmatch(name)):
                raise ValueError(f"{name!r} is no name for a tool: use letters, digits, _ and -.")
        if self.exec_name == self.wait_name:
            raise ValueError("exec_name and wait_name must differ.")

    @property
    def reserved_names(self) -> tuple[str, str]:
        return self.exec_name, self.wait_name

    def within(self, limits: Limits) -> Self:
        can_yield = limits.yield_seconds is not None
        return replace(self, max_tokens=limits.max_description_tokens, can_yield=can_yield)
