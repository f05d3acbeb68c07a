"""Find each user's top items, on Spark's executors or in this process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.ragged import concatenated_ranges, offsets_of
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.ship import executor_errors
from tensorspan.bridge._base.spark import dataframe_from_arrow, is_dataframe, with_numbered_columns
from tensorspan.bridge.internal import CoverageCounter, LocalRows

from .._artifacts.run import StoredRun
from .._assembly.rankings import NO_PAIRS
from .._assembly.targets.next_items import MAX_K
from .._base.console import Console
from .._base.errors import JobError
from .._inference.executors import score_on_executors
from .._inference.predict import kept_positions
from .._inference.towers import columns_read
from .._io.table import Table, collect_arrow
from .._tasks.registry import task_of
from .arguments import check_rows, check_single_ids
from .catalogue import MAX_ITEMS, Catalogue, catalogue_of, item_column, keys_of
from .known_ids import values_of
from .local_rows import as_table, is_arrow_stream, names_of, select_columns
from .recommender import USERS_AT_ONCE, default_catalogue, recommender_class, recommender_for

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from tensorspan.models.internal import TopItems

    from .._config.settings import DeviceKind
    from .._inference.scorer import Scorer

AnyRows: TypeAlias = "DataFrame | LocalRows"

EXCLUDED = ""  # The key of the excluded items among a batch's columns. No real column has this name.


def recommend(
    run: StoredRun,
    scorer: Callable[[], Scorer],
    users: AnyRows,
    items: AnyRows | None,
    k: int,
    exclude: AnyRows | None,
    device: DeviceKind | None,
) -> DataFrame | pa.Table:
    check_request(run, k)
    check_rows("users", users)
    for role, rows in {"items": items, "exclude": exclude}.items():
        if rows is not None:
            check_rows(role, rows)
    given = None if items is None else item_rows(run, items)
    if given is None and not is_dataframe(users):
        catalogue = default_catalogue(scorer())
    else:
        catalogue = catalogue_of(run, given, Console(False))
    if not is_dataframe(users):
        return _recommend_locally(run, scorer(), as_table(users, "users"), catalogue, k, exclude)
    table = _table_of(users, "users")
    if exclude is not None and not is_dataframe(exclude):
        exclude = dataframe_from_arrow(users.sparkSession, _exclusions(run, exclude, table.names))
    kept = [f"c{position}" for position in kept_positions(table, None, result_names(run))]
    excluded = None if exclude is None else _table_of(exclude, "exclude")
    ranked = recommend_in_spark(run, table, kept, catalogue, k, excluded, device)
    return ranked.toDF(*table.names, *result_names(run))


def check_request(run: StoredRun, k: int, call: str = "recommend") -> None:
    if not task_of(run.config).target_class.retrieves:
        raise JobError(f"{call} needs a run of sasrec or two_tower, and this one is of {run.config.model.name}.")
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 1 <= k <= MAX_K:
        raise JobError(f"k must be a whole number from 1 to {MAX_K:,}, not {k!r}.")


def result_names(run: StoredRun) -> list[str]:
    """Name the item's id, the score and the rank. The last two get an underscore if the run reads such a column."""
    item = item_column(run)
    user_columns = [*columns_read(run, "user"), *recommender_class(run).user_columns(run, [])]
    taken = {name.lower() for name in (item, *user_columns)}
    names = [item]
    for name in ("score", "rank"):
        while name in taken:
            name += "_"
        names.append(name)
    return names


def item_table(run: StoredRun, items: Table) -> pa.Table:
    """Collect the distinct rows of the item's columns on the driver."""
    names = _item_columns(run, items.names)
    frame = items.frame.select(*(items.column(name, "for the item") for name in names))
    with executor_errors():
        return collect_arrow(frame.distinct().limit(MAX_ITEMS + 1)).rename_columns(names)


