"""Fit and apply features on a DataFrame's executors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn, in_chunks
from .._base.errors import FeatureError, RowLocation
from .._base.spark import with_numbered_columns
from .._convert.layout import Column
from .._exchange.packed import PackedRows
from .._exchange.pipeline import ShufflePipeline
from .._exchange.start import pipeline_from_source
from .._sources.opening import feature_source
from ._batches import encoded_batches, to_arrow
from ._inputs import check_fields
from ._kinds.base import Encoder, columns_of
from ._records import position_of
from ._statistics import ChunkStep
from ._zones import TimeZoneInfo, check_time_type, wall_clock_type

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


class FrameChunks:
    """The `Chunks` of a Spark DataFrame."""

    buckets = 2048  # The DataFrame's size is unknown, so one number serves all sizes.

    def __init__(self, frame: DataFrame) -> None:
        self.source = feature_source(frame)
        self._session = frame.sparkSession
        self._names = self.source.schema.names

    def paths(self, columns: Sequence[str]) -> list[tuple[int]]:
        return [(position_of(self._names, name),) for name in columns]

    def fields(self, columns: Sequence[str]) -> dict[str, pa.Field]:
        return {name: self.source.schema[position_of(self._names, name)] for name in columns}

    def flow(self, columns: Sequence[str], step: ChunkStep, dtype: np.dtype) -> ShufflePipeline:
        on_partition = functools.partial(_on_chunks, step, columns)
        return pipeline_from_source(self._session, self.source, self.paths(columns), on_partition, dtype)


def _on_chunks(step: ChunkStep, names: Sequence[str], batches: Iterable[pa.RecordBatch]) -> Iterator[PackedRows]:
    for arrays in in_chunks(batches):
        yield from step(dict(zip(names, map(DictionaryColumn, arrays), strict=True)))


def apply_in_spark(
    frame: DataFrame,
    keep: Sequence[str],
    encoder: Encoder,
    outputs: Sequence[Column],
    zones: Mapping[str, TimeZoneInfo],
) -> DataFrame:
    """Return a lazy DataFrame with the columns `keep`, followed by the encoded `outputs`."""
    from pyspark.sql import types as T

    for name in {output.name for output in outputs}.intersection(keep):
        raise FeatureError(f"{name!r} is both kept and a feature. Give the feature another name, and column={name!r}.")
    kept_positions = [position_of(frame.columns, name) for name in keep]
    frame, read = _with_fitted_times(frame, columns_of(encoder.features), zones)
    chunks = FrameChunks(frame)
    fields = {name: chunks.source.schema[position] for name, position in read.items()}
    check_columns(fields, encoder, zones, frame.sparkSession)

    types = [frame.schema[position].dataType for position in kept_positions]
    for output in outputs:
        type = T.IntegerType() if output.dtype == "int32" else T.FloatType()
        types.append(T.ArrayType(type) if output.widths or output.inner else type)
    schema = T.StructType([T.StructField(f"o{index}", type) for index, type in enumerate(types)])
    places = {position: place for place, position in enumerate(dict.fromkeys([*read.values(), *kept_positions]))}
    batch_positions = {name: places[position] for name, position in read.items()}
    mapper = functools.partial(
        _encode_partition, batch_positions, [places[position] for position in kept_positions], encoder, outputs
    )
    encoded = chunks.source.mapped([(position,) for position in places], mapper, schema)
    return encoded.toDF(*keep, *(output.name for output in outputs))


def _with_fitted_times(
    frame: DataFrame, columns: Sequence[str], zones: Mapping[str, TimeZoneInfo]
) -> tuple[DataFrame, dict[str, int]]:
    """Return the frame and the position in it of each of `columns`.

    For a column of times that has gained a zone since fitting, the position is that of an added copy without it.
    """
    positions = {name: position_of(frame.columns, name) for name in columns}
    casts: list[str] = []
    for name, clock in zones.items():
        if type := wall_clock_type(clock, frame.schema[positions[name]].dataType):
            casts.append(f"CAST(c{positions[name]} AS {type}) AS wall{len(casts)}")
            positions[name] = len(frame.columns) + len(casts) - 1
    return (with_numbered_columns(frame).selectExpr("*", *casts) if casts else frame), positions


def check_columns(
    fields: Mapping[str, pa.Field],
    encoder: Encoder,
    zones: Mapping[str, TimeZoneInfo],
    session: SparkSession | None = None,
) -> None:
    """Refuse unsuitable columns before a job runs. `session` is their DataFrame's, by default the active one."""
    check_fields(encoder.inputs(), fields)
    for name, clock in zones.items():
        check_time_type(name, clock, fields[name].type, session)


def _encode_partition(
    read: Mapping[str, int],
    kept: Sequence[int],
    encoder: Encoder,
    outputs: Sequence[Column],
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    context = TaskContext.get()
    place = RowLocation(0, context.partitionId() if context else None)
    for arrays in in_chunks(batches):
        columns = {name: DictionaryColumn(arrays[index]) for name, index in read.items()}
        for rows, encoded in encoded_batches(encoder, outputs, columns, place):
            results = [*(arrays[index][rows] for index in kept), *map(to_arrow, encoded)]
            yield pa.record_batch(results, names=[f"o{index}" for index in range(len(results))])
        place = place._replace(row=place.row + len(arrays[0]))
