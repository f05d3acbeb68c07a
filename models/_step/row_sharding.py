"""Decide which device owns each row of a table, and where the row lies in that device's shard."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import jax
import numpy as np

RowIds = TypeVar("RowIds", np.ndarray, jax.Array)


class RowSharding(NamedTuple):
    """Assigns rows to devices round-robin, with each round of `devices` rows starting at a hashed device.

    Low ids are the frequent ones, and ids often have a stride, so neither ranges nor remainders would balance the load.
    No stored format depends on this assignment.
    """

    rows: int
    devices: int  # a power of two

    @property
    def rows_per_shard(self) -> int:
        """The number of rows in each device's shard."""
        return math.ceil(self.rows / self.devices)

    @property
    def end(self) -> int:
        """The first key past the last shard, which stands for no row."""
        return self.rows_per_shard * self.devices

    def owner(self, rows: RowIds) -> RowIds:
        """Return the index of the device that owns each of the uint32 row ids."""
        hashed = rows // np.uint32(self.devices) * np.uint32(0x9E3779B1)
        hashed = (hashed ^ (hashed >> np.uint32(15))) * np.uint32(0x85EBCA6B)
        rotation = hashed >> np.uint32(16)  # the same for all rows of a round
        return (rows + rotation) & np.uint32(self.devices - 1)

    def key(self, rows: RowIds) -> RowIds:
        """Return each row's position in the concatenation of all devices' shards."""
        return self.owner(rows) * np.uint32(self.rows_per_shard) + rows // np.uint32(self.devices)

    def positions_in_block(self, start: int, size: int) -> np.ndarray:
        """Return the position of each of `size` rows from `start` on, once they are sorted by key.

        `devices` must divide both `start` and `size`.
        """
        owners = self.owner(np.arange(start, start + size, dtype=np.uint32))
        return owners * np.uint32(size // self.devices) + np.arange(size, dtype=np.uint32) // np.uint32(self.devices)