def recommend_in_spark(
    run: StoredRun,
    users: Table,
    kept: Sequence[str],
    catalogue: Catalogue,
    k: int,
    exclude: Table | None,
    device: DeviceKind | None,
) -> DataFrame:
    """Rank on the executors. Return the `kept` columns of `users` as `k<i>`, and then `item`, `score` and `rank`."""
    recommender = recommender_class(run)
    frame = users.frame
    read = {name: users.column(name, "for the user") for name in recommender.user_columns(run, users.names)}
    for name, column in read.items():
        values = () if frame.isStreaming else values_of(frame.select(column))
        recommender.check_user_column(run, list(read), name, users.arrow_types[name], values)
    if exclude is not None:
        frame = _with_excluded_items(run, users, exclude)
        read[EXCLUDED] = "excluded"
    function = functools.partial(_top_k_lists, catalogue, k)
    types = [pa.list_(catalogue.values.type), pa.list_(pa.float64())]
    return exploded(score_on_executors(run, frame, kept, read, function, types, device))


def exploded(lists: DataFrame) -> DataFrame:
    """Turn the last two columns, which have the lists of `as_lists`, into rows of `item`, `score` and `rank`."""
    passthrough = lists.columns[:-2]
    rows = lists.selectExpr(*passthrough, "posexplode(arrays_zip(r0, r1)) AS (place, best)")
    return rows.selectExpr(*passthrough, "best.r0 AS item", "best.r1 AS score", "place + 1 AS rank")


def _with_excluded_items(run: StoredRun, users: Table, exclude: Table) -> DataFrame:
    """Return the frame of `users`, with the list of each one's items in `exclude` as the column `excluded`."""
    user = recommender_class(run).user_id_column(run, [name for name in users.names if name in exclude.names])
    with_ids = users.frame.selectExpr("*", f"{_id_as_text(users, user)} AS user_id")
    excluded_id = _id_as_text(exclude, user)
    item = exclude.column(item_column(run), "for the item")
    for name in (user, item_column(run)):
        check_single_ids("exclude", name, exclude.arrow_types[name])
    pairs = exclude.frame.selectExpr(f"{excluded_id} AS user_id", item)
    lists = pairs.groupBy("user_id").agg({item: "collect_set"}).toDF("user_id", "excluded")
    return with_ids.join(lists, "user_id", "left")


def _id_as_text(table: Table, name: str) -> str:
    """Return SQL that casts the user's id to text, so that 7, 7.0 and "7" are equal in a join."""
    column = table.column(name, "for the user's id")
    type = table.arrow_types[name]
    text = f"CAST({column} AS STRING)"
    if not (pa.types.is_floating(type) or pa.types.is_decimal(type)):
        return text
    whole = f"try_cast({column} AS BIGINT)"
    return f"IF({whole} = {column}, CAST({whole} AS STRING), {text})"


def _top_k_lists(
    catalogue: Catalogue,
    k: int,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation,
    coverage: CoverageCounter | None = None,
) -> Iterator[pa.Array]:
    """Find the top `k` items for a batch of users, in the form of `as_lists`."""
    recommender = recommender_for(scorer, catalogue)
    user_columns = {name: array for name, array in columns.items() if name != EXCLUDED}
    excluded = recommender.pairs(columns[EXCLUDED]) if EXCLUDED in columns else NO_PAIRS
    return as_lists(catalogue, recommender.top_items(user_columns, k, excluded, start))


def as_lists(catalogue: Catalogue, top: TopItems) -> Iterator[pa.Array]:
    """Yield each row's items as a list array, and then their scores."""
    indices, scores = top
    is_item = indices >= 0
    offsets = pa.array(offsets_of(is_item.sum(axis=1)), pa.int32())
    yield pa.ListArray.from_arrays(offsets, catalogue.values.take(indices[is_item]))
    yield pa.ListArray.from_arrays(offsets, scores[is_item].astype(np.float64))


