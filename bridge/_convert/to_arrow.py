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
    nesting = _Nesting(name, unused, start)
    nesting.add_ragged_levels(len(values))
    is_ragged = bool(nesting.lengths)
    sparse = None
    if is_ragged and values.ndim == 1 and {f"{name}_indices", f"{name}_size"} <= unused.keys():
        sparse = unused.pop(f"{name}_indices"), unused.pop(f"{name}_size")
    is_real = nesting.add_axes(values.shape)
    flat = values.reshape(-1) if is_real is None else values[is_real]
    lengths = nesting.lengths
    valid = nesting.valid

    metadata = {}
    if flat.dtype == np.uint8 and lengths and valid[-1] is None:
        valid.pop()
        is_dense = not is_ragged and is_real is None and all(mask is None for mask in valid[1:])
        if is_dense:  # Each row becomes one binary value, and the schema records its shape.
            metadata[SHAPE.decode()] = list(values.shape[1:])
            lengths = [np.full(len(values), math.prod(values.shape[1:]))]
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


class _Nesting:
    """Collects the list lengths and the nulls of each level of a column, outermost first, from its companion arrays."""

    def __init__(self, name: str, unused: dict[str, np.ndarray], start: RowLocation) -> None:
        self.lengths: list[np.ndarray] = []
        self.valid: list[np.ndarray | None] = []  # The last entry is for the values themselves.
        self._name = name
        self._unused = unused
        self._start = start

    def add_ragged_levels(self, value_count: int) -> None:
        """Add a level for each array of offsets."""
        while (offsets := self._pop_companion("offsets", "iu")) is not None:
            self.valid.append(self._pop_companion("mask", "b", (len(offsets) - 1,)))
            lengths = np.diff(offsets.astype(np.int64))
            self.lengths.append(lengths)
            inner_offsets = self._unused.get(self._key("offsets"))
            count = value_count if inner_offsets is None else len(inner_offsets) - 1
            if not len(offsets) or offsets[0] or offsets[-1] != count or (lengths < 0).any():
                raise ConversionError(
                    f"the offsets of {self._name!r} must rise from 0 to {count}, its number of items."
                )

    def add_axes(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Add a level for each axis but the first. Return a mask of the real values, or None if none is padding."""
        is_real = np.ones(shape[0], bool)
        has_padding = False
        for axis in range(1, len(shape)):
            self._add_mask(is_real)
            lengths = self._pop_companion("lengths", "iu", shape[:axis])
            if lengths is None:
                lengths = np.full(shape[:axis], shape[axis])
            else:
                lengths = lengths.astype(np.int64)
                self._check_lengths(lengths, shape[axis])
                has_padding = True
            self.lengths.append(lengths[is_real])
            if has_padding:
                is_real = is_real[..., None] & (np.arange(shape[axis]) < lengths[..., None])
            else:
                is_real = np.broadcast_to(True, shape[: axis + 1])
        self._add_mask(is_real)
        return is_real if has_padding else None

    def _add_mask(self, is_real: np.ndarray) -> None:
        mask = self._pop_companion("mask", "b", is_real.shape)
        self.valid.append(None if mask is None else mask[is_real])

    def _check_lengths(self, lengths: np.ndarray, width: int) -> None:
        wrong = (lengths < 0) | (lengths > width)
        if wrong.any():
            location = self._start._replace(row=self._start.row + np.argwhere(wrong)[0, 0])
            raise ConversionError(
                f"the lengths of {self._name!r} hold {lengths[wrong][0]} at {location}, and its width is {width}.\n"
                "Correct them or, if they aren't its lengths, rename that key."
            )

    def _key(self, suffix: str) -> str:
        return companion_key(self._name, suffix, len(self.lengths))

    def _pop_companion(self, suffix: str, kinds: str, shape: tuple[int, ...] | None = None) -> np.ndarray | None:
        """Pop the next level's companion if it has one of the dtype `kinds`, and the `shape` or by default one axis."""
        array = self._unused.get(self._key(suffix))
        if array is None or array.dtype.kind not in kinds:
            return None
        has_shape = array.ndim == 1 if shape is None else array.shape == shape
        return self._unused.pop(self._key(suffix)) if has_shape else None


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


def _times(values: np.ndarray, valid: np.ndarray | None) -> pa.Array:
    """Convert dates, timestamps or durations. NaT becomes null."""
    nulls = np.isnat(values)
    if valid is not None:
        nulls |= ~valid
    if counts_months(values.dtype):
        months = np.where(nulls, 0, values.astype(IN_MONTHS).view(np.int64))
        return pa.array(cast(months, np.dtype(np.int32), False, "Spark's intervals end there."), mask=nulls)
    if values.dtype == np.dtype("datetime64[D]"):
        days = np.where(nulls, 0, values.view(np.int64))
        return pa.array(cast(days, np.dtype(np.int32), False), mask=nulls).view(pa.date32())
    kind = values.dtype.kind
    fix = "Spark keeps microseconds. Round the times first, with .astype."
    microseconds = cast(values, np.dtype(f"{kind}8[us]"), False, fix).view(np.int64)
    return pa.array(microseconds, mask=nulls).view(pa.timestamp("us", "UTC") if kind == "M" else pa.duration("us"))


def _scalars(name: str, values: np.ndarray, valid: np.ndarray | None) -> pa.Array:
    kind = values.dtype.kind
    if kind in "mM":
        return _times(values, valid)
    nulls = None if valid is None else ~valid
    if kind in "biuf" and values.dtype.itemsize <= 8:
        column = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False), mask=nulls)
        return column.cast(WIDENED.get(values.dtype.name, column.type))
    if kind in "OUTS":
        objects = values.astype(object)  # Arrow would cut NumPy's own strings at their first NUL.
        with contextlib.suppress(pa.ArrowException):
            binary = kind == "S" or pa.infer_type(objects) == pa.binary()
            return pa.array(objects, pa.large_binary() if binary else pa.large_string(), mask=nulls)
    raise ConversionError(f"{name!r} has the dtype {values.dtype}. Spark takes numbers, times, text and bytes.")
