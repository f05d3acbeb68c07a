"""Wrap a user's DataFrame, pandas frame or Arrow stream as a `Source`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import pyarrow as pa

from .._base.ship import with_encoded_errors
from .._base.spark import is_dataframe
from .._base.user_code import Pickled, pickle_for_tasks
from .._convert.spec import Spec
from .arrow_source import ArrowSource, from_pandas
from .route import Mapper
from .source import ArrowStream, Source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType

    from .spark import SparkSource


def open_source(source: object, spec: Spec) -> Source:
    """Return the `Source` for a user's object. Raises `TypeError`, or `ConversionError` for a streaming DataFrame."""
    # This comes first because Spark's DataFrames also have `__arrow_c_stream__`, which is slow.
    if is_dataframe(source):
        from .spark import SparkSource

        opened = SparkSource(source)
        opened.check_ends()
        return opened
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return ArrowSource(from_pandas(source, spec))
    if hasattr(type(source), "__arrow_c_stream__"):
        return ArrowSource(cast(ArrowStream, source))
    raise TypeError(
        f"can't convert a {type(source).__name__}. Give a Spark DataFrame, or an object with __arrow_c_stream__, "
        "such as a pyarrow Table or a pandas, Polars or DuckDB frame."
    )


def feature_source(frame: DataFrame) -> SparkSource:
    """Open a DataFrame for features. Types that SQL treats as neither text nor numbers are marked as refused."""
    from .spark import SparkSource

    return SparkSource(frame, tensor_forms=False)


def append_feature_columns(
    frame: DataFrame, kept: Sequence[int], read: Sequence[int], mapper: Mapper, added: StructType
) -> DataFrame:
    """Call `append_columns` on a `feature_source`, with the mapper's input columns at the positions `read`.

    `mapper` runs from the tensorspan that is installed on the executors, so it can cache things in its modules.
    """
    from .append_columns import append_columns

    paths = [(position,) for position in read]
    function = functools.partial(_call, pickle_for_tasks(with_encoded_errors(mapper)))
    return append_columns(feature_source(frame), kept, paths, function, added)


def _call(parcel: Pickled, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return parcel.open()(batches)
