"""Find the items that are most like given ones, by the cosine of their vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.ragged import concatenated_ranges
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._base.spark import dataframe_from_arrow, is_dataframe
from tensorspan.bridge.internal import CoverageCounter

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays
from .._assembly.targets.target import take_rows
from .._base.console import Console
from .._inference.executors import score_on_executors
from .arguments import check_rows
from .catalogue import Catalogue, catalogue_of, item_column
from .recommend import AnyRows, as_lists, check_request, exploded, item_rows
from .recommender import USERS_AT_ONCE, Recommender, default_catalogue, recommender_for

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from tensorspan.models.internal import TopItems

    from .._config.settings import DeviceKind
    from .._inference.scorer import Scorer


class SimilarItems(Recommender):
    """A search in which both the catalogue's vectors and those of the queries have the length 1."""

    def item_vectors(self, stored: Arrays) -> np.ndarray:
        vectors = super().item_vectors(stored)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)

    def nearest(self, values: pa.Array, stored: Arrays, k: int) -> TopItems:
        """Find the top `k` other items for each of these."""
        themselves = np.arange(len(values)), self.indices_of(values)
        return self._search.best(self.item_vectors(stored), k, themselves)


def similar(
    run: StoredRun, scorer: Callable[[], Scorer], items: AnyRows, k: int, device: DeviceKind | None
) -> DataFrame | pa.Table:
    check_request(run, k, "similar")
    check_rows("items", items)
    queries = catalogue_of(run, item_rows(run, items), Console(False))
    if is_dataframe(items):
        catalogue = catalogue_of(run, None, Console(False))
        return similar_in_spark(run, items.sparkSession, queries, catalogue, k, device).toDF(*similar_names(run))
    catalogue = default_catalogue(scorer())
    parts = []
    for start in range(0, len(queries.values), USERS_AT_ONCE):
        indices = np.arange(start, min(start + USERS_AT_ONCE, len(queries.values)))
        others, scores = _nearest_lists(queries, catalogue, k, scorer(), {"index": pa.array(indices)})
        counts = others.value_lengths().to_numpy()
        ranks = pa.array(concatenated_ranges(1, counts), pa.int32())
        columns = [queries.values.take(np.repeat(indices, counts)), others.flatten(), scores.flatten(), ranks]
        parts.append(pa.table(columns, names=similar_names(run)))
    return pa.concat_tables(parts)


def similar_names(run: StoredRun) -> list[str]:
    """Name the item's id and the three results, of which one that has the id's name gets an underscore."""
    item = item_column(run)
    return [item, *(f"{name}_" if name == item.lower() else name for name in ("similar", "score", "rank"))]


def similar_in_spark(
    run: StoredRun, spark: SparkSession, queries: Catalogue, catalogue: Catalogue, k: int, device: DeviceKind | None
) -> DataFrame:
    """Search on the executors. Return each query's id as `k0`, and then `item`, `score` and `rank`."""
    frame = dataframe_from_arrow(spark, pa.table({"id": queries.values, "place": np.arange(len(queries.values))}))
    frame = frame.repartition(1 + len(queries.values) // USERS_AT_ONCE)
    function = functools.partial(_nearest_lists, queries, catalogue, k)
    types = [pa.list_(catalogue.values.type), pa.list_(pa.float64())]
    return exploded(score_on_executors(run, frame, ["id"], {"index": "place"}, function, types, device))


def _nearest_lists(
    queries: Catalogue,
    catalogue: Catalogue,
    k: int,
    scorer: Scorer,
    columns: dict[str, pa.Array],
    start: RowLocation | None = None,
    coverage: CoverageCounter | None = None,
) -> Iterator[pa.Array]:
    indices = columns["index"].to_numpy()
    search = recommender_for(scorer, catalogue, SimilarItems)
    assert isinstance(search, SimilarItems)
    return as_lists(catalogue, search.nearest(queries.values.take(indices), take_rows(queries.stored, indices), k))
