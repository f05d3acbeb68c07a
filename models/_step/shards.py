"""Tables that are split between the devices by row, with their optimizer state.

A step borrows the rows that it touches: every device gets them as a small table of its own, runs the programs
that it would run on the whole one, and writes back the rows that it owns. So the split changes no bit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._nn.types import Array, PyTree
from .devices import Devices

ROWS_AT_ONCE = 1 << 18


class Shards:
    """`owners` has, for each leaf of a `TrainState`, the table whose rows it follows, and `sizes` the split tables.

    The methods take a state or its `params`, whose leaves come first.
    """

    def __init__(self, devices: Devices, owners: Sequence[int | None], sizes: Mapping[int, int]) -> None:
        self._devices = devices
        self._sizes = sizes
        self._tables = {leaf: table for leaf, table in enumerate(owners) if table is not None and table in sizes}
        self.shardings = [devices.split if leaf in self._tables else devices.whole for leaf in range(len(owners))]
        self._number = devices.put_rows(np.arange(devices.count, dtype=np.int32))
        self._read = jax.jit(_read)
        self._write = jax.jit(_write, donate_argnums=0)

    def place(self, tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        for index, leaf in enumerate(leaves):
            if index not in self._tables:
                leaves[index] = self._devices.put_whole(leaf)
            elif len(leaf) == self._sizes[self._tables[index]] and not self._is_split(leaf):
                leaves[index] = self._devices.put_rows(np.asarray(leaf))
        return jax.tree.unflatten(structure, leaves)

    def collect(self, tree: PyTree) -> PyTree:
        """The tree as one device would hold it, with the split tables on the host."""
        leaves, structure = jax.tree.flatten(tree)
        for index, leaf in enumerate(leaves):
            if index in self._tables:
                leaves[index] = self._collected(leaf, self._sizes[self._tables[index]])
        return jax.tree.unflatten(structure, leaves)

    def borrow(self, tree: PyTree, rows: Sequence[PyTree]) -> PyTree:
        """The tree with split table `i` cut down to `rows[i]`, and whole on each device."""
        leaves, structure = jax.tree.flatten(tree)
        split = [index for index in self._tables if index < len(leaves)]
        parts = self._fetched([leaves[index] for index in split], [rows[self._tables[index]] for index in split])
        return _replaced(structure, leaves, split, parts)

    def give_back(self, tree: PyTree, borrowed: PyTree, rows: Sequence[PyTree]) -> PyTree:
        """`borrowed`, with its rows written into the split tables of `tree`, whose buffers are reused."""
        if not self._tables:
            return borrowed
        old = jax.tree.leaves(tree)
        (leaves, structure) = jax.tree.flatten(borrowed)
        split = list(self._tables)
        arguments = [old[i] for i in split], [leaves[i] for i in split], [rows[self._tables[i]] for i in split]
        written = self._devices.each(self._write, self._devices.split, *arguments, self._number)
        return _replaced(structure, leaves, split, written)

    def _is_split(self, table: Array) -> bool:
        """Of a table with all its rows. With several processes, one that is split has only this one's."""
        return self._devices.processes == 1 and getattr(table, "sharding", None) == self._devices.split

    def _fetched(self, tables: list[jax.Array], rows: list[jax.Array]) -> list[jax.Array]:
        devices = self._devices
        return devices.one_of(devices.each(self._read, devices.split, tables, rows, self._number)) if tables else []

    def _collected(self, table: jax.Array, size: int) -> np.ndarray:
        whole = np.empty((size, *table.shape[1:]), table.dtype)
        together = min(size, ROWS_AT_ONCE)
        for start in range(0, size, together):
            rows = self._devices.put_whole(np.arange(start, start + together).clip(max=size - 1).astype(np.int32))
            whole[start : start + together] = np.asarray(self._fetched([table], [rows])[0])[: size - start]
        return whole


def _replaced(structure: PyTree, leaves: list[PyTree], indices: Sequence[int], new: Sequence[PyTree]) -> PyTree:
    changed = dict(zip(indices, new, strict=True))
    return jax.tree.unflatten(structure, [changed.get(index, leaf) for index, leaf in enumerate(leaves)])


def _own(shard: jax.Array, rows: jax.Array, number: jax.Array) -> jax.Array:
    """Where `rows` lie in the shard of device `number`. Those of others get a place past its end."""
    return jnp.where(rows // len(shard) == number, rows % len(shard), len(shard))


def _read(shards: list[jax.Array], rows: list[jax.Array], number: jax.Array) -> list[jax.Array]:
    return [x.at[_own(x, own, number)].get(mode="fill", fill_value=0) for x, own in zip(shards, rows, strict=True)]


def _write(shards: list[jax.Array], new: list[jax.Array], rows: list[jax.Array], number: jax.Array) -> list[jax.Array]:
    return [x.at[_own(x, own, number)].set(part, mode="drop") for x, part, own in zip(shards, new, rows, strict=True)]
