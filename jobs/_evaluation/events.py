"""Evaluate a run on a later log of events, by ranking the catalogue after each user's stored history."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import FIRST_ID, CoverageCounter, LocalRows, decoded, offsets_of, unnested

from .._artifacts.run import StoredRun
from .._assembly.rankings import BY_USER, ItemLists, RankingMetrics, are_among, user_metrics
from .._assembly.targets.target import Scores
from .._base.errors import JobError
from .._config.settings import DeviceKind, Events
from .._inference.executors import on_executors
from .._io.table import Table, collect_arrow
from .._recommending.catalogue import Catalogue, catalogue_by_id, keys_of
from .._recommending.known_ids import check_known_users, values_of
from .._recommending.local_rows import select_columns
from .._recommending.recommender import recommender_for
from .labelled import NO_ROWS
from .local import groups_of

if TYPE_CHECKING:
    from .._inference.scorer import Scorer

USERS_AT_ONCE = 1 << 13


def evaluate_events_locally(
    run: StoredRun, scorer: Scorer, events: Events, source: LocalRows, by: str | None
) -> Scores | pa.Table:
    log = select_columns(source, list(dict.fromkeys([events.user, events.item, by or events.user])), "the data")
    if not len(log):
        raise JobError(NO_ROWS)
    check_known_users(run, log[events.user].chunks)
    catalogue = catalogue_by_id(run)
    if by is None:
        return _scores_here(run, scorer, catalogue, log)
    values, groups = groups_of(by, log[by].combine_chunks())
    rows = [_scores_here(run, scorer, catalogue, log.take(group)) for group in groups]
    return pa.Table.from_pylist(rows).add_column(0, by, values)


def _scores_here(run: StoredRun, scorer: Scorer, catalogue: Catalogue, log: pa.Table) -> Scores:
    """Compute the ranking metrics of a log whose first two columns are the user and the item."""
    users, items = (column.combine_chunks() for column in log.columns[:2])
    keys = keys_of(users)
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    lists = pa.LargeListArray.from_arrays(offsets_of(counts), items.take(np.argsort(keys, kind="stable")))
    totals = RankingMetrics(run.config.model.recall_at, len(catalogue.values))
    digest = catalogue.digest
    for start in range(0, len(firsts), USERS_AT_ONCE):
        chunk = slice(start, start + USERS_AT_ONCE)
        metrics, places, has_new = _by_user(catalogue, digest, scorer, users.take(firsts[chunk]), lists[chunk])
        totals.add({name: array[has_new] for name, array in metrics.items()}, places[has_new])
    return totals.scores()


def evaluate_events_in_spark(
    run: StoredRun, events: Events, table: Table, by: str | None, device: DeviceKind | None
) -> Scores | pa.Table:
    ks = list(dict.fromkeys(run.config.model.recall_at))
    names = [f"{name}@{k}" for k in ks for name in BY_USER]
    catalogue = catalogue_by_id(run)
    user, item = (table.column(name, "for the events") for name in (events.user, events.item))
    check_known_users(run, values_of(table.frame.select(user)))
    group = "0" if by is None else table.column(by, "to group by")
    spark = table.frame.sparkSession
    by_user = "SELECT slice, user, collect_list(item) AS items FROM {log} GROUP BY slice, user"
    lists = spark.sql(by_user, log=table.frame.selectExpr(f"{group} AS slice", f"{user} AS user", f"{item} AS item"))
    work = functools.partial(_observed, catalogue, catalogue.digest)
    types = [*(pa.float64() for _ in names), pa.list_(pa.int32())]
    observed = on_executors(run, lists, ["slice"], {"user": "user", "items": "items"}, work, types, device)
    means = ", ".join(f"avg(`{name}`) AS `{name}`" for name in names)
    coverage = ", ".join(f"count(DISTINCT IF(rank < {k} AND place >= 0, place, NULL)) AS `coverage@{k}`" for k in ks)
    exploded = "SELECT slice, posexplode(places) AS (rank, place) FROM {rows}"
    query = f"""
        SELECT m.*, {", ".join(f"`coverage@{k}`" for k in ks)}
        FROM (SELECT slice, {means}, count(`{names[0]}`) AS users FROM {{rows}} GROUP BY slice) m
        JOIN (SELECT slice, {coverage} FROM ({exploded}) GROUP BY slice) c
        ON m.slice <=> c.slice
    """
    rows = observed.toDF("slice", *names, "places").persist()
    try:
        found = collect_arrow(spark.sql(query, rows=rows))
    finally:
        rows.unpersist()
    if not len(found):
        raise JobError(NO_ROWS)
    found = found.take(pc.sort_indices(found["slice"]))
    count = len(catalogue.values)
    columns = {name: found[name].fill_null(np.nan) for name in names}
    columns |= {f"coverage@{k}": found[f"coverage@{k}"].to_numpy() / count for k in ks}
    columns |= {"candidates": [count] * len(found), "users": found["users"]}
    scores = pa.table({name: columns[name] for name in RankingMetrics(ks, 0).scores()})
    return scores.to_pylist()[0] if by is None else scores.add_column(0, by, found["slice"])


def _observed(
    catalogue: Catalogue,
    digest: str,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation,
    gaps: CoverageCounter | None,
) -> Iterator[pa.Array]:
    """Yield each user's metrics and top catalogue indices, or nulls and -1 for a user with nothing to find."""
    metrics, places, has_new = _by_user(catalogue, digest, scorer, columns["user"], columns["items"])
    yield from (pa.array(array, mask=~has_new) for array in metrics.values())
    yield pa.FixedSizeListArray.from_arrays(np.where(has_new[:, None], places, -1).ravel(), places.shape[1])


def _by_user(
    catalogue: Catalogue, digest: str, scorer: Scorer, users: pa.Array, items: pa.Array
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return each user's metrics and top catalogue indices, and whether the user has any of `items` to find."""
    events = scorer.run.config.data.events
    assert events is not None
    recommender = recommender_for(scorer, catalogue, digest)
    histories = recommender.histories(users)
    lengths, flat = unnested(decoded(items))
    later = ItemLists(recommender.places(flat) + FIRST_ID, offsets_of(lengths))
    is_wanted = np.zeros(len(flat), bool)
    is_wanted[np.unique(np.column_stack([later.pairs[0], keys_of(flat)]), axis=0, return_index=True)[1]] = True
    is_wanted &= flat.is_valid().to_numpy(zero_copy_only=False)
    if not events.repeats:
        is_wanted &= ~are_among(later.pairs, histories)
    wanted = later.kept(is_wanted)
    ks = scorer.run.config.model.recall_at
    places = recommender.best_after(histories, max(ks)).places
    return user_metrics(places, wanted, ks), places, wanted.lengths > 0
