"""The values of `sweep --grid KEY=VALUES`: parsed, never evaluated."""

import math
import re
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from trainer.config.errors import InputError
from trainer.config.overrides import parse_value

MAX_TRIALS = 10_000
_FORMS = "a list such as 0.1,0.01, linspace(a,b,n), logspace(a,b,n) or range(a,b,step)"


class Span(NamedTuple):
    """A range to search: "uniform", "loguniform" or "int", with both ends included."""

    form: str
    low: float
    high: float


def parse_axis(text: str) -> tuple[str, list[Any] | Span]:
    """The key and the values of one `KEY=VALUES`."""
    key, equals, written = (part.strip() for part in text.partition("="))
    try:
        if not (key and equals and written):
            raise ValueError(f"expected KEY=VALUES, where VALUES is {_FORMS}")
        if span := re.fullmatch(r"(uniform|loguniform|int)\((.*)\)", written):
            return key, _span(span[1], [parse_value(part) for part in span[2].split(",")])
        values = _values(written)
        if not values:
            raise ValueError("that gives no values")
        if len({repr(value) for value in values}) < len(values):
            raise ValueError("a value is repeated")
    except ValueError as error:
        raise InputError(f"--grid {text}: {error}.") from None
    return key, values


def _span(form: str, ends: list[Any]) -> Span:
    kinds = (int,) if form == "int" else (int, float)
    if len(ends) != 2 or not all(type(end) in kinds and math.isfinite(end) for end in ends):
        raise ValueError(f"{form} takes two {'whole' if form == 'int' else 'plain'} numbers")
    if not ends[0] < ends[1] or (form == "loguniform" and ends[0] <= 0):
        order = "0 < a < b" if form == "loguniform" else "a < b"
        raise ValueError(f"{form}(a,b) needs {order}")
    return Span(form, *ends)


def _values(text: str) -> list[Any]:
    call = re.fullmatch(r"([\w.]+)\((.*)\)", text)
    if not call:
        return [parse_value(item) for item in _items(text)]
    if call[1] not in _SPACES:
        raise ValueError(f"expected {_FORMS}")
    try:
        # Decimals, so that range(0,0.3,0.1) stops before 0.3 and holds no 0.30000000000000004.
        numbers = [Decimal(part) for part in call[2].split(",")]
    except InvalidOperation:
        numbers = []
    if len(numbers) != 3 or not all(n.is_finite() and math.isfinite(n) for n in numbers):
        raise ValueError(f"{call[1]} takes three plain numbers")
    values = [float(value) for value in _SPACES[call[1]](*numbers)]
    written_whole = all(number.as_tuple().exponent == 0 for number in numbers)
    if written_whole and all(value.is_integer() for value in values):
        return [int(value) for value in values]
    return values


def _items(text: str) -> list[str]:
    """`text` split at the commas outside brackets and quotes."""
    items = [""]
    depth = 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text):
        depth += (token in "[{(") - (token in "]})")
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    if depth or not all(item.strip() for item in items):
        raise ValueError("the list has an empty item or an unclosed bracket")
    return items


def _fractions(n: Decimal) -> list[Decimal]:
    if n != n.to_integral_value() or not 1 <= n <= MAX_TRIALS:
        raise ValueError(f"n must be a whole number from 1 to {MAX_TRIALS:,}")
    return [index / max(n - 1, Decimal(1)) for index in range(int(n))]


def _linspace(a: Decimal, b: Decimal, n: Decimal) -> list[Decimal]:
    return [a * (1 - fraction) + b * fraction for fraction in _fractions(n)]


def _logspace(a: Decimal, b: Decimal, n: Decimal) -> list[Decimal]:
    if a <= 0 or b <= 0:
        raise ValueError("logspace runs from the value a to the value b, so both must be positive")
    return [a ** (1 - fraction) * b**fraction for fraction in _fractions(n)]


def _range(a: Decimal, b: Decimal, step: Decimal) -> list[Decimal]:
    if step == 0 or (b - a) / step > MAX_TRIALS:
        raise ValueError(f"that gives more than {MAX_TRIALS:,} values")
    return [a + index * step for index in range(math.ceil((b - a) / step))]


_SPACES = {"linspace": _linspace, "logspace": _logspace, "range": _range}
