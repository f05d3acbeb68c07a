"""Checks of a feature's options."""

from __future__ import annotations

import math
from typing import Any

from ..._arrow.values import is_number
from ..._base.errors import FeatureError

MAX_IDS = 2**31 - 4  # What int32 can hold, besides the reserved ids.


def require(holds: bool, option: str, value: object, expected: str) -> None:
    if not holds:
        raise FeatureError(f"{option} must be {expected}, not {value!r}.")


def require_count(
    option: str, value: object, *, optional: bool = False, minimum: int = 1, maximum: int = MAX_IDS
) -> None:
    is_valid = isinstance(value, int) and not isinstance(value, bool) and minimum <= value <= maximum
    require(is_valid or (optional and value is None), option, value, f"a whole number from {minimum} to {maximum:,}")


def is_finite(value: Any) -> bool:
    return is_number(value) and math.isfinite(value)


def as_tuple(option: str, value: Any) -> tuple[Any, ...]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    require(isinstance(value, list | tuple | range), option, value, "a list")
    return tuple(value)
