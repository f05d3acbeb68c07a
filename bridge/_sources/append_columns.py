"""Append columns to a DataFrame, lazily, from a function of Arrow batches."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyspark
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from .._arrow.schema import field_at
from .._base.errors import Declined
from .._base.ship import ship_task
from .._base.spark import is_connect, with_numbered_columns
from .passthrough import decode_passthrough, encode_passthrough
from .route import Mapper
from .source import Paths
from .spark import SparkSource

ARROW_ITERATOR = 251  # Spark's eval type for a UDF from an iterator of Arrow arrays to another
FIRST_WITH_ARROW_UDFS = (4, 1)

# The rough cost of moving a text cell or a nested cell, where a number costs 1.
TEXT_COST = 4
NESTED_COST = 64


def append_columns(
    source: SparkSource, kept: Sequence[int], paths: Paths, mapper: Mapper, added: T.StructType
) -> DataFrame:
    """Return a DataFrame of the columns at the positions `kept`, as `k<i>`, and then the `added` ones, as `r<i>`.

    `mapper` gets batches with one column for each path. It yields results for the same rows in the same order, in
    batches of any size.
    """
    added = T.StructType([T.StructField(f"r{index}", field.dataType) for index, field in enumerate(added)])
    has_udfs = _has_arrow_udfs(source.frame)
    if not has_udfs or _is_mostly_read(source, kept, paths):
        with contextlib.suppress(Declined):
            return _append_by_scan(source, kept, paths, mapper, added)
    if has_udfs:
        return _append_by_udf(source, kept, paths, mapper, added)
    return _append_by_map_in_arrow(source, kept, paths, mapper, added)


def _append_by_scan(
    source: SparkSource, kept: Sequence[int], paths: Paths, mapper: Mapper, added: T.StructType
) -> DataFrame:
    """Read the files with pyarrow, so that all columns cross only once, from Python to Spark. Raises `Declined`."""
    fields = [source.frame.schema[position] for position in kept]
    if not all(source.needs_no_cast(position) for position in kept):
        raise Declined("a column has a type that Arrow can't carry")
    scanned = list(dict.fromkeys([*((position,) for position in kept), *paths]))
    kept_indices = [scanned.index((position,)) for position in kept]
    function = functools.partial(_with_passthrough, mapper, kept_indices, [scanned.index(path) for path in paths])
    schema = [T.StructField(f"k{index}", field.dataType, metadata=field.metadata) for index, field in enumerate(fields)]
    return source.map_by_scan(scanned, function, T.StructType([*schema, *added]))


def _append_by_udf(
    source: SparkSource, kept: Sequence[int], paths: Paths, mapper: Mapper, added: T.StructType
) -> DataFrame:
    """Use an Arrow UDF, so that only the mapper's inputs cross to Python and Spark can prune the other columns."""
    frame = with_numbered_columns(source.frame)
    udf_module = importlib.import_module(
        "pyspark.sql.connect.udf" if is_connect(frame.sparkSession) else "pyspark.sql.udf"
    )
    function = ship_task(functools.partial(_as_structs, mapper))
    # Marked non-deterministic, or Spark would call the UDF once for each result column, and again for a filter on one.
    udf = udf_module.UserDefinedFunction(function, added, "tensorspan", ARROW_ITERATOR, deterministic=False)
    passthrough = [frame[f"c{position}"].alias(f"k{index}") for index, position in enumerate(kept)]
    results = frame.select(*passthrough, udf(*source.columns_at(frame, paths)).alias("results"))
    return results.select(*results.columns[:-1], "results.*")


def _append_by_map_in_arrow(
    source: SparkSource, kept: Sequence[int], paths: Paths, mapper: Mapper, added: T.StructType
) -> DataFrame:
    """Use `mapInArrow`, which sends all columns to Python and back."""
    frame = with_numbered_columns(source.frame)
    fields = [frame.schema[position] for position in kept]
    passthrough = [
        encode_passthrough(frame[field.name], field).alias(f"k{index}") for index, field in enumerate(fields)
    ]
    frame = frame.select(*passthrough, *source.columns_at(frame, paths))
    indices = range(len(frame.columns))
    function = ship_task(functools.partial(_with_passthrough, mapper, indices[: len(kept)], indices[len(kept) :]))
    schema = [T.StructField(field.name, field.dataType) for field in frame.schema.fields[: len(kept)]]
    mapped = frame.mapInArrow(function, T.StructType([*schema, *added]))
    columns = [decode_passthrough(mapped[f"k{index}"], field, f"k{index}") for index, field in enumerate(fields)]
    return mapped.select(*columns, *added.names)


def _has_arrow_udfs(frame: DataFrame) -> bool:
    versions = pyspark.__version__, frame.sparkSession.version
    return all(tuple(map(int, version.split(".")[:2])) >= FIRST_WITH_ARROW_UDFS for version in versions)


def _is_mostly_read(source: SparkSource, kept: Sequence[int], paths: Paths) -> bool:
    """Return whether the mapper's inputs cost at least as much to move as the columns that only pass through.

    Only then does a scan in Python pay, because Spark can't prune its columns.
    """
    unread = {(position,) for position in kept}.difference(paths)
    unread_cost = sum(_transfer_cost(field_at(source.schema, path).type) for path in unread)
    read_cost = sum(_transfer_cost(field_at(source.schema, path).type) for path in paths)
    return unread_cost <= read_cost


def _transfer_cost(type: pa.DataType) -> int:
    if pa.types.is_primitive(type):
        return 1
    return TEXT_COST if type in (pa.string(), pa.large_string()) else NESTED_COST


def _with_passthrough(
    mapper: Mapper, passthrough: Sequence[int], read: Sequence[int], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield batches of the input columns at `passthrough`, followed by the mapper's results for those at `read`."""
    for batch, results in _batches_with_results(mapper, read, batches):
        names = [*(f"k{index}" for index in range(len(passthrough))), *(f"r{index}" for index in range(len(results)))]
        yield pa.record_batch([*(batch.column(index) for index in passthrough), *results], names=names)


def _as_structs(mapper: Mapper, arguments: Iterable[pa.Array | tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
    """Adapt a mapper to an Arrow UDF, which takes tuples of arrays and yields one struct array for each."""
    tuples = (arrays if isinstance(arrays, tuple) else (arrays,) for arrays in arguments)
    batches = (pa.record_batch(list(arrays), names=[""] * len(arrays)) for arrays in tuples)
    for _, results in _batches_with_results(mapper, None, batches):
        yield pa.StructArray.from_arrays(results, [f"r{index}" for index in range(len(results))])


def _batches_with_results(
    mapper: Mapper, read: Sequence[int] | None, batches: Iterable[pa.RecordBatch]
) -> Iterator[tuple[pa.RecordBatch, list[pa.Array]]]:
    """Yield each non-empty input batch with the mapper's result columns for exactly its rows.

    The mapper gets the columns at `read`, or all columns if that is None.
    """
    waiting: deque[pa.RecordBatch] = deque()

    def inputs() -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            waiting.append(batch)
            yield batch if read is None else batch.select(list(read))

    ready: list[pa.RecordBatch] = []
    rows = 0
    for results in mapper(inputs()):
        ready.append(results)
        rows += len(results)
        while waiting and len(waiting[0]) <= rows:
            batch = waiting.popleft()
            table = pa.Table.from_batches(ready)
            yield batch, [pa.concat_arrays(column.chunks) for column in table.slice(0, len(batch)).columns]
            ready = table.slice(len(batch)).to_batches()
            rows -= len(batch)
