"""Wrap a user's DataFrame, pandas frame or Arrow stream as a `Source`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, cast

from .._base.spark import is_dataframe
from .._convert.spec import Spec
from .arrow_source import ArrowSource, from_pandas
from .source import ArrowStream, Source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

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
