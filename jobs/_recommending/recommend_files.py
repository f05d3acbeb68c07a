"""The commands `recommend` and `similar`: from files or tables, to files or a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from .._artifacts.run import StoredRun
from .._base.console import Console
from .._config.settings import DeviceKind
from .._inference.output_files import as_written, output_to
from .._inference.predict import kept_positions
from .._inference.read_request import request_for
from .._io.table import PassthroughColumns, Table
from .catalogue import catalogue_of
from .recommend import check_request, item_table, recommend_in_spark, result_names
from .similar import similar_in_spark, similar_names


class Sources(NamedTuple):
    users: str
    items: str | None
    exclude: str | None


def recommend_files(
    run: StoredRun,
    sources: Sources,
    k: int,
    out: str,
    options: Mapping[str, object],
    master: str | None,
    console: Console,
    device: DeviceKind | None,
) -> None:
    check_request(run, k)
    with output_to(out, sources, options, master) as output:
        from .._io.read import read_table

        def read(source: str, passthrough: PassthroughColumns | None = None) -> Table:
            request = request_for(run, options, {}, "text", output.scratch, console, passthrough)
            return read_table(output.spark, source, request)

        users = read(sources.users, PassthroughColumns(output.format))
        kept = kept_positions(users, None, result_names(run))
        if "place" not in users.frame.columns:
            users = dataclasses.replace(
                users, frame=users.frame.selectExpr("*", "monotonically_increasing_id() AS place")
            )
        catalogue = catalogue_of(run, item_table(run, read(sources.items)) if sources.items else None, console)
        exclude = read(sources.exclude) if sources.exclude else None
        frame = recommend_in_spark(run, users, [*as_written(users, kept), "place"], catalogue, k, exclude, device)
        place = f"k{len(kept)}"
        if output.format:  # The users are ranked in parallel, and then one task writes the rows.
            frame = frame.repartition(1).sortWithinPartitions(place, "rank")
        rows = output.write(frame.drop(place).toDF(*users.names, *result_names(run)))
    console.say(f"wrote {out}  ({rows:,} rows)")


def similar_files(
    run: StoredRun,
    source: str | None,
    k: int,
    out: str,
    options: Mapping[str, object],
    master: str | None,
    console: Console,
    device: DeviceKind | None,
) -> None:
    """Write the items that are most like those of `source` or, without one, like each item of the run."""
    check_request(run, k, "similar")
    with output_to(out, [source], options, master) as output:
        from .._io.read import read_table

        queries = catalogue = catalogue_of(run, None, console)
        if source is not None:
            table = read_table(output.spark, source, request_for(run, options, {}, "text", output.scratch, console))
            queries = catalogue_of(run, item_table(run, table), console)
        frame = similar_in_spark(run, output.spark, queries, catalogue, k, device)
        if output.format:
            frame = frame.repartition(1).sortWithinPartitions("k0", "rank")
        rows = output.write(frame.toDF(*similar_names(run)))
    console.say(f"wrote {out}  ({rows:,} rows)")
