"""Score a DataFrame with a run on Spark's executors, through the bridge's `map_arrow_batches`."""

from __future__ import annotations

import dataclasses
import functools
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge import DatasetError
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.storage import Folder, json_sha256
from tensorspan.bridge.internal import CoverageCounter, map_arrow_batches

from .._artifacts.run import StoredRun, is_finished, open_run
from .._base.errors import require
from .._config.settings import DeviceKind

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType

    from .scorer import Scorer

COVERAGE = "coverage"

# Computes result columns from a scorer, a batch's columns by name, its first row's position and a coverage counter.
BatchFunction = Callable[["Scorer", dict[str, pa.Array], RowLocation, CoverageCounter | None], Iterable[pa.Array]]


def scorer_of(run: StoredRun, device: DeviceKind | None) -> Scorer:
    require("train")
    from .device import scoring_device
    from .scorer import Scorer

    return Scorer(run, scoring_device(device, run.config.train.device))


def score_on_executors(
    run: StoredRun,
    frame: DataFrame,
    kept: Sequence[str],
    read: dict[str, str],
    function: BatchFunction,
    result_types: Sequence[pa.DataType],
    device: DeviceKind | None,
    count_coverage: bool = False,
) -> DataFrame:
    """Apply `function` to each batch, and return the `kept` columns as `k<i>` and the results as `r<i>`.

    `kept` has SQL expressions, and so has `read`, by the name under which `function` gets each. With `count_coverage`,
    a last column `COVERAGE` has each partition's `CoverageCounter.counts` as bytes, in one of its rows.
    """
    read = _with_fitted_times(run, frame, read)
    positions = {sql: index for index, sql in enumerate(dict.fromkeys([*kept, *read.values()]))}
    types = [pa.list_(type.value_type) if pa.types.is_fixed_size_list(type) else type for type in result_types]
    score = functools.partial(_score_partition, function, list(read), types, count_coverage)
    scored = map_arrow_batches(
        frame.selectExpr(*(f"{sql} AS k{index}" for sql, index in positions.items())),
        [positions[sql] for sql in kept],
        [positions[sql] for sql in read.values()],
        score,
        spark_schema([*types, pa.binary()] if count_coverage else types),
        setup=functools.partial(_load_scorer, run.folder, device),
        setup_key=(json_sha256(dataclasses.asdict(run.record)), run.folder.shown, device),
    )
    return scored.withColumnRenamed(f"r{len(types)}", COVERAGE) if count_coverage else scored


def spark_schema(types: Sequence[pa.DataType]) -> StructType:
    from pyspark.sql import types as T
    from pyspark.sql.pandas.types import from_arrow_type

    spark_types = [from_arrow_type(type, prefer_timestamp_ntz=True) for type in types]
    return T.StructType([T.StructField(f"r{index}", type) for index, type in enumerate(spark_types)])


def sum_coverage(cells: Iterable[bytes | bytearray]) -> np.ndarray:
    """Sum the partitions' counts in the column `COVERAGE`. If there are no cells, and so no rows, return a single 0."""
    return functools.reduce(np.add, (np.frombuffer(cell, np.int64) for cell in cells), np.zeros(1, np.int64))


def _with_fitted_times(run: StoredRun, frame: DataFrame, read: dict[str, str]) -> dict[str, str]:
    """Strip the time zone from columns that had none in training. Only the driver knows the session's zone."""
    times = [name for name in run.transform._zones if name in read]
    if not times:
        return read
    fields = frame.selectExpr(*(read[name] for name in times)).schema
    return read | {
        name: run.transform._time_as_fitted(name, read[name], field.dataType, frame.sparkSession)
        for name, field in zip(times, fields, strict=True)
    }


def _load_scorer(folder: Folder, device: DeviceKind | None) -> Scorer:
    if not is_finished(folder):
        raise DatasetError(
            f"the executor on {socket.gethostname()} doesn't see {folder.shown}. Put the run on a shared path."
        )
    return scorer_of(open_run(folder), device)


def _score_partition(
    function: BatchFunction,
    names: Sequence[str],
    types: Sequence[pa.DataType],
    count_coverage: bool,
    scorer: Scorer,
    batches: Iterable[pa.RecordBatch],
    partition: int,
) -> Iterator[pa.RecordBatch]:
    coverage = CoverageCounter(scorer.run.transform._encoder) if count_coverage else None

    def results() -> Iterator[pa.RecordBatch]:
        rows = 0
        for batch in batches:
            columns = dict(zip(names, batch.columns, strict=True))
            arrays = function(scorer, columns, RowLocation(rows, partition), coverage)
            typed = [array.cast(type) for array, type in zip(arrays, types, strict=True)]
            yield pa.record_batch(typed, names=[f"r{index}" for index in range(len(types))])
            rows += len(batch)

    return results() if coverage is None else _with_coverage_column(results(), coverage)


def _with_coverage_column(batches: Iterator[pa.RecordBatch], coverage: CoverageCounter) -> Iterator[pa.RecordBatch]:
    """Add a column that is null but for the last batch's first row, which gets the counts once they are complete."""
    last = next(batches)
    for batch in batches:
        yield last.append_column(COVERAGE, pa.nulls(len(last), pa.binary()))
        last = batch
    cells = pa.concat_arrays([pa.array([coverage.counts.tobytes()]), pa.nulls(len(last) - 1, pa.binary())])
    yield last.append_column(COVERAGE, cells)
