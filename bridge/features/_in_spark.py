"""Fit and apply features on a DataFrame's executors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn, in_chunks
from .._base.errors import FeatureError, RowLocation
from .._base.spark import with_numbered_columns
from .._convert.layout import Column
from .._exchange.packed import PackedRows
from .._exchange.pipeline import ShufflePipeline
from .._exchange.spark_pipeline import pipeline_from_source
from .._sources.opening import feature_source
from ._batches import ArrowEncoder
from ._inputs import check_fields
from ._kinds.base import Encoder, columns_of
from ._records import position_of
from ._statistics import ChunkStep
from ._zones import TimeZoneInfo, check_time_type, wall_clock_type

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DataType


class FrameChunks:
    """The `Chunks` of a Spark DataFrame."""

    buckets = 2048  # The DataFrame's size is unknown, so one number serves all sizes.

    def __init__(self, frame: DataFrame) -> None:
        self._source = feature_source(frame)
        self._names = self._source.schema.names

    def fields(self, columns: Sequence[str]) -> dict[str, pa.Field]:
        return {name: self._source.schema[position_of(self._names, name)] for name in columns}

    def pipeline(self, columns: Sequence[str], step: ChunkStep) -> ShufflePipeline:
        paths = [(position_of(self._names, name),) for name in columns]
        return pipeline_from_source(self._source, paths, functools.partial(_run_on_chunks, step, columns))


def _run_on_chunks(step: ChunkStep, names: Sequence[str], batches: Iterable[pa.RecordBatch]) -> Iterator[PackedRows]:
    for arrays in in_chunks(batches):
        yield from step(dict(zip(names, map(DictionaryColumn, arrays), strict=True)))


def apply_in_spark(
    frame: DataFrame, keep: Sequence[str], encoder: ArrowEncoder, zones: Mapping[str, TimeZoneInfo]
) -> DataFrame:
    """Return a lazy DataFrame with the columns `keep`, followed by the encoder's outputs."""
    from pyspark.sql.types import StructField, StructType

    output_names = [output.name for output in encoder.outputs]
    for name in keep:
        if name in output_names:
            raise FeatureError(
                f"{name!r} is both kept and a feature. Give the feature another name, and column={name!r}."
            )
    kept_positions = [position_of(frame.columns, name) for name in keep]
    frame, input_positions = _with_fitted_times(frame, columns_of(encoder.encoder.features), zones)
    source = feature_source(frame)
    fields = {name: source.schema[position] for name, position in input_positions.items()}
    check_columns(fields, encoder.encoder, zones, frame.sparkSession)

    types = [frame.schema[position].dataType for position in kept_positions]
    types += [_spark_type(output) for output in encoder.outputs]
    schema = StructType([StructField(f"o{index}", type) for index, type in enumerate(types)])

    # A column that is both kept and encoded is read once.
    read_positions = list(dict.fromkeys([*input_positions.values(), *kept_positions]))
    index_in_batch = {position: index for index, position in enumerate(read_positions)}
    input_indices = {name: index_in_batch[position] for name, position in input_positions.items()}
    kept_indices = [index_in_batch[position] for position in kept_positions]
    mapper = functools.partial(_encode_partition, input_indices, kept_indices, encoder)
    encoded = source.map_partitions([(position,) for position in read_positions], mapper, schema)
    return encoded.toDF(*keep, *output_names)


def _spark_type(output: Column) -> DataType:
    from pyspark.sql.types import ArrayType, FloatType, IntegerType

    item = IntegerType() if output.dtype == "int32" else FloatType()
    return ArrayType(item) if output.widths or output.inner else item


def _with_fitted_times(
    frame: DataFrame, columns: Sequence[str], zones: Mapping[str, TimeZoneInfo]
) -> tuple[DataFrame, dict[str, int]]:
    """Return the frame and the position in it of each of `columns`.

    For a column of times that has gained a zone since fitting, the position is that of an added copy without it.
    """
    positions = {name: position_of(frame.columns, name) for name in columns}
    casts: list[str] = []
    for name, zone in zones.items():
        cast_to = wall_clock_type(zone, frame.schema[positions[name]].dataType)
        if cast_to:
            casts.append(f"CAST(c{positions[name]} AS {cast_to}) AS wall{len(casts)}")
            positions[name] = len(frame.columns) + len(casts) - 1
    if casts:
        frame = with_numbered_columns(frame).selectExpr("*", *casts)
    return frame, positions


def check_columns(
    fields: Mapping[str, pa.Field], encoder: Encoder, zones: Mapping[str, TimeZoneInfo], session: SparkSession
) -> None:
    """Refuse a DataFrame's unsuitable columns before a job runs."""
    check_fields(encoder.inputs(), fields)
    for name, zone in zones.items():
        check_time_type(name, zone, fields[name].type, session)


def _encode_partition(
    input_indices: Mapping[str, int],
    kept_indices: Sequence[int],
    encoder: ArrowEncoder,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    context = TaskContext.get()
    start = RowLocation(0, context.partitionId() if context else None)
    for arrays in in_chunks(batches):
        columns = {name: DictionaryColumn(arrays[index]) for name, index in input_indices.items()}
        for rows, encoded in encoder.encode(columns, start):
            results = [*(arrays[index][rows] for index in kept_indices), *encoded]
            yield pa.record_batch(results, names=[f"o{index}" for index in range(len(results))])
        start = start._replace(row=start.row + len(arrays[0]))
