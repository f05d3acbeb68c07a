"""Convert a dict of arrays back to a Spark DataFrame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ._arrow.values import counts_months
from ._base.errors import ConversionError, suggestion
from ._base.spark import dataframe_from_arrow, with_numbered_columns
from ._convert.keys import ColumnKey, CompanionKey
from ._convert.to_arrow import as_array, pop_arrow_column

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DataType, StructType


def to_spark(
    spark: SparkSession, arrays: Mapping[str, ArrayLike], *, columns: Sequence[str] | None = None
) -> DataFrame:
    """Create a Spark DataFrame from a dict of arrays.

    Axes after the first become nested arrays, rows of uint8 become binary, and NaT becomes null. The companion keys
    that `to_numpy` adds (`_lengths`, `_offsets`, `_mask`, `_indices`, `_size`) are folded back into their column, as
    lists, nulls and vectors. A real column with such a suffix stays a column if its key came from the bridge or is
    listed in `columns`.

    Args:
        spark: The session in which to create the DataFrame.
        arrays: A dict from column name to a NumPy, JAX or CPU PyTorch array of shape `(n, ...)`.
        columns: All keys that are columns. Every other key must then be a companion of one of them.

    Returns:
        A DataFrame of `n` rows, with its columns in the order of `arrays`.

    Raises:
        ConversionError: If there are no arrays, their numbers of rows differ, one has no Spark type, `columns` doesn't
            match the keys, or a `_mask` key could be either a mask or a column.

    Examples:
        >>> bridge.to_spark(spark, {"x": np.eye(2, dtype="float32")}).collect()
        [Row(x=[1.0, 0.0]), Row(x=[0.0, 1.0])]
    """
    from pyspark.ml.linalg import VectorUDT

    given = {name: as_array(name, value) for name, value in arrays.items()}
    in_months = {name for name, array in given.items() if counts_months(array.dtype)}
    built = _arrow_columns(given, [columns] if isinstance(columns, str) else columns)
    rows = {name: len(column) for name, (column, _) in built.items()}
    if len(set(rows.values())) != 1:
        raise ConversionError(f"to_spark needs at least one array, and one number of rows in all; got {rows}.")

    plain = _spark_schema(built, VectorUDT.sqlType())
    schema = _spark_schema(built, VectorUDT())
    frame = dataframe_from_arrow(spark, pa.table({name: column for name, (column, _) in built.items()}), plain)
    # `createDataFrame` can't make ML vectors from Arrow data, but `mapInArrow` can.
    if plain != schema:
        frame = frame.mapInArrow(lambda batches: batches, schema)
    return _with_intervals(frame, in_months)


def _spark_schema(columns: Mapping[str, tuple[pa.Array, dict[str, Any]]], vector_type: DataType) -> StructType:
    """Return the schema of Arrow columns with their metadata. Their only structs are vectors, of `vector_type`."""
    from pyspark.sql import types as T
    from pyspark.sql.pandas.types import from_arrow_type

    def spark_type(type: pa.DataType) -> DataType:
        if pa.types.is_large_list(type):
            return T.ArrayType(spark_type(type.value_type))
        return vector_type if pa.types.is_struct(type) else from_arrow_type(type)

    schema = T.StructType()
    for name, (column, metadata) in columns.items():
        schema.add(name, spark_type(column.type), metadata=metadata)
    return schema


def _arrow_columns(
    arrays: dict[str, np.ndarray], columns: Sequence[str] | None
) -> dict[str, tuple[pa.Array, dict[str, Any]]]:
    """Build each Arrow column and its metadata, in the order of `arrays`.

    A column's companions, such as `x_lengths` and `x_mask` for `x`, are folded into it. If `columns` is given, it says
    which keys are columns. Otherwise the tags that `to_numpy` put on its keys do, and an untagged key is a companion if
    it is named like one.
    """
    for name in columns or ():
        if name not in arrays:
            raise ConversionError(f"columns has {name!r}, which is not a key of the arrays. {suggestion(name, arrays)}")
    known_columns = {key for key in arrays if isinstance(key, ColumnKey)} if columns is None else set(columns)
    # Building a column removes it and its companions from `unused`.
    unused = {name: array for name, array in arrays.items() if name not in known_columns}
    untagged_keys = {key for key in unused if not isinstance(key, CompanionKey)} if columns is None else set()
    built = {}
    for name in sorted(arrays, key=len):  # Sorting by length puts a column before its companion keys.
        was_folded_in = name not in unused and name not in known_columns
        if was_folded_in:
            continue
        if columns is not None and name not in known_columns:
            raise ConversionError(f"{name!r} is not among columns, and goes with none of them. Add it, or drop it.")
        unused[name] = arrays[name]
        mask = f"{name}_mask"
        # An untagged mask may be a column of the user's own. Only a ragged column can't be checked for that, since its
        # flat values don't line up with a mask of rows.
        mask_is_ambiguous = mask in untagged_keys and f"{name}_offsets" not in unused
        built[name] = pop_arrow_column(name, unused)
        if mask_is_ambiguous and mask not in unused:
            _check_mask_marks_nulls(name, arrays[name], arrays[mask])
    return {str(name): built[name] for name in arrays if name in built}


def _check_mask_marks_nulls(name: str, values: np.ndarray, mask: np.ndarray) -> None:
    """Raise `ConversionError` unless all masked values are equal, as they are when nulls were filled.

    A mask that hides several different values may be a column of its own.
    """
    if mask.all():
        return
    hidden = values[~mask]
    # NaN and NaT are not equal to themselves, so they need a test of their own.
    is_filler = (hidden == hidden[0]) | ((hidden != hidden) & (hidden[0] != hidden[0]))
    if not is_filler.all():
        raise ConversionError(
            f"'{name}_mask' may mark the nulls of {name!r}, or be a column of its own, since {name!r} has different "
            f"values where it is false.\nList the keys that are columns, as in columns=[{name!r}, '{name}_mask']. "
            "To make those values null, leave the mask out of that list."
        )


def _with_intervals(frame: DataFrame, in_months: set[str]) -> DataFrame:
    """Cast the columns named in `in_months`, which went through Arrow as integers, to intervals of months."""
    from pyspark.sql import types as T

    def interval_type(type: T.DataType) -> T.DataType:
        if isinstance(type, T.ArrayType):
            return T.ArrayType(interval_type(type.elementType))
        return T.YearMonthIntervalType(T.YearMonthIntervalType.MONTH)

    if not in_months.intersection(frame.columns):
        return frame
    renamed = with_numbered_columns(frame)
    casts = {
        f"c{index}": renamed[f"c{index}"].cast(interval_type(field.dataType))
        for index, field in enumerate(frame.schema)
        if field.name in in_months
    }
    return renamed.withColumns(casts).toDF(*frame.columns)
