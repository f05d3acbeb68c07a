"""Put a training state on the devices and read it back, with some tables and their optimizer state sharded by row.

A sharded table moves a block at a time. Each device loads or receives one whole block, and an all-to-all moves the rows
to or from their owners.
"""

from __future__ import annotations

import functools
import math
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
                leaves[index] = self._shard_table(leaf, self._shardings[index])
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
        if index not in self._shardings:
            for number, block in enumerate(blocks_of(leaf)):
                if number % devices.count in devices.local_indices:
                    # On a CPU, NumPy's view costs no copy. An accelerator copies only the block to the host.
                    rows = np.asarray(leaf)[block] if devices.are_cpus else np.asarray(leaf[block])
                    yield number, rows
            return

        sharding = self._shardings[index]
        size = block_rows(leaf)
        for start in range(0, sharding.rows_per_shard, size):
            received = devices.all_to_all(devices.run(_slice_rows, devices.sharded, leaf, start=start, size=size))
            for device, by_key in zip(devices.local_indices, devices.local_shards(received), strict=True):
                first_row = start * devices.count + device * size
                by_row = np.asarray(by_key)[sharding.positions_in_block(first_row, size)]
                if first_row < sharding.rows:
                    yield first_row // size, by_row[: sharding.rows - first_row]

    def gather_rows(self, table: jax.Array, lookup: Lookup, rows: Array) -> jax.Array:
        """Gather `rows` of a table onto every device."""
        devices = self._devices
        if not lookup.sharded:
            return devices.run(_read_owned, devices.replicated, table, rows, sharding=RowSharding(lookup.rows, 1))
        sharding = RowSharding(lookup.rows, devices.count)
        owned = devices.run(_read_owned, devices.sharded, table, rows, self._device_indices, sharding=sharding)
        return devices.merge_disjoint(owned)

    def scatter_rows(self, table: jax.Array, lookup: Lookup, rows: Array, values: jax.Array) -> jax.Array:
        """Write `values` to `rows` of a table, and return the table. Its buffer is donated."""
        devices = self._devices
        if not lookup.sharded:
            sharding = RowSharding(lookup.rows, 1)
            return devices.run(_write_owned, devices.replicated, table, values, rows, sharding=sharding)
        sharding = RowSharding(lookup.rows, devices.count)
        return devices.run(_write_owned, devices.sharded, table, values, rows, self._device_indices, sharding=sharding)

    def _shard_table(self, table: Array | LazyArray, sharding: RowSharding) -> Array | LazyArray:
        """Shard a table across the devices, a block at a time, unless it is sharded already."""
        devices = self._devices
        is_padded_or_partial = len(table) != sharding.rows
        if is_padded_or_partial or (devices.processes == 1 and getattr(table, "sharding", None) == devices.sharded):
            return table

        row_shape = table.shape[1:]
        size = min(block_rows(table), sharding.end)
        dtype = jax.dtypes.canonicalize_dtype(table.dtype)
        shards = devices.zeros((sharding.rows_per_shard, *row_shape), dtype, devices.sharded)
        for start in range(0, sharding.rows_per_shard, size):
            by_key = np.zeros((len(devices.local), size, *row_shape), dtype)
            for device, block in zip(devices.local_indices, by_key, strict=True):
                first_row = start * devices.count + device * size
                by_row = np.asarray(table[first_row : first_row + size])
                positions = sharding.positions_in_block(first_row, size)
                block[positions[: len(by_row)]] = by_row
            received = devices.all_to_all(devices.shard(by_key.reshape(-1, *row_shape)))
            rows = min(size, sharding.rows_per_shard - start)
            shards = devices.run(_set_rows, devices.sharded, shards, received, start=start, size=rows)
            shards.block_until_ready()  # so that blocks don't pile up in memory
        return shards

    def _replicate_table(self, table: LazyArray) -> jax.Array:
        """Replicate a lazy table on the devices, a block at a time."""
        devices = self._devices
        if is_one_block(table):
            return devices.replicate(table[:].copy())
        replicas = devices.zeros(table.shape, table.dtype, devices.replicated)
        for block in blocks_of(table):
            rows = devices.replicate(table[block])
            replicas = devices.run(_set_rows, devices.replicated, replicas, rows, start=block.start, size=len(rows))
            replicas.block_until_ready()  # so that blocks don't pile up in memory
        return replicas

    def _read_range(self, shards: jax.Array, sharding: RowSharding, start: int, stop: int) -> np.ndarray:
        """Gather the rows from `start` to `stop` of a sharded table onto the host."""
        devices = self._devices
        first_round, offset = divmod(start, devices.count)  # A round of `RowSharding` has a row on each device.
        rounds = math.ceil(stop / devices.count) - first_round
        by_key = devices.all_gather(devices.run(_slice_rows, devices.sharded, shards, start=first_round, size=rounds))
        positions = sharding.positions_in_block(first_round * devices.count, rounds * devices.count)
        return np.asarray(by_key)[positions[offset : offset + stop - start]]


@functools.partial(jax.jit, static_argnames="size")
def _slice_rows(array: jax.Array, start: int, size: int) -> jax.Array:
    return array.at[start + jnp.arange(size)].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="size", donate_argnums=0)
def _set_rows(array: jax.Array, rows: jax.Array, start: int, size: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, rows[:size], start, 0)


def _positions_in_shard(rows: jax.Array, device: jax.Array | int, sharding: RowSharding) -> jax.Array:
    """Locate `rows` in a device's shard. Rows that it doesn't own get distinct positions past the end."""
    is_owned = (rows < np.uint32(sharding.rows)) & (sharding.owner(rows) == device)
    out_of_bounds = np.uint32(sharding.rows_per_shard) + jnp.arange(len(rows), dtype=np.uint32)
    return jnp.where(is_owned, rows // sharding.devices, out_of_bounds)


@functools.partial(jax.jit, static_argnames="sharding")
def _read_owned(shard: jax.Array, rows: jax.Array, device: jax.Array | int = 0, *, sharding: RowSharding) -> jax.Array:
    return shard.at[_positions_in_shard(rows, device, sharding)].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="sharding", donate_argnums=0)
def _write_owned(
    shard: jax.Array, values: jax.Array, rows: jax.Array, device: jax.Array | int = 0, *, sharding: RowSharding
) -> jax.Array:
    return shard.at[_positions_in_shard(rows, device, sharding)].set(values, mode="drop", unique_indices=True)
