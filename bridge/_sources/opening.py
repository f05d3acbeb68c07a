"""Tell the kinds of source apart."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, cast

import pyarrow as pa

from .._base.spark import is_dataframe
from .._convert.spec import Spec
from .arrow_source import ArrowSource, from_pandas
from .source import ArrowStream, Source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def open_source(source: object, spec: Spec) -> Source:
    # Spark's DataFrames have __arrow_c_stream__ too, but it takes a slow route.
    if is_dataframe(source):
        from .spark import SparkSource

        return SparkSource(source)
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return ArrowSource(from_pandas(source, spec))
    if hasattr(type(source), "__arrow_c_stream__"):
        return ArrowSource(cast(ArrowStream, source))
    raise TypeError(
        f"can't convert a {type(source).__name__}. Give a Spark DataFrame, or an object with __arrow_c_stream__, "
        "such as a pyarrow Table or a pandas, Polars or DuckDB frame."
    )


def feature_schema(frame: DataFrame) -> pa.Schema:
    """The frame's types in Arrow's terms. Those that SQL can't treat as text or numbers are marked as refused."""
    from .spark import schema_of

    return schema_of(frame, tensor_forms=False)
