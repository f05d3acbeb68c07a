"""Convert flat Arrow arrays of numbers and times to NumPy, and refuse any cast that would change a value."""

from __future__ import annotations

import datetime
import decimal
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from .._base.errors import ElementError

WIDER_DTYPE_FIX = "Choose a dtype that holds it, or change the value first."
NAT = np.iinfo(np.int64).min
IN_MONTHS = np.dtype("timedelta64[M]")


def natural_dtype(type: pa.DataType) -> np.dtype | None:
    """Return the default NumPy dtype for an Arrow type, or None if the type is not a number or a time."""
    if pa.types.is_boolean(type):
        return np.dtype(bool)
    if pa.types.is_integer(type) or pa.types.is_floating(type):
        return np.dtype(f"{_number_kind(type)}{type.bit_width // 8}")
    if pa.types.is_decimal(type) or pa.types.is_null(type):
        return np.dtype(np.float64)
    if pa.types.is_date(type):
        return np.dtype("datetime64[D]")
    if pa.types.is_timestamp(type):
        return np.dtype(f"datetime64[{type.unit}]")
    if pa.types.is_duration(type) or pa.types.is_time(type):  # A time of day becomes the time since midnight.
        return np.dtype(f"timedelta64[{type.unit}]")
    return None


def _number_kind(type: pa.DataType) -> str:
    if pa.types.is_floating(type):
        return "f"
    return "i" if pa.types.is_signed_integer(type) else "u"


def can_cast(source: np.dtype, target: np.dtype) -> bool:
    """Return whether a cast is allowed: a number to a number, or a time to another unit or to a count of its unit."""
    if source.kind in "biuf":
        return target.kind in "biuf"
    if IN_MONTHS in (source, target):  # A month has no fixed length, so it converts to no other unit.
        return source == target or target.kind in "iuf"
    return target.kind in source.kind + "iuf"


def scalar_as(value: Any, dtype: np.dtype) -> Any:
    """Convert a user's `fill` or `pad` value to `dtype`. Return None if it is of another kind or doesn't fit."""
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    if isinstance(value, datetime.date):
        value = np.datetime64(value)
    elif isinstance(value, datetime.timedelta):
        value = np.timedelta64(value)
    elif isinstance(value, decimal.Decimal) or (isinstance(value, int) and not -(2**63) <= value < 2**64):
        value = float(value)
    source = np.asarray([value])
    kinds = {"b": "biuf", "m": "m", "M": "M"}.get(dtype.kind, "iuf")
    if source.shape != (1,) or source.dtype.kind not in kinds:
        return None
    if dtype.kind == "m" and source.dtype != "timedelta64" and counts_months(source.dtype) != counts_months(dtype):
        return None
    try:
        return cast(source, dtype, rounds=True)[0]
    except ElementError:
        return None


def counts_months(dtype: np.dtype) -> bool:
    return dtype.kind == "m" and np.datetime_data(dtype)[0] in ("Y", "M")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool | np.timedelta64)


def count_true(flags: pa.Array) -> int:
    """Count a boolean array's true values. In pyarrow 14, `true_count` crashes unless the nulls were counted before."""
    return 0 if flags.null_count == len(flags) else int(flags.true_count)


def validity(array: pa.Array) -> np.ndarray | None:
    """Return a boolean mask that is true where a value is not null, or None if there are no nulls."""
    if not array.null_count:
        return None
    valid = array.is_valid()
    bits = np.unpackbits(np.frombuffer(valid.buffers()[1], np.uint8), bitorder="little")
    return bits[valid.offset : valid.offset + len(valid)].view(bool)


