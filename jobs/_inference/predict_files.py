"""The `predict` command: from files or a table, to files or a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .._artifacts.run import StoredRun
from .._assembly.drift import warn_of_counted_drift
from .._base.console import Console
from .._config.settings import DeviceKind
from .._io.table import PassthroughColumns, Table
from .executors import COVERAGE, sum_coverage
from .output_files import as_written, output_to
from .predict import OTHER_COLUMN, PREDICTIONS, Wanted, kept_positions, score_table
from .read_request import request_for

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def predict_files(
    run: StoredRun,
    source: str,
    out: str,
    keep: Sequence[str] | None,
    options: Mapping[str, object],
    master: str | None,
    console: Console,
    device: DeviceKind | None = None,
    wanted: Wanted = PREDICTIONS,
) -> None:
    results = wanted.schema(run).names
    with output_to(out, [source], options, master) as output:
        from pyspark.sql import Observation
        from pyspark.sql import functions as F

        from .._io.read import read_table

        request = request_for(
            run, options, {}, "text", output.scratch, console, PassthroughColumns(output.format, keep)
        )
        table = read_table(output.spark, source, request)
        kept = kept_positions(table, keep, results, OTHER_COLUMN)
        observation = Observation()
        frame = _in_order(run, table, kept, device, wanted, one_file=bool(output.format))
        # The counts travel as text, because Spark 3.5 can't pass an observed list to Python.
        coverage = F.concat_ws(" ", F.collect_list(F.hex(COVERAGE)))
        frame = frame.observe(observation, coverage.alias(COVERAGE)).drop(COVERAGE)
        rows = output.write(frame.toDF(*(table.names[position] for position in kept), *results))
    warn_of_counted_drift(run, sum_coverage(map(bytes.fromhex, observation.get[COVERAGE].split())), console)
    console.say(f"wrote {out}  ({rows:,} rows)")


def _in_order(
    run: StoredRun, table: Table, kept: list[int], device: DeviceKind | None, wanted: Wanted, one_file: bool
) -> DataFrame:
    """Score the table, with the result's rows in the order of the input."""
    frame = table.frame
    columns = as_written(table, kept)
    if "place" not in frame.columns:
        frame = frame.selectExpr("*", "monotonically_increasing_id() AS place")
    elif not one_file:
        frame = frame.orderBy("place")
    scores = score_table(
        run, dataclasses.replace(table, frame=frame), [*columns, "place"], device, wanted, count_coverage=True
    )
    place = f"k{len(columns)}"
    if one_file:  # The rows are scored in parallel, and then one task writes them.
        scores = scores.repartition(1).sortWithinPartitions(place)
    return scores.drop(place)
