"""Read an earlier run's dataset back as a DataFrame, on the executors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan import bridge
from tensorspan.bridge._arrow.lists import nested
from tensorspan.bridge._base.ship import ship_task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

ROWS_AT_ONCE = 1 << 13
SQL_TYPES = {"int32": "int", "int64": "bigint", "float32": "float", "float64": "double"}


def frame_of(spark: SparkSession, dataset: bridge.Dataset, keys: Sequence[str]) -> DataFrame:
    """Make a column of each of these keys, which hold single values or padded lists."""
    columns = []
    for key in keys:
        dtype, shape = dataset.schema[key]
        item = SQL_TYPES.get(dtype.name, "string")
        columns.append(f"{key} array<{item}>" if len(shape) > 1 else f"{key} {item}")
    starts = spark.range(0, len(dataset), ROWS_AT_ONCE)
    return starts.mapInArrow(ship_task(functools.partial(_read_rows, dataset, keys)), ", ".join(columns))


def _read_rows(
    dataset: bridge.Dataset, keys: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for start in batch.column(0).to_pylist():
            rows = dataset[start : start + ROWS_AT_ONCE]
            yield pa.record_batch([_column(rows[key]) for key in keys], list(keys))


def _column(array: np.ndarray) -> pa.Array:
    values = pa.array(array.ravel() if array.dtype.name in SQL_TYPES else array.tolist())
    if array.ndim == 1:
        return values
    return nested(values, np.full(len(array), array.shape[1])).cast(pa.list_(values.type))
