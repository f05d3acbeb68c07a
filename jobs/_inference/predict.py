"""Add a run's predictions to a DataFrame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
from .contributions import Contributions
from .executors import score_on_executors
from .towers import VECTOR, Tower, columns_read

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from .scorer import Scorer

OTHER_COLUMN = "Rename it, --keep only others, or give the result another name with --column."


@dataclass(frozen=True)
class Wanted:
    """The columns to add to rows: predictions, which `column` names, or one `tower`'s vectors, and contributions."""

    column: str | None = PREDICTION
    tower: Tower | None = None
    contributions: Contributions | None = None

    def schema(self, run: StoredRun) -> pa.Schema:
        fields = []
        if self.column is not None:
            fields += [
                field.with_name(result_column_name(field.name, self.column)) for field in result_schema(run, self.tower)
            ]
        if self.contributions is not None:
            fields += self.contributions.schema(run)
        return pa.schema(fields)

    def compute(
        self, scorer: Scorer, columns: dict[str, pa.Array], start: RowLocation, coverage: CoverageCounter | None
    ) -> Iterator[pa.Array]:
        if self.column is not None:
            yield from scorer.results(columns, self.tower, start, coverage).values()
        if self.contributions is not None:
            yield from (column.chunk(0) for column in self.contributions.table(scorer, columns, start).columns)


PREDICTIONS = Wanted()


def predict_frame(
    run: StoredRun, frame: DataFrame, keep: Sequence[str] | None, wanted: Wanted, device: DeviceKind | None
) -> DataFrame:
    table = Table(with_numbered_columns(frame), tuple(frame.columns), "the DataFrame")
    results = wanted.schema(run).names
    fix = "Rename it, or keep only others." if wanted.tower or wanted.contributions else OTHER_COLUMN
    kept = kept_positions(table, keep, results, fix)
    scores = score_table(run, table, [f"c{position}" for position in kept], device, wanted)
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
    wanted: Wanted,
    count_coverage: bool = False,
) -> DataFrame:
    """Score a table on the executors. The result has the columns that `score_on_executors` describes."""
    read = feature_columns(run, table, wanted.tower)
    types = wanted.schema(run).types
    return score_on_executors(run, table.frame, kept, read, wanted.compute, types, device, count_coverage)
