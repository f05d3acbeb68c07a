"""Find and encode the columns that the user tower and the item tower of a retrieval model read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import pyarrow as pa

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import LocalRows, column_batches, columns_of

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays, Inputs, resolve_features
from .._tasks.registry import task_of

Tower = Literal["user", "item"]
VECTOR = "vector"  # the name of the result column for a tower's vectors
TOWERS: tuple[Tower, Tower] = ("user", "item")


def item_names(run: StoredRun) -> tuple[str, ...]:
    """Return the features or columns that describe an item. The first is its id."""
    return task_of(run.config).target_class.item_names(run.config, run.record.data)


def columns_read(run: StoredRun, tower: Tower | None) -> list[str]:
    """Return the columns that a `tower` reads or, for None, those that the whole model reads."""
    if tower is None:
        return run.transform.columns
    features = run.transform.features
    item_features = resolve_features(features, item_names(run), "item")
    user_features = [name for name in features if name not in item_features]
    return columns_of(features, item_features if tower == "item" else user_features)


def stored_for_tower(inputs: Inputs, source: LocalRows, columns: Sequence[str], start: RowLocation) -> Iterator[Arrays]:
    """Yield batches in the form of prepared data, from only these `columns`. All others are taken as null."""
    transform = inputs.transform
    for arrays in column_batches(source, columns, transform._multi_columns):
        nulls = dict.fromkeys(transform.columns, pa.nulls(len(arrays[0])))
        yield inputs.pack(transform._applied(nulls | dict(zip(columns, arrays, strict=True)), start))
        start = start._replace(row=start.row + len(arrays[0]))
