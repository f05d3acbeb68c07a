"""Which rows a rank gets in each batch of an epoch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .shuffle import rows_at

ORDER_ROWS = 1 << 16  # positions are mapped to rows this many at a time


class BatchRows(NamedTuple):
    rows: np.ndarray
    is_filled: np.ndarray | None = None  # for each place of the batch, if the rows don't simply come first


@dataclass(frozen=True)
class EpochOrder:
    """The fields are the arguments of `Dataset.batches`.

    With several `stripes`, the rows are cut into that many runs, and each batch into as many parts. A part takes its
    rows from its own run alone, so a rank reads only the files of its runs. The order doesn't depend on `world`.
    """

    size: int
    batch_size: int
    seed: int | None = None
    epoch: int = 0
    shard: tuple[int, int] = (0, 1)
    block_size: int | None = None
    blocks: int = 4
    stripes: int = 1

    @property
    def local(self) -> int:
        """A rank's rows in a batch."""
        return self.batch_size // self.shard[1]

    def batches(self, start: int, stop: int) -> Iterator[BatchRows]:
        together = max(1, ORDER_ROWS // self.local)
        pick = self._plain if self.stripes == 1 else self._striped
        for first in range(start, stop, together):
            yield from pick(np.arange(first, min(first + together, stop)))

    def _plain(self, numbers: np.ndarray) -> Iterator[BatchRows]:
        local = self.local
        firsts = numbers * self.batch_size + self.shard[0] * local
        positions = (firsts[:, None] + np.arange(min(local, self.size))).ravel()
        rows = self._shuffled(positions[positions < self.size], self.size, self.epoch)
        return (BatchRows(rows[index * local : (index + 1) * local]) for index in range(len(numbers)))

    def _striped(self, numbers: np.ndarray) -> Iterator[BatchRows]:
        rank, world = self.shard
        own = self.stripes // world
        part = self.batch_size // self.stripes
        positions = np.arange(numbers[0] * part, (numbers[-1] + 1) * part)
        rows = np.full((own, len(positions)), -1)
        for stripe, of_stripe in enumerate(rows, rank * own):
            start = stripe * self.size // self.stripes
            length = (stripe + 1) * self.size // self.stripes - start
            within = self._shuffled(positions[positions < length], length, self.epoch * self.stripes + stripe)
            of_stripe[: len(within)] = start + within
        for batch in rows.reshape(own, len(numbers), part).swapaxes(0, 1).reshape(len(numbers), -1):
            is_filled = batch >= 0
            yield BatchRows(batch) if is_filled.all() else BatchRows(batch[is_filled], is_filled)

    def _shuffled(self, positions: np.ndarray, size: int, turn: int) -> np.ndarray:
        if self.seed is None or not len(positions):
            return positions
        return rows_at(positions, size, self.seed, turn, self.block_size, self.blocks)
