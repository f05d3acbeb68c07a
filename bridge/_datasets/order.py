"""Choose the rows that a rank gets in each batch of an epoch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .shuffle import rows_at

ORDER_ROWS = 1 << 16  # Positions are mapped to rows this many at a time.


class BatchRows(NamedTuple):
    rows: np.ndarray
    is_filled: np.ndarray | None = None  # Marks the batch's slots that hold a row, unless the rows simply come first.


@dataclass(frozen=True)
class EpochOrder:
    """The order of `size` rows in one epoch. The fields from `batch_size` to `blocks` are as in `Dataset.batches`.

    With several `stripes`, the rows are split into that many contiguous ranges, and each batch into as many parts. A
    part takes its rows from one stripe, so a rank reads only the files of its own stripes. The order doesn't depend on
    the number of ranks.

    `slots`, if given, are the positions in each global batch to read in place of the rank's own. It needs one stripe.
    """

    size: int
    batch_size: int
    seed: int | None = None
    epoch: int = 0
    shard: tuple[int, int] = (0, 1)
    block_size: int | None = None
    blocks: int = 4
    stripes: int = 1
    slots: range | None = None

    @property
    def local(self) -> int:
        """The number of rows that one rank gets in a batch."""
        return self.batch_size // self.shard[1]

    @property
    def own_slots(self) -> range:
        """This rank's positions in a global batch."""
        return range(self.shard[0] * self.local, (self.shard[0] + 1) * self.local)

    @property
    def read_slots(self) -> range:
        return self.slots or self.own_slots

    def chunks(self, numbers: range) -> Iterator[list[BatchRows]]:
        """Yield this rank's rows for these batches, several at a time. With stripes, they must be consecutive."""
        batches_per_step = max(1, ORDER_ROWS // len(self.read_slots))
        pick = self._unstriped if self.stripes == 1 else self._striped
        for first in range(0, len(numbers), batches_per_step):
            yield list(pick(np.array(numbers[first : first + batches_per_step])))

    def _unstriped(self, numbers: np.ndarray) -> Iterator[BatchRows]:
        local = len(self.read_slots)
        firsts = numbers * self.batch_size + self.read_slots.start
        positions = (firsts[:, None] + np.arange(min(local, self.size))).ravel()
        rows = self._shuffled(positions[positions < self.size], self.size, self.epoch)
        return (BatchRows(rows[index * local : (index + 1) * local]) for index in range(len(numbers)))

    def _striped(self, numbers: np.ndarray) -> Iterator[BatchRows]:
        """Yield this shard's rows of the consecutive batches `numbers`.

        The rows are cut into contiguous stripes, each with its own shuffle, and a batch takes an equal part from every
        stripe. Where a stripe has run out, its places in the batch are padding.
        """
        rank, world = self.shard
        rank_stripes = self.stripes // world
        part_size = self.batch_size // self.stripes
        positions = np.arange(numbers[0] * part_size, (numbers[-1] + 1) * part_size)
        rows = np.full((rank_stripes, len(positions)), -1)
        for stripe, stripe_rows in enumerate(rows, rank * rank_stripes):
            start = stripe * self.size // self.stripes
            length = (stripe + 1) * self.size // self.stripes - start
            within = self._shuffled(positions[positions < length], length, self.epoch * self.stripes + stripe)
            stripe_rows[: len(within)] = start + within
        for batch in rows.reshape(rank_stripes, len(numbers), part_size).swapaxes(0, 1).reshape(len(numbers), -1):
            is_filled = batch >= 0
            yield BatchRows(batch) if is_filled.all() else BatchRows(batch[is_filled], is_filled)

    def _shuffled(self, positions: np.ndarray, size: int, shuffle_number: int) -> np.ndarray:
        if self.seed is None or not len(positions):
            return positions
        return rows_at(positions, size, self.seed, shuffle_number, self.block_size, self.blocks)
