"""Evaluate a run on a later log of events, by ranking the catalogue after each user's stored history."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.lists import decoded, unnested
from tensorspan.bridge._arrow.ragged import offsets_of
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import FIRST_ID, CoverageCounter, LocalRows

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Accumulator, Scores
from .._assembly.metrics.ranking import observe_rankings
from .._assembly.rankings import NO_PAIRS, ItemLists, are_in_lists
from .._assembly.targets.next_items import events_of
from .._base.console import Console
from .._base.errors import JobError
from .._config.settings import DeviceKind
from .._inference.executors import score_on_executors
from .._io.table import Table
from .._recommending.catalogue import Catalogue, catalogue_by_id, keys_of
from .._recommending.known_ids import check_known_users, values_of
from .._recommending.local_rows import select_columns
from .._recommending.recommender import USERS_AT_ONCE, EventRecommender, recommender_for
from .._tasks.registry import stored_target
from .labelled import NO_ROWS
from .slices import local_slices, slice_sql, slices_table
from .spark_metrics import as_columns, collect_slices, metrics_by_slice, persisted, with_slice

if TYPE_CHECKING:
    from .._inference.scorer import Scorer


def evaluate_locally(
    run: StoredRun, scorer: Scorer, source: LocalRows, by: str | None, console: Console
) -> Scores | pa.Table:
    events = events_of(run.config)
    log = select_columns(source, list(dict.fromkeys([events.user, events.item, by or events.user])), "the data")
    if not len(log):
        raise JobError(NO_ROWS)
    check_known_users(run, log[events.user].chunks)
    catalogue = catalogue_by_id(run)
    users = log[events.user].combine_chunks()
    items = log[events.item].combine_chunks()
    if by is None:
        return _score_log(catalogue, scorer, users, items)
    values, slices = local_slices(by, log[by].combine_chunks())
    scores = [_score_log(catalogue, scorer, users.take(indices), items.take(indices)) for indices in slices]
    return slices_table(by, values, scores)


def evaluate_in_spark(
    run: StoredRun, table: Table, by: str | None, device: DeviceKind | None, console: Console
) -> Scores | pa.Table:
    events = events_of(run.config)
    user = table.column(events.user, "for the events")
    item = table.column(events.item, "for the events")
    check_known_users(run, values_of(table.frame.select(user)))
    log = table.frame.selectExpr(f"{slice_sql(table, by)} AS value", f"{user} AS user", f"{item} AS item")
    no_users = ItemLists(np.zeros(0, np.int32), np.zeros(1, np.int64))
    example = as_columns(observe_rankings(np.zeros((0, 1), np.int32), no_users, 0))
    observed = score_on_executors(
        run,
        log.groupBy("value", "user").agg({"item": "collect_list"}).toDF("value", "user", "items"),
        kept=["value"],
        read={"user": "user", "items": "items"},
        function=functools.partial(_observe_batch, catalogue_by_id(run)),
        result_types=[column.type for column in example.values()],
        device=device,
    )
    with persisted(with_slice(observed.toDF("value", *example))) as rows:
        slices = collect_slices(rows)
        found = metrics_by_slice(rows.drop("value"), stored_target(run).metrics(), slices)
    scores = [found[key] for key in slices.keys]
    return scores[0] if by is None else slices_table(by, slices.values, scores)


def _score_log(catalogue: Catalogue, scorer: Scorer, users: pa.Array, items: pa.Array) -> Scores:
    """Compute the metrics of a log, given the user and the item of each event."""
    keys = keys_of(users)
    _, first_rows, counts = np.unique(keys, return_index=True, return_counts=True)
    lists = pa.LargeListArray.from_arrays(offsets_of(counts), items.take(np.argsort(keys, kind="stable")))
    accumulator = Accumulator(scorer.target.metrics())
    for start in range(0, len(first_rows), USERS_AT_ONCE):
        chunk = slice(start, start + USERS_AT_ONCE)
        accumulator.add(_observe_users(catalogue, scorer, users.take(first_rows[chunk]), lists[chunk]))
    return accumulator.results()


def _observe_batch(
    catalogue: Catalogue,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation,
    coverage: CoverageCounter | None,
) -> Iterable[pa.Array]:
    return as_columns(_observe_users(catalogue, scorer, columns["user"], columns["items"])).values()


def _observe_users(catalogue: Catalogue, scorer: Scorer, users: pa.Array, item_lists: pa.Array) -> Arrays:
    """Rank the catalogue for each user, and compare the top with the distinct items in that user's list."""
    config = scorer.run.config
    recommender = recommender_for(scorer, catalogue)
    assert isinstance(recommender, EventRecommender)
    histories = recommender.histories(users)
    lengths, items = unnested(decoded(item_lists))
    later = ItemLists(recommender.indices_of(items) + FIRST_ID, offsets_of(lengths))

    user_rows, _ = later.pairs
    _, first_occurrences = np.unique(np.column_stack([user_rows, keys_of(items)]), axis=0, return_index=True)
    is_relevant = np.zeros(len(items), bool)
    is_relevant[first_occurrences] = True
    is_relevant &= items.is_valid().to_numpy(zero_copy_only=False)
    if not events_of(config).repeats:
        is_relevant &= ~are_in_lists(later.pairs, histories)

    top = recommender.top_items(
        {events_of(config).user: users}, max(config.model.recall_at), NO_PAIRS, RowLocation(0)
    ).places
    return observe_rankings(top, later.filter(is_relevant), len(catalogue.values))
