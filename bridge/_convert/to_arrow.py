"""Convert NumPy arrays back to Arrow columns of the types that Spark accepts."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from .._arrow.lists import nested
from .._arrow.ragged import offsets_of, row_of
from .._arrow.schema import SHAPE, VECTOR
from .._arrow.values import IN_MONTHS, cast, counts_months
from .._base.errors import ConversionError, ElementError, RowLocation
from .plan import companion_key

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

FIRST_ROW = RowLocation(0)

# Spark has no unsigned integers and no half floats.
WIDENED = {
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.decimal128(20),
    "float16": pa.float32(),
}


def as_array(name: object, value: ArrayLike) -> np.ndarray:
    array = np.asarray(value)
    if not isinstance(name, str) or not array.ndim:
        raise ConversionError(f"to_spark needs string keys and arrays (n, ...); {name!r} has shape {array.shape}.")
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def pop_arrow_column(
    name: str, unused: dict[str, np.ndarray], start: RowLocation = FIRST_ROW
) -> tuple[pa.Array, dict[str, Any]]:
    """Build the Arrow column `name` and its field metadata, and remove the arrays that it uses from `unused`.

    Besides `unused[name]`, it uses any matching offsets, lengths and masks, and a sparse vector's indices and sizes.
    `start` is the position of the first row, for error messages. Raises `ConversionError`.
    """
    values = unused.pop(name)
    lengths: list[np.ndarray] = []  # The lists' lengths, for each level.
    valid: list[np.ndarray | None] = []  # The items' validity, for each depth.

    def take(suffix: str, depth: int, kinds: str, shape: tuple[int, ...] | None) -> np.ndarray | None:
        """Pop a companion array if it has one of the dtype `kinds` and the `shape`, or one axis if that is None."""
        key = companion_key(name, suffix, depth)
        array = unused.get(key)
        matches = (
            array is not None and array.dtype.kind in kinds and (array.shape == shape if shape else array.ndim == 1)
        )
        return unused.pop(key) if matches else None

    while (offsets := take("offsets", len(lengths), "iu", None)) is not None:
        valid.append(take("mask", len(lengths), "b", (len(offsets) - 1,)))
        lengths.append(np.diff(offsets.astype(np.int64), prepend=0)[1:])
        inner_offsets = unused.get(companion_key(name, "offsets", len(lengths)))
        count = len(values) if inner_offsets is None else len(inner_offsets) - 1
        if not len(offsets) or offsets[0] or offsets[-1] != count or (lengths[-1] < 0).any():
            raise ConversionError(f"the offsets of {name!r} must rise from 0 to {count}, its number of items.")

    ragged_levels = len(lengths)
    shape = values.shape
    sparse = None
    if ragged_levels and values.ndim == 1 and {f"{name}_indices", f"{name}_size"} <= unused.keys():
        sparse = unused.pop(f"{name}_indices"), unused.pop(f"{name}_size")
    is_kept = np.ones(shape[0], bool)
    has_padding = False
    for axis in range(1, values.ndim + 1):
        mask = take("mask", len(lengths), "b", shape[:axis])
        valid.append(None if mask is None else mask[is_kept])
        if axis < values.ndim:
            given_lengths = take("lengths", len(lengths), "iu", shape[:axis])
            counts = np.full(shape[:axis], shape[axis]) if given_lengths is None else given_lengths.astype(np.int64)
            if (wrong := (counts < 0) | (counts > shape[axis])).any():
                raise ConversionError(
                    f"the lengths of {name!r} hold {counts[wrong][0]} at "
                    f"{start._replace(row=start.row + np.argwhere(wrong)[0, 0])}, and its "
                    f"width is {shape[axis]}.\nCorrect them or, if they aren't its lengths, rename that key."
                )
            lengths.append(counts[is_kept])
            has_padding |= given_lengths is not None
            inside = np.arange(shape[axis]) < counts[..., None] if has_padding else True
            is_kept = is_kept[..., None] & inside if has_padding else np.broadcast_to(True, shape[: axis + 1])
    flat = values[is_kept] if has_padding else values.reshape(-1)

    metadata = {}
    if flat.dtype == np.uint8 and lengths and valid[-1] is None:
        valid.pop()
        if not ragged_levels and not has_padding and not any(mask is not None for mask in valid[1:]):
            metadata[SHAPE.decode()] = list(shape[1:])
            lengths = [np.full(shape[0], math.prod(shape[1:]))]
            valid = valid[:1]
        column = _binary(flat, lengths.pop(), valid.pop())
    elif sparse:
        valid.pop()
        column = _vectors(name, flat, *sparse, lengths.pop(), valid.pop())
    else:
        try:
            column = _scalars(name, flat, valid.pop())
        except ElementError as error:
            row = row_of(error.index, [offsets_of(level) for level in lengths])
            raise error.at(name, start._replace(row=start.row + row)) from None
    while lengths:
        column = nested(column, lengths.pop(), valid.pop())
    return column, metadata


def _binary(data: np.ndarray, lengths: np.ndarray, valid: np.ndarray | None) -> pa.Array:
    present = None if valid is None else pa.array(valid).buffers()[1]
    buffers = [present, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)


def _vectors(
    name: str, values: np.ndarray, indices: np.ndarray, sizes: np.ndarray, lengths: np.ndarray, valid: np.ndarray | None
) -> pa.Array:
    if indices.shape != values.shape or sizes.shape != lengths.shape:
        raise ConversionError(
            f"'{name}_indices' needs an entry per value of {name!r}, and '{name}_size' one per vector."
        )
    fields = [
        pa.array(np.zeros(len(sizes), np.int8)),
        pa.array(sizes).cast(pa.int32()),
        nested(pa.array(indices).cast(pa.int32()), lengths),
        nested(pa.array(values).cast(pa.float64()), lengths),
    ]
    return pa.StructArray.from_arrays(fields, VECTOR, mask=None if valid is None else pa.array(~valid))


def _scalars(name: str, values: np.ndarray, valid: np.ndarray | None) -> pa.Array:
    kind = values.dtype.kind
    nulls = None if valid is None else ~valid
    if counts_months(values.dtype):
        nulls = np.isnat(values) | (False if nulls is None else nulls)
        months = np.where(nulls, 0, values.astype(IN_MONTHS).view(np.int64))
        return pa.array(cast(months, np.dtype(np.int32), False, "Spark's intervals end there."), mask=nulls)
    if kind in "mM":
        days = values.dtype == np.dtype("datetime64[D]")
        fix = "Spark keeps microseconds. Round the times first, with .astype."
        counts = cast(values, values.dtype if days else np.dtype(f"{kind}8[us]"), False, fix).view(np.int64)
        nulls = np.isnat(values) | (False if nulls is None else nulls)
        if days:
            return pa.array(cast(np.where(nulls, 0, counts), np.dtype(np.int32), False), mask=nulls).view(pa.date32())
        return pa.array(counts, mask=nulls).view(pa.timestamp("us", "UTC") if kind == "M" else pa.duration("us"))
    if kind in "biuf" and values.dtype.itemsize <= 8:
        column = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False), mask=nulls)
        return column.cast(WIDENED.get(values.dtype.name, column.type))
    if kind in "OUTS":
        objects = values.astype(object)  # Arrow would cut NumPy's own strings at their first NUL.
        with contextlib.suppress(pa.ArrowException):
            binary = kind == "S" or pa.infer_type(objects) == pa.binary()
            return pa.array(objects, pa.large_binary() if binary else pa.large_string(), mask=nulls)
    raise ConversionError(f"{name!r} has the dtype {values.dtype}. Spark takes numbers, times, text and bytes.")
