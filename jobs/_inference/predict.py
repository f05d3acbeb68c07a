"""Add a run's predictions to a DataFrame."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.spark import with_numbered_columns
from tensorspan.bridge.internal import CoverageCounter

from .._artifacts.run import StoredRun
from .._assembly.targets.target import PREDICTION
from .._base.errors import JobError
from .._config.settings import DeviceKind
from .._io.table import Table
from .._tasks.registry import stored_target
from .executors import score_on_executors
from .towers import VECTOR, Tower, columns_read

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from .scorer import Scorer

OTHER_COLUMN = "Rename it, --keep only others, or give the result another name with --column."


def predict_frame(
    run: StoredRun,
    frame: DataFrame,
    keep: Sequence[str] | None,
    tower: Tower | None,
    device: DeviceKind | None,
    column: str = PREDICTION,
) -> DataFrame:
    table = Table(with_numbered_columns(frame), tuple(frame.columns), "the DataFrame")
    results = [result_column_name(name, column) for name in result_schema(run, tower).names]
    kept = kept_positions(table, keep, results, "Rename it." if tower else OTHER_COLUMN)
    scores = score_table(run, table, [f"c{position}" for position in kept], device, tower)
    return scores.toDF(*(table.names[position] for position in kept), *results)


def result_column_name(result: str, column: str) -> str:
    """Rename a result for the user's `column`, which replaces `prediction` and is put before `probability`."""
    if not isinstance(column, str) or not column:
        raise JobError(f"column must be a name, such as 'score', not {column!r}.")
    if column == PREDICTION:
        return result
    if result.startswith(PREDICTION):
        return column + result.removeprefix(PREDICTION)
    return f"{column}_{result}"


def result_schema(run: StoredRun, tower: Tower | None = None) -> pa.Schema:
    return pa.schema({VECTOR: pa.list_(pa.float32())}) if tower else stored_target(run).result_schema


def kept_positions(
    table: Table, keep: Sequence[str] | None, results: Sequence[str], fix: str = "Rename it."
) -> list[int]:
    """Return the positions of the columns to `keep`, by default all. Raises `JobError` if one has a result's name."""
    if keep is None:
        kept = list(range(len(table.names)))
    else:
        names = [keep] if isinstance(keep, str) else keep
        kept = [table.position(name, "to keep") for name in names]
    taken = {table.names[position].lower() for position in kept}
    for result in results:
        if result.lower() in taken:
            raise JobError(f"{table.source} has a column {result!r} already. {fix}")
    return kept


def feature_columns(run: StoredRun, table: Table, tower: Tower | None = None) -> dict[str, str]:
    """Map each column that the model, or its `tower`, reads to its name in `table.frame`."""
    columns = {name: table.column(name, "for the model's features") for name in columns_read(run, tower)}
    if tower is None:  # Building this plan checks the columns' types, and runs no Spark job.
        run.transform.apply(table.frame.select(*columns.values()).toDF(*columns).limit(0))
    return columns


def score_table(
    run: StoredRun,
    table: Table,
    kept: Sequence[str],
    device: DeviceKind | None,
    tower: Tower | None = None,
    count_coverage: bool = False,
) -> DataFrame:
    """Score a table on the executors. The result has the columns that `score_on_executors` describes."""
    read = feature_columns(run, table, tower)
    function = functools.partial(_results, tower)
    return score_on_executors(
        run, table.frame, kept, read, function, result_schema(run, tower).types, device, count_coverage
    )


def _results(
    tower: Tower | None,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation,
    coverage: CoverageCounter | None,
) -> Iterable[pa.Array]:
    return scorer.results(columns, tower, start, coverage).values()
