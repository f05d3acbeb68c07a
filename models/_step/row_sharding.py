"""Which device owns a row of a table, and where the row lies there."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import jax
import numpy as np

Numbers = TypeVar("Numbers", np.ndarray, jax.Array)


class RowSharding(NamedTuple):
    """Rows are dealt out like cards: each round of `devices` rows gives one to each, and starts at a hashed one.

    Low ids are the frequent ones, and ids often have a stride, so neither ranges nor remainders would be even.
    A row's `key` is its place among all devices' rows, laid end to end. Nothing stored depends on this.
    """

    rows: int
    devices: int  # a power of two

    @property
    def each(self) -> int:
        return -(-self.rows // self.devices)

    @property
    def end(self) -> int:
        """The first key that stands for no row."""
        return self.each * self.devices

    def owner(self, rows: Numbers) -> Numbers:
        """Of uint32 row numbers."""
        mixed = rows // np.uint32(self.devices) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ mixed >> np.uint32(15)) * np.uint32(0x85EBCA6B)
        return (rows + (mixed >> np.uint32(16))) & np.uint32(self.devices - 1)

    def key(self, rows: Numbers) -> Numbers:
        return self.owner(rows) * np.uint32(self.each) + rows // np.uint32(self.devices)

    def in_block(self, start: int, size: int) -> np.ndarray:
        """Each of `size` rows' place, if those are sorted by key. `devices` divides both numbers."""
        owners = self.owner(np.arange(start, start + size, dtype=np.uint32))
        return owners * np.uint32(size // self.devices) + np.arange(size, dtype=np.uint32) // np.uint32(self.devices)
