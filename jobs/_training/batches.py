"""Read a dataset's batches in a given order, ahead of the training step."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeVar

from tensorspan import bridge
from tensorspan.bridge._base.prefetch import map_ahead
from tensorspan.bridge.internal import Epoch, EpochOrder

from .._assembly.inputs import Arrays

T = TypeVar("T")


def read_batches(
    dataset: bridge.Dataset, order: EpochOrder, start: int, prepare: Callable[[Arrays, int], T]
) -> Generator[T, None, None]:
    """Yield `prepare(batch, number)` for each padded batch from number `start` on. Threads do both ahead of time."""

    def read(numbered_reader: tuple[int, Callable[[], Arrays]]) -> T:
        number, read_batch = numbered_reader
        return prepare(read_batch(), number)

    epoch = Epoch(dataset._view, order, last="pad")
    return map_ahead(read, enumerate(epoch.readers(range(start, len(epoch))), start))
