"""The two sides of a retrieval model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import pyarrow as pa

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import LocalRows, column_batches, columns_of

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays, Inputs, resolve_features
from .._assembly.targets.retrieval import item_names

Tower = Literal["user", "item"]
VECTOR = "vector"  # the column that holds a tower's
TOWERS: tuple[Tower, Tower] = ("user", "item")


def columns_read(run: StoredRun, tower: Tower | None) -> list[str]:
    """By that tower, or by the whole model."""
    if tower is None:
        return run.transform.columns
    features = run.transform.features
    of_item = resolve_features(features, item_names(run.config), "item")
    of_user = [name for name in features if name not in of_item]
    return columns_of(features, of_item if tower == "item" else of_user)


def stored_for_tower(inputs: Inputs, source: LocalRows, columns: Sequence[str], start: RowLocation) -> Iterator[Arrays]:
    """Batches as prepared data has them. All but those `columns` are left null, so the source needn't have them."""
    transform = inputs.transform
    for arrays in column_batches(source, columns, transform._multi_columns):
        nulls = dict.fromkeys(transform.columns, pa.nulls(len(arrays[0])))
        yield inputs.pack(transform._applied(nulls | dict(zip(columns, arrays, strict=True)), start))
        start = start._replace(row=start.row + len(arrays[0]))