def _recommend_locally(
    run: StoredRun, scorer: Scorer, users: pa.Table, catalogue: Catalogue, k: int, exclude: AnyRows | None
) -> pa.Table:
    names = users.column_names
    taken = {name.lower() for name in names}
    for name in map(str.lower, result_names(run)):
        if name in taken:
            raise JobError(f"users has a column {name!r} already. Rename it, or leave it out.")
    recommender = recommender_class(run)
    read = select_columns(users, recommender.user_columns(run, names), "users")
    for field in read.schema:
        recommender.check_user_column(run, read.column_names, field.name, field.type, read[field.name].chunks)
    lists_for = None if exclude is None else _lists_by_user(_exclusions(run, exclude, names))
    parts = []
    for start in range(0, max(len(users), 1), USERS_AT_ONCE):
        chunk = users.slice(start, USERS_AT_ONCE)
        columns = {name: read[name].slice(start, USERS_AT_ONCE).combine_chunks() for name in read.column_names}
        if lists_for is not None:
            columns[EXCLUDED] = lists_for(chunk)
        items, scores = _top_k_lists(catalogue, k, scorer, columns, RowLocation(start))
        counts = items.value_lengths().to_numpy()
        rows = chunk.take(np.repeat(np.arange(len(chunk)), counts))
        results = items.flatten(), scores.flatten(), pa.array(concatenated_ranges(1, counts), pa.int32())
        parts.append(pa.table([*rows.columns, *results], names=[*names, *result_names(run)]))
    return pa.concat_tables(parts)


def _lists_by_user(exclusions: pa.Table) -> Callable[[pa.Table], pa.Array]:
    """Return a function from a table of users to the list of items that each has in `exclusions`."""
    user, item = exclusions.column_names
    exclusions = exclusions.filter(exclusions[user].is_valid())
    items = exclusions[item].combine_chunks()
    keys = keys_of(exclusions[user].combine_chunks())
    order = np.argsort(keys)
    keys = keys[order]

    def lists_for(chunk: pa.Table) -> pa.Array:
        user_keys = keys_of(chunk[user].combine_chunks())
        starts = np.searchsorted(keys, user_keys)
        counts = np.searchsorted(keys, user_keys, "right") - starts
        return pa.LargeListArray.from_arrays(offsets_of(counts), items.take(order[concatenated_ranges(starts, counts)]))

    return lists_for


def _item_columns(run: StoredRun, names: Sequence[str]) -> list[str]:
    """Return the columns to read of a table of items. The id is enough if the run stores the items' features."""
    side = run.record.data.item_columns
    if side and set(side).isdisjoint(names):
        return [item_column(run)]
    return list(dict.fromkeys([item_column(run), *columns_read(run, "item")]))


def item_rows(run: StoredRun, items: AnyRows) -> pa.Table:
    if is_dataframe(items):
        return item_table(run, _table_of(items, "items"))
    if is_arrow_stream(items):
        items = as_table(items, "items")
    return select_columns(items, _item_columns(run, names_of(items)), "items")


def _exclusions(run: StoredRun, exclude: AnyRows, user_names: Sequence[str]) -> pa.Table:
    """Return `exclude` as a local table of two columns: the user's id and the item's id."""
    if not is_dataframe(exclude) and not hasattr(exclude, "iloc"):
        exclude = as_table(exclude, "exclude")
    user = recommender_class(run).user_id_column(run, [name for name in names_of(exclude) if name in user_names])
    if user not in user_names:
        raise JobError(f"users has no column {user!r}, which exclude goes by. Add it.")
    names = [user, item_column(run)]
    if is_dataframe(exclude):
        table = _table_of(exclude, "exclude")
        columns = [table.column(name, "to go by") for name in names]
        pairs = collect_arrow(table.frame.select(*columns)).rename_columns(names)
    else:
        pairs = select_columns(exclude, names, "exclude")
    for field in pairs.schema:
        check_single_ids("exclude", field.name, field.type)
    return pairs


def _table_of(frame: DataFrame, role: str) -> Table:
    return Table(with_numbered_columns(frame), tuple(frame.columns), role)
