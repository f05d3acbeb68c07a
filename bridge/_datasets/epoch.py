"""Read the batches of one epoch, for one rank."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .._base.prefetch import map_ahead, prefetch
from .._convert.layout import Arrays, check_batching, pad_rows
from .order import BatchRows, EpochOrder
from .views.view import Request, View


@dataclass(frozen=True)
class Epoch:
    """The batches of `view` in an `order`. `last` is as in `Dataset.batches`."""

    view: View
    order: EpochOrder
    last: Literal["keep", "drop", "pad"]

    def __len__(self) -> int:
        whole_batches, rest = divmod(self.order.size, self.order.batch_size)
        return whole_batches + bool(rest and self.last != "drop")

    def batches(self, numbers: range, depth: int) -> Generator[Arrays, None, None]:
        """Yield the batches with these numbers. Unless `depth` is 0, threads read ahead."""
        readers = self.readers(numbers, in_thread=depth > 0)
        if self.view.lanes and depth > 0:
            return map_ahead(lambda read: read(), readers)
        return prefetch((read() for read in readers), depth)

    def readers(self, numbers: range, in_thread: bool = False) -> Iterator[Callable[[], Arrays]]:
        """Yield a function that reads each of these batches. Several threads may call them at once.

        With `in_thread`, another thread works out which rows they are.
        """
        order = self.order
        if self.view.lanes:
            order = replace(order, slots=_whole_lanes(order.own_slots, order.batch_size, self.view.lanes))
        slots = np.arange(order.read_slots.start, min(order.read_slots.stop, order.read_slots.start + order.size))
        for chunk in prefetch(map(self._in_root, order.chunks(numbers)), depth=int(in_thread)):
            yield from (functools.partial(self._read, order, slots, picked) for picked in chunk)

    def _in_root(self, chunk: list[BatchRows]) -> list[BatchRows]:
        """Renumber the rows of several batches for the view's root, in one call since each has a fixed cost."""
        if self.view.root is self.view:
            return chunk
        rows = np.concatenate([picked.rows for picked in chunk])
        rows = self.view.rows_in_root(rows, self.order.seed, self.order.epoch)
        parts = np.split(rows, np.cumsum([len(picked.rows) for picked in chunk[:-1]], dtype=int))
        return [picked._replace(rows=part) for picked, part in zip(chunk, parts, strict=True)]

    def _read(self, order: EpochOrder, slots: np.ndarray, picked: BatchRows) -> Arrays:
        rows = len(picked.rows)
        arrays = self.view.root.read(Request(picked.rows, slots[:rows], order.batch_size, order.seed, order.epoch))
        if order.read_slots != order.own_slots:
            first = order.own_slots.start - order.read_slots.start
            arrays = {key: array[first : first + order.local] for key, array in arrays.items()}
            rows = min(max(rows - first, 0), order.local)
        if self.last == "drop" or (self.last == "keep" and order.shard[1] == 1):
            return arrays
        arrays = pad_rows(arrays, rows, order.local, self.view.ragged_outputs)
        if picked.is_filled is None:
            return arrays
        # Move the real rows to the slots that are marked as filled, and the padding to the others.
        sources = np.argsort(np.argsort(~picked.is_filled, kind="stable"))
        return {key: array[sources] for key, array in arrays.items()}


def _whole_lanes(slots: range, batch_size: int, lanes: int) -> range:
    """Widen a rank's slots of a global batch to the edges of the lanes that they lie in."""
    first_lane = slots.start * lanes // batch_size
    last_lane = (slots.stop - 1) * lanes // batch_size
    return range(-(-first_lane * batch_size // lanes), -(-(last_lane + 1) * batch_size // lanes))


def checked_epoch(
    view: View,
    batch_size: int,
    seed: int | None,
    epoch: int,
    shard: tuple[int, int],
    start: int,
    last: Literal["keep", "drop", "pad"],
    block_size: int | None,
    blocks: int,
) -> Epoch:
    """Make an epoch from the arguments of `Dataset.batches`. Raises `ValueError` if one is out of range."""
    check_batching(batch_size, last)
    rank, world = map(operator.index, shard)
    if not 0 <= rank < world or batch_size % world:
        raise ValueError(
            f"shard=(rank, world) needs 0 <= rank < world, and a world that divides batch_size, the global "
            f"batch; got shard={shard} and batch_size={batch_size}."
        )
    if operator.index(start) < 0 or blocks < 1 or (block_size is not None and block_size < 1):
        raise ValueError(
            f"start={start} must be at least 0, and block_size={block_size} and blocks={blocks} at least 1."
        )
    seed = None if seed is None else operator.index(seed)
    order = EpochOrder(view.size, int(batch_size), seed, operator.index(epoch), (rank, world), block_size, blocks)
    return Epoch(view, order, last)
