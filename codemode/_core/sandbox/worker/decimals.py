"""The arithmetic of guest/decimal.js. Numbers cross as their digits."""

import json
from functools import cache
from typing import Any

MAX_DIGITS = 1000
QUOTIENT_DIGITS = 40
MODULES = "numbers", "_decimal", "decimal"
"""The launcher preloads them, and only a cell that uses `Decimal` imports them."""

_ROUNDINGS = "UP", "DOWN", "CEILING", "FLOOR", "HALF_UP", "HALF_DOWN", "HALF_EVEN"
_MAY_NOT_END = "divide", "sqrt", "power"


def compute(request: str) -> str:
    """`[operation, rounding, *numbers]` gives the digits of the result, or `!` and a fault."""
    import decimal

    operation, rounding, *texts = json.loads(request)
    exact = _context(MAX_DIGITS, rounding, is_exact=True)
    try:
        numbers = list(map(exact.create_decimal, texts))
        try:
            result = _apply(exact, operation, numbers)
        except decimal.Inexact:
            if operation not in _MAY_NOT_END:
                raise
            result = _apply(_context(QUOTIENT_DIGITS, rounding, is_exact=False), operation, numbers)
        if not result.is_finite():
            raise ZeroDivisionError
    except ZeroDivisionError:
        return "!division by zero"
    except (decimal.Inexact, decimal.Overflow):
        return f"!a number has over {MAX_DIGITS:,} digits. Round it with toDecimalPlaces"
    except ArithmeticError:
        return "!that has no numeric result"
    return f"{exact.normalize(result):f}" if result else "0"


def _apply(context: Any, operation: str, numbers: list[Any]) -> Any:
    if operation == "round":
        number, places = numbers
        return context.scaleb(context.to_integral_value(context.scaleb(number, places)), -places)
    if operation == "round_digits":
        number, digits = numbers
        return _apply(context, "round", [number, digits - number.adjusted() - 1])
    return getattr(context, operation)(*numbers)


@cache
def _context(digits: int, rounding: int, *, is_exact: bool) -> Any:
    import decimal

    traps = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow]
    mode = f"ROUND_{_ROUNDINGS[rounding]}"
    return decimal.Context(
        digits, mode, -MAX_DIGITS, MAX_DIGITS, traps=traps + [decimal.Inexact] * is_exact
    )
