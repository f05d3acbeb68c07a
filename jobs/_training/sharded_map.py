"""Apply a function to all rows of a set, with each batch split among the workers."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorspan import bridge
from tensorspan.bridge.internal import EpochOrder

from .._assembly.inputs import Arrays
from .._base.console import Console
from .batches import read_batches
from .process_group import ProcessGroup

EVALUATION_ROWS = 4096


def for_each_row(
    function: Callable[[Arrays], Arrays],
    dataset: bridge.Dataset,
    stripes: int,
    group: ProcessGroup,
    console: Console,
    batch_size: int = EVALUATION_ROWS,
) -> Arrays:
    """Apply `function` to batches of one shape, and return its arrays for all rows, in order, on every worker."""
    total = math.ceil(len(dataset) / batch_size)
    results = []
    order = EpochOrder(len(dataset), batch_size, shard=group.shard, stripes=stripes)
    for batch in read_batches(dataset, order, 0, lambda batch, _: batch):
        results.append(function(batch) | {"_valid": batch["_valid"]})
        console.progress("evaluating", len(results), total)

    def in_order(key: str) -> np.ndarray:
        by_worker = group.join(np.stack([result[key] for result in results]))  # (workers, batches, rows, ...)
        row_shape = by_worker.shape[3:]
        by_batch = by_worker.swapaxes(0, 1).reshape(total, stripes, batch_size // stripes, *row_shape)
        return by_batch.swapaxes(0, 1).reshape(total * batch_size, *row_shape)

    is_real = in_order("_valid")
    return {key: in_order(key)[is_real] for key in results[0] if key != "_valid"}


def for_one_batch(function: Callable[[Arrays], Arrays], rows: Arrays, group: ProcessGroup) -> Arrays:
    """Do as `for_each_row` does, for up to `EVALUATION_ROWS` rows that every worker holds in memory."""
    count = len(next(iter(rows.values())))
    own = np.arange(EVALUATION_ROWS).reshape(group.size, -1)[group.rank]
    results = function({key: array[own % count] for key, array in rows.items()} | {"_valid": own < count})
    return {key: np.concatenate(group.join(array))[:count] for key, array in results.items()}
