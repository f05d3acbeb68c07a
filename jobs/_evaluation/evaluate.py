"""Compute a run's metrics and column importances on any source of labelled rows."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, cast

import numpy as np
import pyarrow as pa

from tensorspan.bridge import ConversionError
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.ship import executor_errors
from tensorspan.bridge._base.spark import is_dataframe
from tensorspan.bridge.internal import LocalRows, mix

from .._artifacts.prepared import is_prepared, open_prepared
from .._artifacts.records import ReadType
from .._artifacts.run import DATA, StoredRun
from .._assembly.inputs import Arrays
from .._assembly.targets.target import Scores
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import DeviceKind
from .._etl.labels import target_column_types
from .._inference.read_request import request_for
from .._io.files import check_exists
from .._io.scratch import scratch_in
from .._io.session import spark_for
from .._io.table import DataSource, Table, collect_arrow
from .._training.importance import importances
from .events import evaluate_events_in_spark, evaluate_events_locally
from .labelled import NO_ROWS, labelled_rows, targets_of
from .local import evaluate_rows, named_batches

if TYPE_CHECKING:
    from .._inference.scorer import Scorer

AnyRows: TypeAlias = "DataSource | LocalRows"

MOST_ROWS = 1 << 15  # the most rows for importance, which scores them once for each column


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
    events = run.config.data.events
    with _as_job_errors():
        if _is_for_spark(source):
            with _table_of(run, source, by, options or {}, master, console) as table:
                from .in_spark import evaluate_table

                if events:
                    return evaluate_events_in_spark(run, events, table, by, device)
                return evaluate_table(run, table, by, device, console)
        if events:
            return evaluate_events_locally(run, scorer(), events, cast(LocalRows, source), by)
        return evaluate_rows(run, scorer(), cast(LocalRows, source), by, console)


def importance(run: StoredRun, scorer: Callable[[], Scorer], source: AnyRows | None, console: Console) -> pa.Table:
    """Compute the importances on `source`. Without one, use those that the run stored, or its validation rows."""
    if run.config.data.events:
        raise JobError("a run on events reads only each user's earlier items, so it has no columns to rank.")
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
    wants = key_columns | target_column_types(run.config, run.record.data)
    with spark_for([source], master) as spark, scratch_in(spark, _shared_folder(run)) as scratch:
        from .._io.read import read_table

        yield read_table(spark, source, request_for(run, options, wants, "text", scratch, console))


def _shared_folder(run: StoredRun) -> str:
    """Choose where scratch files go: in the run's folder, which the executors see, unless it is read-only."""
    if not run.folder.local:
        return run.folder.shown
    return run.folder.root if os.access(run.folder.root, os.W_OK) else tempfile.gettempdir()


def _validation_rows(run: StoredRun) -> Arrays:
    if not is_prepared(run.folder.child(DATA)):
        raise JobError(f"{run.folder.shown} doesn't hold its validation rows. Pass importance some labelled rows.")
    return open_prepared(run.folder.child(DATA)).sets["valid"][:MOST_ROWS]


def _sampled_rows(run: StoredRun, scorer: Scorer, source: AnyRows, console: Console) -> Arrays:
    """Return up to `MOST_ROWS` rows of `source`, encoded as in prepared data."""
    if _is_for_spark(source):
        with _table_of(run, source, None, {}, None, console) as table:
            source = _sample_of(run, table)
    batches = [pa.table(columns) for columns, _ in named_batches(run, cast(LocalRows, source), [])]
    if not batches:
        raise JobError(NO_ROWS)
    rows = pa.concat_tables(batches)
    if len(rows) > MOST_ROWS:
        rows = rows.take(np.argsort(mix(np.arange(len(rows), dtype=np.uint64)))[:MOST_ROWS])
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    return labelled_rows(targets_of(run), scorer, columns, RowLocation(0), None)


def _sample_of(run: StoredRun, table: Table) -> pa.Table:
    """Collect up to `MOST_ROWS` rows, chosen by a hash of their positions so that equal rows aren't drawn together."""
    from .in_spark import read_columns

    columns = read_columns(run, table)
    frame = table.frame.selectExpr(
        *(f"{sql} AS s{index}" for index, sql in enumerate(columns.values())),
        "xxhash64(monotonically_increasing_id()) AS lot",
    )
    return collect_arrow(frame.orderBy("lot").limit(MOST_ROWS).drop("lot").toDF(*columns))
