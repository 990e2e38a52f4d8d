"""Checks of the numbers that users pass as options."""

import math
from numbers import Integral, Real
from typing import Any

from ort_ops.errors import InputError


def whole(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}, but must be a whole number, {least} or more.")
    return int(value)


def number(
    name: str, value: Any, *, above_zero: bool = False, below: float = math.inf, most: float = math.inf
) -> float:
    """A finite number that is not negative."""
    found = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 <= found < below and found <= most) or (above_zero and found == 0):
        limit = f", and below {below:g}" if below < math.inf else f", and at most {most:g}" if most < math.inf else ""
        raise InputError(
            f"{name} is {value!r}, but must be a number {'above 0' if above_zero else 'from 0 up'}{limit}."
        )
    return found