def zeroed(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return `values` with zeros where `valid` is false. Unlike `np.where`, this has no branch to mispredict."""
    return (values.view(f"u{values.itemsize}") * valid).view(values.dtype)


def filled(values: np.ndarray, valid: np.ndarray, fill: Any) -> np.ndarray:
    """Return `values` with `fill` where `valid` is false. Those entries must already be zero."""
    bits = np.asarray(fill, values.dtype).view(f"u{values.itemsize}")
    return (values.view(bits.dtype) | bits * ~valid).view(values.dtype) if bits else values


def read_values(array: pa.Array, valid: np.ndarray | None, dtype: np.dtype, rounds: bool, fix: str) -> np.ndarray:
    """Convert a flat array to `dtype`, with zeros for nulls. Raise `ElementError` with `fix` if a value changes."""
    type = array.type
    if pa.types.is_null(type) or not len(array):
        return np.zeros(len(array), dtype)
    if pa.types.is_boolean(type):
        return cast(array.fill_null(False).to_numpy(zero_copy_only=False), dtype, rounds, fix)
    if pa.types.is_decimal(type):
        return cast(_decimals(array, valid, dtype), dtype, True, fix)
    natural = natural_dtype(type)
    assert natural is not None
    is_temporal = natural.kind in "mM"
    stored = np.dtype(f"i{type.bit_width // 8}") if is_temporal else natural
    values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)
    if valid is not None:
        values = zeroed(values, valid)
    if is_temporal and dtype.kind in "mM" and values.min() == NAT:
        raise ElementError(values.argmin(), "holds the one time that NumPy reads as NaT", "Use Tensor(dtype='int64').")
    if pa.types.is_date64(type):
        values = cast(values.view("datetime64[ms]"), natural, False).view(np.int64)
    if is_temporal and dtype.kind in "mM":
        values = values.astype(np.int64, copy=False).view(natural)
    return cast(values, dtype, rounds, fix)


def cast(values: np.ndarray, dtype: np.dtype, rounds: bool, fix: str = WIDER_DTYPE_FIX) -> np.ndarray:
    """Return `values.astype(dtype)`, or raise `ElementError` at the first value that the cast would change.

    A float may always round to a narrower float, and an integer may round to a float only with `rounds`. Overflow is
    always an error.
    """
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        try:
            out = values.astype(dtype)
        except OverflowError:  # Only casts between units of time raise this.
            raise ElementError(
                np.abs(values.view(np.int64)).argmax(), f"holds a time past {dtype}'s range", fix
            ) from None
        if dtype.kind in "mM":
            changed = (out.astype(values.dtype) != values) & ~np.isnat(values)
        elif dtype.kind != "f":
            changed = ~_fits_integer(values, dtype)
        elif rounds or values.dtype.kind == "f":
            changed = np.isinf(out) & ~np.isinf(values)
        else:
            changed = ~_fits_integer(out, values.dtype) | (out.astype(values.dtype) != values)
    if changed.any():
        index = int(changed.argmax())
        raise ElementError(index, f"holds {values[index]}, which {dtype} can't hold,", fix)
    return out


def first_failure(array: pa.Array, attempt: Callable[[pa.Array], object]) -> int:
    """Find by bisection the first index on which `attempt` raises `ArrowInvalid`, since Arrow's errors omit it."""
    low = 0
    high = len(array)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            attempt(array.slice(low, middle - low))
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low


def _fits_integer(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype.kind == "b":
        return np.ones(len(values), bool)
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
        return (values >= low) & (values < float(high + 1)) & (values == np.trunc(values))
    return (values >= low) & (values <= high)


def _decimals(array: pa.Array, valid: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """Convert decimals to exact integers or to correctly rounded floats, with zeros for nulls."""
    if dtype.kind != "f":
        whole = pa.uint64() if dtype == np.uint64 else pa.int64()
        try:
            return array.cast(whole).fill_null(0).to_numpy()
        except pa.ArrowInvalid:
            index = first_failure(array, lambda part: part.cast(whole))
            raise ElementError(index, f"holds {array[index]}, which {dtype} can't hold,", WIDER_DTYPE_FIX) from None
    if dtype != np.float32 and pa.types.is_decimal128(array.type) and 0 <= array.type.scale <= 22:
        words = np.frombuffer(array.buffers()[1], np.int64, 2 * len(array), 16 * array.offset).reshape(-1, 2)
        low, high = (words if valid is None else np.where(valid[:, None], words, 0)).T
        if ((high == low >> 63) & (low >= -(2**53)) & (low <= 2**53)).all():
            return low / float(10**array.type.scale)  # Both are exact, so the quotient is correctly rounded.
    # Arrow's cast from decimal to float rounds twice, while its text parser rounds once.
    text = array.cast(pa.string()).fill_null("0")
    rounded = text.cast(pa.float32() if dtype == np.float32 else pa.float64()).to_numpy()
    return text.cast(pa.float64()).to_numpy() if np.isinf(rounded).any() else rounded
