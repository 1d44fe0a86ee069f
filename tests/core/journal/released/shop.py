"""The tools that `database.sql` was made with. It has digests of their schemas: never edit them."""

import os
import signal
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import BaseModel, Field

from codemode import ToolContext, tool


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    """Where a parcel goes."""

    city: str = Field(description="As the post office spells it.")
    floor: int | None = None


@dataclass
class Parcel:
    grams: int
    is_fragile: bool = False


class Card(TypedDict):
    last_four: str
    holder: NotRequired[str]


def shop(done, *, dies=False):
    """Each call of a tool is added to `done`."""

    def look_up(order: int) -> dict[str, object]:
        done.append("look_up")
        if order == 0:
            raise LookupError("no order")
        return {"total": 250.5, "scan": b"\0\xff", "serial": 2**70}

    @tool(approval=True)
    def ship(
        to: Address,
        label: str,
        parcels: list[Parcel] | None = None,
        speed: Speed = Speed.SLOW,
        copies: Annotated[int, Field(ge=1, le=9)] = 1,
    ) -> str:
        """Ship an order.

        It cannot be called back.

        Args:
            to: The address, which may
                run over two lines.
            label (str): What is printed on it.
            speed: How soon: "slow" is free.

        Returns:
            A receipt.
        """
        done.append("ship")
        return f"{to.city} {speed.value} x{copies}"

    @tool(approval=True)
    def refund(amount: Decimal, ctx: ToolContext, card: Card | None = None) -> str:
        """Pay money back.

        :param amount: In euros,
            with tax.
        :param Card card: Defaults to the one that paid.
        :returns: A receipt.
        """
        done.append(f"refund {ctx.call_id}")
        return f"refunded {amount}"

    @tool(approval=True)
    def remind(on: date, by: Literal["mail", "phone"] = "mail") -> str:
        """Remind the customer.

        Parameters
        ----------
        on : date
            The day.

            Not a Sunday.
        by : str, optional
            The channel.
        """
        done.append("remind")
        return f"{by} on {on:%A}"

    def charge() -> str:
        done.append("charge")
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return "charged"

    return [look_up, ship, refund, remind, charge]
