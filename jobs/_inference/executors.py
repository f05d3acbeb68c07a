"""Score a DataFrame with a run on Spark's executors, and add the results as columns."""

from __future__ import annotations

import dataclasses
import functools
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge import DatasetError
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.storage import Folder, json_sha256
from tensorspan.bridge.internal import CoverageCounter, append_feature_columns

from .._artifacts.run import StoredRun, is_finished, open_run
from .._base.errors import require
from .._config.settings import DeviceKind

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from .scorer import Scorer

GAPS = "gaps"

# Computes result columns from a scorer, a batch's columns by name, its first row's position and a gap counter.
BatchFunction = Callable[["Scorer", dict[str, pa.Array], RowLocation, CoverageCounter | None], Iterable[pa.Array]]

# A Python worker outlives its tasks, so it caches the scorer of the last run that it used.
_loaded: dict[tuple[object, ...], Scorer] = {}


def scorer_of(run: StoredRun, device: DeviceKind | None, assigned: Sequence[str] | None = None) -> Scorer:
    require("train")
    from .device import scoring_device
    from .scorer import Scorer

    return Scorer(run, scoring_device(device, run.config.train.device, assigned))


def on_executors(
    run: StoredRun,
    frame: DataFrame,
    kept: Sequence[str],
    read: dict[str, str],
    work: BatchFunction,
    results: Sequence[pa.DataType],
    device: DeviceKind | None,
    counts_gaps: bool = False,
) -> DataFrame:
    """Apply `work` to each batch, and return the `kept` columns as `k<i>` and the results as `r<i>`.

    `read` has a SQL expression for each column that `work` needs, and `results` has the types that it returns. With
    `counts_gaps`, a last column `GAPS` has each partition's `CoverageCounter.counts` as bytes, in one of its rows.
    """
    from pyspark.sql import types as T
    from pyspark.sql.pandas.types import from_arrow_type

    read = _with_fitted_times(run, frame, read)
    expressions = list(dict.fromkeys([*kept, *read.values()]))
    places = {sql: index for index, sql in enumerate(expressions)}
    frame = frame.selectExpr(*(f"{sql} AS k{index}" for sql, index in places.items()))

    types = [pa.list_(type.value_type) if pa.types.is_fixed_size_list(type) else type for type in results]
    added = pa.schema([(f"r{index}", type) for index, type in enumerate(types)] + [(GAPS, pa.binary())] * counts_gaps)
    fields = [T.StructField(field.name, from_arrow_type(field.type, prefer_timestamp_ntz=True)) for field in added]
    task = _Task(run.folder, json_sha256(dataclasses.asdict(run.record)), device, list(read), work, added)
    passthrough = [places[sql] for sql in kept]
    scores = append_feature_columns(
        frame, passthrough, [places[sql] for sql in read.values()], task, T.StructType(fields)
    )
    return scores.toDF(*scores.columns[: len(kept)], *added.names)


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


def summed_gaps(cells: Iterable[bytes | bytearray]) -> np.ndarray:
    """Sum the partitions' counts in the column `GAPS`. If there are no cells, and so no rows, return a single 0."""
    return functools.reduce(np.add, (np.frombuffer(cell, np.int64) for cell in cells), np.zeros(1, np.int64))


@dataclass(frozen=True)
class _Task:
    """The function that runs on each partition. Its batches have the columns that `work` reads, called `names`."""

    folder: Folder
    identity: str
    device: DeviceKind | None
    names: Sequence[str]
    work: BatchFunction
    added: pa.Schema

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        context = TaskContext.get()
        place = RowLocation(0, context.partitionId() if context else None)
        counter = None
        previous = None  # Each result is held back for one batch, because the last must carry the counts.
        for batch in filter(len, batches):
            scorer = _scorer_at(self.folder, self.identity, self.device)
            if GAPS in self.added.names:
                counter = counter or CoverageCounter(scorer.target.inputs.transform._encoder)
            if previous is not None:
                yield previous
            previous = self._scored(scorer, batch, place, counter)
            place = place._replace(row=place.row + len(batch))
        if previous is not None:
            yield previous if counter is None else _with_counts(previous, counter)

    def _scored(
        self, scorer: Scorer, batch: pa.RecordBatch, place: RowLocation, gaps: CoverageCounter | None
    ) -> pa.RecordBatch:
        columns = dict(zip(self.names, batch.columns, strict=True))
        results = [*self.work(scorer, columns, place, gaps), *([pa.nulls(len(batch))] if gaps else [])]
        typed = [array.cast(type) for array, type in zip(results, self.added.types, strict=True)]
        return pa.record_batch(typed, names=self.added.names)


def _with_counts(batch: pa.RecordBatch, counter: CoverageCounter) -> pa.RecordBatch:
    """Put the counter's counts in the first row of the batch's last column."""
    cells = pa.concat_arrays([pa.array([counter.counts.tobytes()]), pa.nulls(len(batch) - 1, pa.binary())])
    return batch.set_column(batch.num_columns - 1, GAPS, cells)


def _scorer_at(folder: Folder, identity: str, device: DeviceKind | None) -> Scorer:
    """Return this Python worker's cached scorer, and load it first if the run or the device has changed."""
    from pyspark import TaskContext

    task = TaskContext.get()
    gpus = task.resources().get("gpu") if task else None
    assigned = gpus.addresses if gpus else []
    key = identity, device, *assigned
    if key not in _loaded:
        if not is_finished(folder):
            raise DatasetError(
                f"the executor on {socket.gethostname()} doesn't see {folder.shown}. Put the run on a shared path."
            )
        _loaded.clear()
        _loaded[key] = scorer_of(open_run(folder), device, assigned)
    return _loaded[key]
