"""Where Arrow batches come from: a Spark DataFrame or any Arrow stream."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from .._arrow.lists import child
from .._base.errors import ConversionError
from .._convert.spec import Spec, tensors_of
from .route import Task

Paths = Sequence[tuple[int, ...]]


class Explanation(NamedTuple):
    route: str
    reason: str


class Batches(Protocol):
    """One pass over a source. `cancel` may be called from any thread, and ends the work behind it."""

    def __iter__(self) -> Iterator[pa.RecordBatch]: ...
    def cancel(self) -> None: ...


class Source(Protocol):
    schema: pa.Schema

    def read(self, paths: Paths, *, whole: bool = False) -> Batches:
        """Batches with a column for each path. Nothing runs until they are iterated.

        With `whole`, the caller needs all of them before it can go on, so the first may take longer.
        """

    def run_in_tasks(self, paths: Paths, task: Task) -> list[str]:
        """Run `task` on each partition of those batches, where that partition lies, and return the reports."""

    def explain(self, paths: Paths) -> Explanation: ...


def is_dataframe(source: Any) -> bool:
    return any(c.__name__ == "DataFrame" and c.__module__.startswith("pyspark.sql") for c in type(source).__mro__)


def open_source(source: Any, spec: Spec) -> Source:
    # Spark's DataFrames have __arrow_c_stream__ too, but it takes a slow route.
    if is_dataframe(source):
        from .spark import SparkSource

        return SparkSource(source)
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return ArrowSource(_from_pandas(source, spec))
    if hasattr(type(source), "__arrow_c_stream__"):
        return ArrowSource(source)
    raise TypeError(
        f"can't convert a {type(source).__name__}. Give a Spark DataFrame, or an object with __arrow_c_stream__, "
        "such as a pyarrow Table or a pandas, Polars or DuckDB frame."
    )


class ArrowSource:
    def __init__(self, stream: Any) -> None:
        own = isinstance(stream, pa.RecordBatchReader)
        self._reader = stream if own else pa.RecordBatchReader.from_stream(stream)
        self._paths: Paths = ()
        self.schema = self._reader.schema

    def read(self, paths: Paths, *, whole: bool = False) -> Batches:
        self._paths = paths
        return self

    def run_in_tasks(self, paths: Paths, task: Task) -> list[str]:
        return [task(self.read(paths), None)]

    def explain(self, paths: Paths) -> Explanation:
        return Explanation("arrow", "The source is an Arrow stream already, and Spark has no part in it.")

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for batch in self._reader:
            arrays = []
            for first, *fields in self._paths:
                arrays.append(batch.column(first))
                for index in fields:
                    arrays[-1] = child(arrays[-1], index)
            yield pa.record_batch(arrays, names=[""] * len(arrays))

    def cancel(self) -> None:
        """An Arrow stream works only while it is read."""


def _from_pandas(frame: Any, spec: Spec) -> pa.Table:
    """Unlike pandas' own export, leave out the index and the columns that the spec doesn't name."""
    wanted = set()
    for name, tensor in () if spec is None else tensors_of(spec):
        columns = name if tensor.columns is None else tensor.columns
        wanted |= {columns} if isinstance(columns, str) else set(columns)
    names, arrays = [str(name) for name in frame.columns], []
    for index, name in enumerate(names):
        used = spec is None or name in wanted or any(other.startswith(name + ".") for other in wanted)
        arrays.append(_from_series(frame.iloc[:, index], name) if used else pa.nulls(len(frame)))
    return pa.Table.from_arrays(arrays, names=names)


def _from_series(series: Any, name: str) -> pa.Array:
    try:
        # A NumPy float column can't hold nulls, so its NaN stays NaN, as from any other source.
        return pa.array(series, from_pandas=series.dtype.kind != "f" or not isinstance(series.dtype, np.dtype))
    except (pa.ArrowException, OverflowError) as error:
        raise ConversionError(
            f"column {name!r} has no one Arrow type: {error}.\nCast it in pandas, or leave it out of the spec."
        ) from None
