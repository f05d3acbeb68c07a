"""Convert what a user's function returns for a batch into the Arrow columns that the user declared."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from .._arrow.lists import is_bytes, is_string
from .._arrow.values import cast, natural_dtype
from .._base.errors import ConversionError, ElementError, RowLocation, suggestion
from .keys import ColumnKey
from .plan import companion_key
from .to_arrow import as_array, pop_arrow_column

OTHER_TYPE = "Declare a type that holds it, or change the value in the function."


def can_return(type: pa.DataType) -> bool:
    """Return whether a function's result may be declared with this type."""
    _, item = _nesting(type)
    is_exotic = pa.types.is_decimal(item) or pa.types.is_null(item) or pa.types.is_time(item)
    return is_bytes(item) or (natural_dtype(item) is not None and not is_exotic)


def result_batch(results: Any, declared: pa.Schema, size: int, rows: int, start: RowLocation) -> pa.RecordBatch:
    """Convert a function's results for `size` rows to the declared schema, and keep only the first `rows`.

    The other rows are padding. Raises `ConversionError` if the results don't match the declaration.
    """
    if not isinstance(results, Mapping):
        if len(declared) > 1 or not hasattr(results, "shape"):
            raise ConversionError(
                f"the function returned a {type(results).__name__}. Return a dict with an array for each of "
                f"{declared.names}."
            )
        results = {declared[0].name: results}
    own_columns = {*declared.names, *(key for key in results if isinstance(key, ColumnKey))}
    columns = []
    for field in declared:
        if field.name not in results:
            raise ConversionError(
                f"the function returned no {field.name!r}. {suggestion(field.name, map(str, results))}"
            )
        depth, _ = _nesting(field.type)
        companions = [
            companion_key(field.name, suffix, level) for suffix in ("lengths", "mask") for level in range(depth + 1)
        ]
        keys = [field.name, *(key for key in companions if key in results and key not in own_columns)]
        columns.append(_column(field, {key: _real_rows(key, results[key], size, rows) for key in keys}, start))
    return pa.record_batch(columns, names=declared.names)


def _real_rows(name: str, value: Any, size: int, rows: int) -> np.ndarray:
    if np.shape(value)[:1] != (size,):
        raise ConversionError(
            f"the function returned {name!r} in the shape {np.shape(value)}, for a batch of {size} rows. Return a "
            "value for every row. Those where batch['_valid'] is false are padding, and are dropped."
        )
    return as_array(name, value)[:rows]


def _column(field: pa.Field, arrays: dict[str, np.ndarray], start: RowLocation) -> pa.Array:
    name = field.name
    values = _shaped(field, arrays[name])
    dtype = natural_dtype(_nesting(field.type)[1])
    if dtype is not None:
        present = arrays.get(companion_key(name, "mask", 0))
        if present is not None and present.dtype == bool and present.ndim == 1:
            values = values.copy()
            values[~present] = 0  # The value under a null is arbitrary, and must not fail the cast.
        try:
            values = cast(values.reshape(-1), dtype, True, OTHER_TYPE).reshape(values.shape)
        except ElementError as error:
            row = start.row + error.index // values[0].size
            raise error.at(name, start._replace(row=row)) from None
    unused = arrays | {name: values}
    column, _ = pop_arrow_column(name, unused, start)
    for key, array in unused.items():
        raise ConversionError(
            f"the function returned {key!r} as {array.dtype} {array.shape[1:]} a row, which doesn't go with {name!r}. "
            "Lengths are integers and a mask is bool, each with one value for a list."
        )
    return column.cast(field.type)


def _shaped(field: pa.Field, values: np.ndarray) -> np.ndarray:
    """Check and reshape `values` to have an axis for the rows, one for each list level and, for raw bytes, one more."""
    depth, item = _nesting(field.type)
    kind = values.dtype.kind
    if is_bytes(item) and not is_string(item) and values.dtype == np.uint8 and values.ndim > depth + 1:
        return values.reshape(*values.shape[: depth + 1], -1)
    dtype = natural_dtype(item)
    if dtype is None:
        kinds = "OUTS"  # objects, text and bytes
    elif dtype.kind in "mM":
        kinds = dtype.kind
    else:
        kinds = "biuf"
    if values.shape[depth + 1 :] == (1,):
        values = values[..., 0]
    if kind not in kinds or values.ndim != depth + 1:
        raise ConversionError(
            f"the function returned {field.name!r} as {values.dtype} {values.shape[1:]} a row, and `returns` declares "
            f"{depth} level(s) of array around {item}. Declare an array<...> for each axis, of a type of that kind."
        )
    return values


def _nesting(type: pa.DataType) -> tuple[int, pa.DataType]:
    """Return the number of list levels in a type, and the type of the innermost items."""
    depth = 0
    while pa.types.is_list(type):
        depth += 1
        type = type.value_type
    return depth, type
