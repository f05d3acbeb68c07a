"""Evaluate a run on labelled rows, in this process or on a DataFrame's executors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import CoverageCounter, LocalRows, map_arrow_batches

from .._artifacts.run import StoredRun
from .._assembly.drift import warn_of_counted_drift
from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Scores, compute_metrics
from .._assembly.targets.retrieval import rank_items
from .._assembly.targets.target import Target, concatenate_rows, take_rows
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import DeviceKind
from .._etl.labels import TargetColumns
from .._inference.executors import COVERAGE, score_on_executors, spark_schema, sum_coverage
from .._io.table import Table, collect_arrow
from .._tasks.registry import stored_target
from .labelled import NO_ROWS, encode_labelled, labelled_batches, labelled_columns, targets_of
from .slices import local_slices, slice_sql, slices_table
from .spark_metrics import as_arrays, as_columns, collect_slices, metrics_by_slice, persisted, with_slice

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from .._inference.scorer import Scorer


def evaluate_locally(
    run: StoredRun, scorer: Scorer, source: LocalRows, by: str | None, console: Console
) -> Scores | pa.Table:
    target = scorer.target
    targets = targets_of(run)
    coverage = CoverageCounter(run.transform._encoder)
    parts = []
    by_chunks = []
    for columns, start in labelled_batches(run, source, [] if by is None else [by]):
        parts.append(scorer.observe(encode_labelled(targets, scorer, columns, start, coverage)))
        if by is not None:
            by_chunks.append(columns[by])
    if not parts:
        raise JobError(NO_ROWS)
    warn_of_counted_drift(run, coverage.counts, console)
    observed = target.with_ranks(concatenate_rows(parts))
    if by is None:
        return target.score(observed, details=True)
    values, slices = local_slices(by, pa.concat_arrays(by_chunks))
    return slices_table(by, values, [target.score(take_rows(observed, indices)) for indices in slices])


def evaluate_in_spark(
    run: StoredRun, table: Table, by: str | None, device: DeviceKind | None, console: Console
) -> Scores | pa.Table:
    """Score the rows once on the executors, and then compute each label's metrics there."""
    target = stored_target(run)
    no_rows = target.split_observed(target.observe_no_rows())
    with contextlib.ExitStack() as stack:
        observed = stack.enter_context(persisted(_observe_table(run, target, table, by, device)))
        slices = collect_slices(observed)
        counts = observed.where(f"{COVERAGE} IS NOT NULL").select(COVERAGE).collect()
        warn_of_counted_drift(run, sum_coverage(row[0] for row in counts), console)

        by_label: dict[int, dict[str, Scores]] = {key: {} for key in slices.keys}
        for index, (label, part) in enumerate(target.by_label.items()):
            columns = [f"{key}_{index} AS `{key}`" for key in no_rows[label]]
            rows = observed.selectExpr("slice", *columns).where("NOT isnan(label)")
            if part.retrieves:
                rows = stack.enter_context(persisted(_with_ranks(rows)))
            metrics = part.metrics(details=by is None)
            found = metrics_by_slice(rows, metrics, slices)
            for key in slices.keys:
                by_label[key][label] = found[key] if key in found else compute_metrics(metrics, no_rows[label])
    scores = [target.join_labels(by_label[key]) for key in slices.keys]
    return scores[0] if by is None else slices_table(by, slices.values, scores)


def _observe_table(
    run: StoredRun, target: Target, table: Table, by: str | None, device: DeviceKind | None
) -> DataFrame:
    """Return a DataFrame of each row's slice, the columns of `_label_columns`, and the coverage counts."""
    example = _label_columns(target, target.observe_no_rows())
    observed = score_on_executors(
        run,
        table.frame,
        kept=[slice_sql(table, by)],
        read=labelled_columns(run, table),
        function=functools.partial(_observe_batch, targets_of(run)),
        result_types=[column.type for column in example.values()],
        device=device,
        count_coverage=True,
    )
    return with_slice(observed.toDF("value", *example, COVERAGE))


def _observe_batch(
    targets: TargetColumns,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation,
    coverage: CoverageCounter | None,
) -> list[pa.Array]:
    target = scorer.target
    observed = scorer.observe(encode_labelled(targets, scorer, columns, start, coverage))
    results = _label_columns(target, observed)
    return [results[name] for name in _label_columns(target, target.observe_no_rows())]


def _label_columns(target: Target, observed: Arrays) -> dict[str, pa.Array]:
    """Convert each label's arrays to columns, whose names end in the label's index, as in `prediction_0`."""
    by_label = target.split_observed(observed).values()
    return as_columns({f"{key}_{index}": rows[key] for index, rows in enumerate(by_label) for key in rows})


def _with_ranks(rows: DataFrame) -> DataFrame:
    """Do as `Retrieval.with_ranks` does. The distinct items' vectors go to the driver, and from there to each task."""
    distinct = rows.select("item_key", "item_vector").dropDuplicates(["item_key"])
    items = as_arrays(collect_arrow(distinct).sort_by("item_key"))
    kept = [name for name in ("slice", "label", "weight") if name in rows.columns]
    rows = rows.select(*kept, "item_key", "user_vector")
    function = functools.partial(_rank_batches, rows.columns, items)
    returns = spark_schema([pa.float64(), pa.int64()])
    ranked = map_arrow_batches(rows, range(len(kept)), range(len(rows.columns)), function, returns)
    return ranked.toDF(*kept, "rank", "candidates")


def _rank_batches(
    names: list[str], items: Arrays, batches: Iterable[pa.RecordBatch], partition: int
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows = as_arrays(pa.record_batch(batch.columns, names=names))
        ranked = rank_items(rows, items["item_key"], items["item_vector"])
        yield pa.RecordBatch.from_pydict({"rank": ranked["rank"], "candidates": ranked["candidates"].astype(np.int64)})
