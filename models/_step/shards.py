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


class Shards:
    """The layout of a `TrainState` on the devices.

    `sizes` maps the index of each sharded leaf to its number of rows. A state's `params` are its first leaves, so the
    methods also accept those alone.
    """

    def __init__(self, devices: Devices, sizes: Mapping[int, int]) -> None:
        self._devices = devices
        self._deals = {leaf: RowSharding(rows, devices.count) for leaf, rows in sizes.items()}
        self._numbers = devices.put_rows(np.arange(devices.count, dtype=np.uint32))

    def sharding(self, leaf: int) -> jax.sharding.Sharding:
        return self._devices.split if leaf in self._deals else self._devices.whole

    def place(self, tree: PyTree, copy: bool = False) -> PyTree:
        """Shard or replicate each leaf on the devices. With `copy`, replicated leaves get buffers of their own."""
        leaves, structure = jax.tree.flatten(tree)
        for index, leaf in enumerate(leaves):
            if index in self._deals:
                leaves[index] = leaf if self._is_dealt(leaf, self._deals[index]) else self._dealt(leaf)
            elif isinstance(leaf, LazyArray):
                leaves[index] = self._filled(leaf)
            else:
                leaves[index] = self._devices.put_whole(jnp.array(leaf) if copy else leaf)
        return jax.tree.unflatten(structure, leaves)

    def deferred(self, tree: PyTree) -> PyTree:
        """Replace each sharded leaf by a `LazyArray` in row order. All processes must read the same blocks together."""
        leaves, structure = jax.tree.flatten(tree)
        for index, leaf in enumerate(leaves):
            if sharding := self._deals.get(index):
                shape = sharding.rows, *leaf.shape[1:]
                leaves[index] = LazyArray(shape, leaf.dtype, functools.partial(self._gathered, leaf, sharding))
        return jax.tree.unflatten(structure, leaves)

    def own_blocks(self, index: int, leaf: jax.Array) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (block number, rows) for this process's share of a leaf's blocks. Every process must exhaust it."""
        devices = self._devices
        size = block_rows(leaf)
        if index not in self._deals:
            for number, block in enumerate(blocks_of(leaf)):
                if number % devices.count in devices.numbers:
                    yield number, np.asarray(leaf)[block] if devices.are_cpus else np.asarray(leaf[block])
            return
        sharding = self._deals[index]
        for start in range(0, sharding.each, size):
            swapped = devices.swap(devices.each(functools.partial(_span, start=start, size=size), devices.split, leaf))
            for device, by_key in zip(devices.numbers, devices.parts(swapped), strict=True):
                first = start * devices.count + device * size
                by_row = np.asarray(by_key)[sharding.in_block(first, size)]
                if first < sharding.rows:
                    yield first // size, by_row[: sharding.rows - first]

    def borrow(self, table: jax.Array, lookup: Lookup, rows: Array) -> jax.Array:
        """Gather `rows` of a table onto every device."""
        devices = self._devices
        if not lookup.sharded:
            return devices.each(functools.partial(_read, deal=RowSharding(lookup.rows, 1)), devices.whole, table, rows)
        read = functools.partial(_read, deal=RowSharding(lookup.rows, devices.count))
        return devices.one_of(devices.each(read, devices.split, table, rows, self._numbers))

    def give_back(self, table: jax.Array, lookup: Lookup, rows: Array, values: jax.Array) -> jax.Array:
        """Write `values` to `rows` of a table, and return the table. Its buffer is donated."""
        devices = self._devices
        if not lookup.sharded:
            return devices.each(
                functools.partial(_write, deal=RowSharding(lookup.rows, 1)), devices.whole, table, values, rows
            )
        write = functools.partial(_write, deal=RowSharding(lookup.rows, devices.count))
        return devices.each(write, devices.split, table, values, rows, self._numbers)

    def _is_dealt(self, table: Array | LazyArray, deal: RowSharding) -> bool:
        """Tell whether a table is already sharded."""
        devices = self._devices
        return len(table) != deal.rows or (devices.processes == 1 and getattr(table, "sharding", None) == devices.split)

    def _dealt(self, table: Array | LazyArray) -> jax.Array:
        """Shard a table across the devices, a block at a time."""
        devices = self._devices
        sharding = RowSharding(len(table), devices.count)
        size = min(block_rows(table), sharding.end)
        dtype = jax.dtypes.canonicalize_dtype(table.dtype)
        shards = devices.zeros((sharding.each, *table.shape[1:]), dtype, devices.split)
        for start in range(0, sharding.each, size):
            by_key = np.zeros((len(devices.local), size, *table.shape[1:]), dtype)
            for device, block in zip(devices.numbers, by_key, strict=True):
                first = start * devices.count + device * size
                by_row = np.asarray(table[first : first + size])
                block[sharding.in_block(first, size)[: len(by_row)]] = by_row
            received = devices.swap(devices.put_split(by_key.reshape(-1, *table.shape[1:])))
            write = functools.partial(_with_span, start=start, size=min(size, sharding.each - start))
            shards = devices.each(write, devices.split, shards, received).block_until_ready()
        return shards

    def _filled(self, table: LazyArray) -> jax.Array:
        """Replicate a lazy table on the devices, a block at a time."""
        devices = self._devices
        if is_one_block(table):
            return devices.put_whole(table[:].copy())
        filled = devices.zeros(table.shape, table.dtype, devices.whole)
        for block in blocks_of(table):
            write = functools.partial(_with_span, start=block.start, size=block.stop - block.start)
            filled = devices.each(write, devices.whole, filled, devices.put_whole(table[block])).block_until_ready()
        return filled

    def _gathered(self, shards: jax.Array, deal: RowSharding, start: int, stop: int) -> np.ndarray:
        """Gather the rows from `start` to `stop` of a sharded table onto the host."""
        devices = self._devices
        first = start // devices.count
        rounds = -(-stop // devices.count) - first
        by_key = devices.exchange(
            (), devices.each(functools.partial(_span, start=first, size=rounds), devices.split, shards)
        )[1]
        positions = deal.in_block(first * devices.count, rounds * devices.count)
        return np.asarray(by_key)[positions[start % devices.count :][: stop - start]]


@functools.partial(jax.jit, static_argnames="size")
def _span(array: jax.Array, start: int, size: int) -> jax.Array:
    return array.at[start + jnp.arange(size)].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="size", donate_argnums=0)
def _with_span(array: jax.Array, rows: jax.Array, start: int, size: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, rows[:size], start, 0)


def _places(rows: jax.Array, device: jax.Array | int, deal: RowSharding) -> jax.Array:
    """Locate `rows` in a device's shard. Rows that it doesn't own get distinct positions past the end."""
    is_own = (rows < np.uint32(deal.rows)) & (deal.owner(rows) == device)
    return jnp.where(is_own, rows // deal.devices, np.uint32(deal.each) + jnp.arange(len(rows), dtype=np.uint32))


@functools.partial(jax.jit, static_argnames="deal")
def _read(shard: jax.Array, rows: jax.Array, device: jax.Array | int = 0, *, deal: RowSharding) -> jax.Array:
    return shard.at[_places(rows, device, deal)].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="deal", donate_argnums=0)
def _write(
    shard: jax.Array, new: jax.Array, rows: jax.Array, device: jax.Array | int = 0, *, deal: RowSharding
) -> jax.Array:
    return shard.at[_places(rows, device, deal)].set(new, mode="drop", unique_indices=True)
