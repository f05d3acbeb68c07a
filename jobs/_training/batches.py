"""Read a dataset's batches in a given order, ahead of the training step."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from typing import TypeVar

from tensorspan import bridge
from tensorspan.bridge._base.prefetch import map_ahead
from tensorspan.bridge.internal import BatchRows, EpochOrder

from .._assembly.inputs import Arrays

T = TypeVar("T")


def read_batches(
    dataset: bridge.Dataset, order: EpochOrder, start: int, prepare: Callable[[Arrays, int], T]
) -> Generator[T, None, None]:
    """Yield `prepare(batch, number)` for each padded batch from number `start` on. Threads do both ahead of time."""

    def read(numbered_rows: tuple[int, BatchRows]) -> T:
        number, rows = numbered_rows
        return prepare(dataset._padded(rows, order.local), number)

    stop = math.ceil(order.size / order.batch_size)
    return map_ahead(read, enumerate(order.batches(start, stop), start))
