"""A tool may change while a call to it awaits approval."""

from datetime import date
from typing import Annotated

import pytest
from bank import ids
from pydantic import AfterValidator, BaseModel

from codemode import Limits, Runtime, tool

pytestmark = pytest.mark.anyio

CALL = "tools.pay({amount: 5, on: '2030-01-02', to: {name: 'x'}})"


class To(BaseModel):
    name: str
    country: str = "NO"


class Elsewhere(BaseModel):
    name: str
    country: str = "SE"


def asked(amount: int, on: str, to: To, currency: str = "NOK"):
    return "paid"


def reworded(amount: int, on: str, to: To, currency: str = "NOK"):
    """Pay.

    Args:
        amount: In whole units.
    """
    return "paid"


def with_an_option(amount: int, on: str, to: To, currency: str = "NOK", memo: str = ""):
    return "paid"


def widened(amount: float | None, on: str, to: To, currency: str | None = "NOK"):
    return "paid"


def other_default(amount: int, on: str, to: To, currency: str = "USD"):
    return "paid"


def other_nested_default(amount: int, on: str, to: Elsewhere, currency: str = "NOK"):
    return "paid"


def without_the_option(amount: int, on: str, to: To):
    return "paid"


def other_format(amount: int, on: date, to: To, currency: str = "NOK"):
    return "paid"


def ignoring(on: str, to: To, currency: str = "NOK", **rest):
    return "paid"


def needing_more(amount: int, on: str, to: To, account: str, currency: str = "NOK"):
    return "paid"


@pytest.mark.parametrize(
    ("now", "told"),
    [
        (reworded, None),
        (with_an_option, None),
        (widened, None),
        (other_default, "the default of currency has changed"),
        (other_nested_default, "the default of to.country has changed"),
        (without_the_option, "the default of currency has changed"),
        (other_format, "the meaning of on has changed"),
        (ignoring, "the meaning of amount has changed"),
        (needing_more, "refuses what was approved"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_approval_holds_as_long_as_its_meaning_does(sqlite_url, now, told):
    async with Runtime([tool(asked, name="pay", approval=True)], storage=sqlite_url) as runtime:
        paused = await runtime.session("s").exec(CALL)
    async with Runtime([tool(now, name="pay", approval=True)], storage=sqlite_url) as runtime:
        result = await runtime.session("s").resume(paused.cell_id, approve=ids(paused))
        if told is None:
            assert result.value == "paid"
            return
        assert result.refusal == "tool_changed" and told in result.text
        result = await runtime.session("s").resume(paused.cell_id, deny={ids(paused)[0]: "no"})
    assert [call.status for call in result.calls] == ["denied"]


@pytest.mark.parametrize("limits", [None, Limits(approval_seconds=1e-6)])
async def test_a_denial_works_when_the_tool_is_gone_or_the_approval_has_expired(limits):
    async with Runtime([tool(asked, name="pay", approval=True)], limits=limits) as runtime:
        paused = await runtime.session("s").exec(CALL)
        without = runtime.session("s", allow=[])
        result = await without.resume(paused.cell_id, deny={ids(paused)[0]: "too late"})
    assert result.calls[0].output == "pay was denied, and did not run: too late"


def even(number):
    if number % 2:
        raise ValueError("it must be even")
    return number


async def split(parts: Annotated[int, AfterValidator(even)]) -> int:
    return parts


def split_in_a_thread(parts: Annotated[int, AfterValidator(even)]) -> int:
    return parts


@pytest.mark.parametrize("function", [split, split_in_a_thread])
async def test_nobody_is_asked_about_arguments_that_a_validator_refuses(function):
    async with Runtime([tool(function, name="split", approval=True)]) as runtime:
        refused = await runtime.run("tools.split({parts: 3})")
        assert refused.status == "failed" and "it must be even" in refused.text
        assert (await runtime.run("tools.split({parts: 4})")).status == "paused"
