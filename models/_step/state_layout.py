"""Put a training state on the devices and read it back, with some tables and their optimizer state sharded by row.

A sharded table moves a block at a time. Each device loads or receives one whole block, and an all-to-all moves the rows
to or from their owners.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from .._nn.lazy_array import LazyArray, block_rows, blocks_of, is_one_block
from .._nn.types import Array, PyTree
from .devices import Devices
from .lookups import Lookup
from .row_sharding import RowSharding


class StateLayout:
    """The layout of a `TrainState` on the devices.

    `sizes` maps the index of each sharded leaf to its number of rows. A state's `params` are its first leaves, so the
    methods also accept those alone.
    """

    def __init__(self, devices: Devices, sizes: Mapping[int, int]) -> None:
        self._devices = devices
        self._shardings = {leaf: RowSharding(rows, devices.count) for leaf, rows in sizes.items()}
        self._device_indices = devices.shard_globally(np.arange(devices.count, dtype=np.uint32))

    def sharding(self, leaf: int) -> jax.sharding.Sharding:
        return self._devices.sharded if leaf in self._shardings else self._devices.replicated

    def place(self, tree: PyTree, copy: bool = False) -> PyTree:
        """Shard or replicate each leaf on the devices. With `copy`, replicated leaves get buffers of their own."""
        leaves, structure = jax.tree.flatten(tree)
        for index, leaf in enumerate(leaves):
            if index in self._shardings:
                leaves[index] = leaf if self._is_sharded(leaf, self._shardings[index]) else self._shard_table(leaf)
            elif isinstance(leaf, LazyArray):
                leaves[index] = self._replicate_table(leaf)
            else:
                leaves[index] = self._devices.replicate(jnp.array(leaf) if copy else leaf)
        return jax.tree.unflatten(structure, leaves)

    def collect_lazily(self, tree: PyTree) -> PyTree:
        """Replace each sharded leaf by a `LazyArray` in row order. All processes must read the same blocks together."""
        leaves, structure = jax.tree.flatten(tree)
        for index, leaf in enumerate(leaves):
            if sharding := self._shardings.get(index):
                shape = sharding.rows, *leaf.shape[1:]
                leaves[index] = LazyArray(shape, leaf.dtype, functools.partial(self._read_range, leaf, sharding))
        return jax.tree.unflatten(structure, leaves)

    def local_blocks(self, index: int, leaf: jax.Array) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (block number, rows) for this process's share of a leaf's blocks. Every process must exhaust it."""
        devices = self._devices
        size = block_rows(leaf)
        if index not in self._shardings:
            for number, block in enumerate(blocks_of(leaf)):
                if number % devices.count in devices.local_indices:
                    yield number, np.asarray(leaf)[block] if devices.are_cpus else np.asarray(leaf[block])
            return
        sharding = self._shardings[index]
        for start in range(0, sharding.rows_per_shard, size):
            swapped = devices.all_to_all(
                devices.run(functools.partial(_slice_rows, start=start, size=size), devices.sharded, leaf)
            )
            for device, by_key in zip(devices.local_indices, devices.local_shards(swapped), strict=True):
                first = start * devices.count + device * size
                by_row = np.asarray(by_key)[sharding.positions_in_block(first, size)]
                if first < sharding.rows:
                    yield first // size, by_row[: sharding.rows - first]

    def gather_rows(self, table: jax.Array, lookup: Lookup, rows: Array) -> jax.Array:
        """Gather `rows` of a table onto every device."""
        devices = self._devices
        if not lookup.sharded:
            return devices.run(
                functools.partial(_read, sharding=RowSharding(lookup.rows, 1)), devices.replicated, table, rows
            )
        read = functools.partial(_read, sharding=RowSharding(lookup.rows, devices.count))
        return devices.merge_disjoint(devices.run(read, devices.sharded, table, rows, self._device_indices))

    def scatter_rows(self, table: jax.Array, lookup: Lookup, rows: Array, values: jax.Array) -> jax.Array:
        """Write `values` to `rows` of a table, and return the table. Its buffer is donated."""
        devices = self._devices
        if not lookup.sharded:
            return devices.run(
                functools.partial(_write, sharding=RowSharding(lookup.rows, 1)), devices.replicated, table, values, rows
            )
        write = functools.partial(_write, sharding=RowSharding(lookup.rows, devices.count))
        return devices.run(write, devices.sharded, table, values, rows, self._device_indices)

    def _is_sharded(self, table: Array | LazyArray, sharding: RowSharding) -> bool:
        """Tell whether a table is already sharded."""
        devices = self._devices
        return len(table) != sharding.rows or (
            devices.processes == 1 and getattr(table, "sharding", None) == devices.sharded
        )

    def _shard_table(self, table: Array | LazyArray) -> jax.Array:
        """Shard a table across the devices, a block at a time."""
        devices = self._devices
        sharding = RowSharding(len(table), devices.count)
        size = min(block_rows(table), sharding.end)
        dtype = jax.dtypes.canonicalize_dtype(table.dtype)
        shards = devices.zeros((sharding.rows_per_shard, *table.shape[1:]), dtype, devices.sharded)
        for start in range(0, sharding.rows_per_shard, size):
            by_key = np.zeros((len(devices.local), size, *table.shape[1:]), dtype)
            for device, block in zip(devices.local_indices, by_key, strict=True):
                first = start * devices.count + device * size
                by_row = np.asarray(table[first : first + size])
                block[sharding.positions_in_block(first, size)[: len(by_row)]] = by_row
            received = devices.all_to_all(devices.shard(by_key.reshape(-1, *table.shape[1:])))
            write = functools.partial(_set_rows, start=start, size=min(size, sharding.rows_per_shard - start))
            shards = devices.run(write, devices.sharded, shards, received).block_until_ready()
        return shards

    def _replicate_table(self, table: LazyArray) -> jax.Array:
        """Replicate a lazy table on the devices, a block at a time."""
        devices = self._devices
        if is_one_block(table):
            return devices.replicate(table[:].copy())
        filled = devices.zeros(table.shape, table.dtype, devices.replicated)
        for block in blocks_of(table):
            write = functools.partial(_set_rows, start=block.start, size=block.stop - block.start)
            filled = devices.run(write, devices.replicated, filled, devices.replicate(table[block])).block_until_ready()
        return filled

    def _read_range(self, shards: jax.Array, sharding: RowSharding, start: int, stop: int) -> np.ndarray:
        """Gather the rows from `start` to `stop` of a sharded table onto the host."""
        devices = self._devices
        first = start // devices.count
        rounds = -(-stop // devices.count) - first
        by_key = devices.exchange(
            (), devices.run(functools.partial(_slice_rows, start=first, size=rounds), devices.sharded, shards)
        )[1]
        positions = sharding.positions_in_block(first * devices.count, rounds * devices.count)
        return np.asarray(by_key)[positions[start % devices.count :][: stop - start]]


@functools.partial(jax.jit, static_argnames="size")
def _slice_rows(array: jax.Array, start: int, size: int) -> jax.Array:
    return array.at[start + jnp.arange(size)].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="size", donate_argnums=0)
def _set_rows(array: jax.Array, rows: jax.Array, start: int, size: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, rows[:size], start, 0)


def _positions_in_shard(rows: jax.Array, device: jax.Array | int, sharding: RowSharding) -> jax.Array:
    """Locate `rows` in a device's shard. Rows that it doesn't own get distinct positions past the end."""
    is_own = (rows < np.uint32(sharding.rows)) & (sharding.owner(rows) == device)
    return jnp.where(
        is_own, rows // sharding.devices, np.uint32(sharding.rows_per_shard) + jnp.arange(len(rows), dtype=np.uint32)
    )


@functools.partial(jax.jit, static_argnames="sharding")
def _read(shard: jax.Array, rows: jax.Array, device: jax.Array | int = 0, *, sharding: RowSharding) -> jax.Array:
    return shard.at[_positions_in_shard(rows, device, sharding)].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="sharding", donate_argnums=0)
def _write(
    shard: jax.Array, new: jax.Array, rows: jax.Array, device: jax.Array | int = 0, *, sharding: RowSharding
) -> jax.Array:
    return shard.at[_positions_in_shard(rows, device, sharding)].set(new, mode="drop", unique_indices=True)
