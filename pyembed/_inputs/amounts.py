"""Numbers that cannot be negative, such as rates, counts and seeds."""

import numbers
from typing import Any

from .arrays import as_int

_LARGEST = 2.0**60


def as_amount(value: Any, name: str, below: float = _LARGEST) -> float:
    if getattr(value, "shape", None) == ():
        value = value.item()
    if not isinstance(value, (float, numbers.Real)) or isinstance(value, bool):  # float is quick
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    amount: Any = value
    if not 0 <= amount < below:
        raise ValueError(f"{name} must be at least 0 and below {below:g}, not {value}")
    return float(amount)


def as_count(value: Any, name: str) -> int:
    if not 0 <= (count := as_int(value, name)) < 2**64:
        raise ValueError(f"{name} must be at least 0 and below 2**64, not {count}")
    return count
