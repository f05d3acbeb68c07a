"""Compute a run's metrics and column importances on any source of labelled rows."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard, cast

import numpy as np
import pyarrow as pa

from tensorspan.bridge import ConversionError
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.hashing import mix
from tensorspan.bridge._base.ship import executor_errors
from tensorspan.bridge._base.spark import is_dataframe
from tensorspan.bridge.internal import LocalRows

from .._artifacts.prepared import is_prepared, open_prepared
from .._artifacts.records import ReadType
from .._artifacts.run import DATA, StoredRun
from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Scores
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import DeviceKind
from .._etl.labels import target_column_types
from .._inference.read_request import request_for
from .._io.files import check_exists
from .._io.scratch import scratch_in
from .._io.session import spark_for
from .._io.table import DataSource, Table, collect_arrow
from .._tasks.registry import task_of
from .._training.importance import importances
from . import events, rows
from .labelled import NO_ROWS, encode_labelled, labelled_batches, labelled_columns, targets_of

if TYPE_CHECKING:
    from .._inference.scorer import Scorer

AnyRows: TypeAlias = "DataSource | LocalRows"

MAX_IMPORTANCE_ROWS = 1 << 15  # the most rows for importance, which scores them once for each column


class Evaluation(NamedTuple):
    """How a run's metrics are computed on new data. `no_importance` says why it has no importances, if it has none."""

    locally: Callable[[StoredRun, Scorer, LocalRows, str | None, Console], Scores | pa.Table]
    in_spark: Callable[[StoredRun, Table, str | None, DeviceKind | None, Console], Scores | pa.Table]
    no_importance: str | None = None


# The keys are the values of `Task.row_kind`.
EVALUATIONS = {
    "example": Evaluation(rows.evaluate_locally, rows.evaluate_in_spark),
    "event": Evaluation(
        events.evaluate_locally,
        events.evaluate_in_spark,
        "a run on events reads only each user's earlier items, so it has no columns to rank.",
    ),
}


def evaluate(
    run: StoredRun,
    scorer: Callable[[], Scorer],
    source: AnyRows,
    by: str | None,
    device: DeviceKind | None,
    console: Console,
    options: Mapping[str, object] | None = None,
    master: str | None = None,
) -> Scores | pa.Table:
    """Evaluate in Spark or in this process, as `source` requires. `options` are keys of [data] for reading files."""
    evaluation = EVALUATIONS[task_of(run.config).row_kind]
    with _as_job_errors():
        if not _is_for_spark(source):
            return evaluation.locally(run, scorer(), cast(LocalRows, source), by, console)
        with _table_of(run, source, by, options or {}, master, console) as table:
            return evaluation.in_spark(run, table, by, device, console)


def importance(run: StoredRun, scorer: Callable[[], Scorer], source: AnyRows | None, console: Console) -> pa.Table:
    """Compute the importances on `source`. Without one, use those that the run stored, or its validation rows."""
    reason = EVALUATIONS[task_of(run.config).row_kind].no_importance
    if reason:
        raise JobError(reason)
    by_column = run.metrics.get("importance") if source is None else None
    if by_column is None:
        with _as_job_errors():
            stored = _validation_rows(run) if source is None else _sampled_rows(run, scorer(), source, console)
        by_column = importances(scorer().target, stored, scorer().observe)
    return pa.table({"column": list(by_column), "importance": list(by_column.values())})


def _is_for_spark(source: object) -> TypeGuard[DataSource]:
    return is_dataframe(source) or isinstance(source, str | os.PathLike)


@contextlib.contextmanager
def _as_job_errors() -> Iterator[None]:
    """Raise a `ConversionError`, from this process or from an executor, as a `JobError`."""
    try:
        with executor_errors():
            yield
    except ConversionError as error:
        raise JobError(str(error)) from None


@contextlib.contextmanager
def _table_of(
    run: StoredRun,
    source: DataSource,
    by: str | None,
    options: Mapping[str, object],
    master: str | None,
    console: Console,
) -> Iterator[Table]:
    """Read `source` in Spark as the run read its training data, with the label and the grouping columns."""
    check_exists(source)
    key_columns: dict[str, ReadType] = {name: "any" for name in (by, run.config.data.group) if name}
    read_types = key_columns | target_column_types(run.config, run.record.data)
    with spark_for([source], master) as spark, scratch_in(spark, _shared_folder(run)) as scratch:
        from .._io.read import read_table

        yield read_table(spark, source, request_for(run, options, read_types, "text", scratch, console))


def _shared_folder(run: StoredRun) -> str:
    """Choose where scratch files go: in the run's folder, which the executors see, unless it is read-only."""
    if not run.folder.local:
        return run.folder.shown
    return run.folder.root if os.access(run.folder.root, os.W_OK) else tempfile.gettempdir()


def _validation_rows(run: StoredRun) -> Arrays:
    if not is_prepared(run.folder.child(DATA)):
        raise JobError(f"{run.folder.shown} doesn't hold its validation rows. Pass importance some labelled rows.")
    return open_prepared(run.folder.child(DATA)).sets["valid"][:MAX_IMPORTANCE_ROWS]


def _sampled_rows(run: StoredRun, scorer: Scorer, source: AnyRows, console: Console) -> Arrays:
    """Return up to `MAX_IMPORTANCE_ROWS` rows of `source`, encoded as in prepared data."""
    if _is_for_spark(source):
        with _table_of(run, source, None, {}, None, console) as table:
            source = _sample_of(run, table)
    batches = [pa.table(columns) for columns, _ in labelled_batches(run, cast(LocalRows, source), [])]
    if not batches:
        raise JobError(NO_ROWS)
    sample = pa.concat_tables(batches)
    if len(sample) > MAX_IMPORTANCE_ROWS:
        row_hashes = mix(np.arange(len(sample), dtype=np.uint64))
        sample = sample.take(np.argsort(row_hashes)[:MAX_IMPORTANCE_ROWS])
    columns = {name: sample[name].combine_chunks() for name in sample.column_names}
    return encode_labelled(targets_of(run), scorer, columns, RowLocation(0), None)


def _sample_of(run: StoredRun, table: Table) -> pa.Table:
    """Collect a sample of the rows. It goes by a hash of their positions, so equal rows are not drawn together."""
    columns = labelled_columns(run, table)
    frame = table.frame.selectExpr(
        *(f"{sql} AS s{index}" for index, sql in enumerate(columns.values())),
        "xxhash64(monotonically_increasing_id()) AS row_hash",
    )
    return collect_arrow(frame.orderBy("row_hash").limit(MAX_IMPORTANCE_ROWS).drop("row_hash").toDF(*columns))
