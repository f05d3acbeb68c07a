"""Put a state on the devices and get it back, where some tables are dealt out by row, with their optimizer state.

Such a table travels a block at a time. Each device brings or takes a whole block, and the devices swap its rows.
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
    """`sizes` has the rows of each sharded leaf of a `TrainState`. Its `params` come first, and may be given alone."""

    def __init__(self, devices: Devices, sizes: Mapping[int, int]) -> None:
        self._devices = devices
        self._deals = {leaf: RowSharding(rows, devices.count) for leaf, rows in sizes.items()}
        self._numbers = devices.put_rows(np.arange(devices.count, dtype=np.uint32))

    def sharding(self, leaf: int) -> jax.sharding.Sharding:
        return self._devices.split if leaf in self._deals else self._devices.whole

    def place(self, tree: PyTree, copy: bool = False) -> PyTree:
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
        """The tree as one device would hold it, with `LazyArray` tables, whose blocks all processes must read alike."""
        leaves, structure = jax.tree.flatten(tree)
        for index, leaf in enumerate(leaves):
            if deal := self._deals.get(index):
                shape = deal.rows, *leaf.shape[1:]
                leaves[index] = LazyArray(shape, leaf.dtype, functools.partial(self._gathered, leaf, deal))
        return jax.tree.unflatten(structure, leaves)

    def own_blocks(self, index: int, leaf: jax.Array) -> Iterator[tuple[int, np.ndarray]]:
        """This process's share of the leaf's `blocks_of`, with their numbers. All must run it to its end."""
        on = self._devices
        size = block_rows(leaf)
        if index not in self._deals:
            for number, block in enumerate(blocks_of(leaf)):
                if number % on.count in on.numbers:
                    yield number, np.asarray(leaf)[block] if on.are_cpus else np.asarray(leaf[block])
            return
        deal = self._deals[index]
        for start in range(0, deal.each, size):
            swapped = on.swap(on.each(functools.partial(_span, start=start, size=size), on.split, leaf))
            for device, by_key in zip(on.numbers, on.parts(swapped), strict=True):
                first = start * on.count + device * size
                by_row = np.asarray(by_key)[deal.in_block(first, size)]
                if first < deal.rows:
                    yield first // size, by_row[: deal.rows - first]

    def borrow(self, table: jax.Array, lookup: Lookup, rows: Array) -> jax.Array:
        """Those rows, on every device."""
        on = self._devices
        if not lookup.sharded:
            return on.each(functools.partial(_read, deal=RowSharding(lookup.rows, 1)), on.whole, table, rows)
        read = functools.partial(_read, deal=RowSharding(lookup.rows, on.count))
        return on.one_of(on.each(read, on.split, table, rows, self._numbers))

    def give_back(self, table: jax.Array, lookup: Lookup, rows: Array, values: jax.Array) -> jax.Array:
        """The table, in its own buffer, with those rows replaced."""
        on = self._devices
        if not lookup.sharded:
            return on.each(functools.partial(_write, deal=RowSharding(lookup.rows, 1)), on.whole, table, values, rows)
        write = functools.partial(_write, deal=RowSharding(lookup.rows, on.count))
        return on.each(write, on.split, table, values, rows, self._numbers)

    def _is_dealt(self, table: Array | LazyArray, deal: RowSharding) -> bool:
        on = self._devices
        return len(table) != deal.rows or (on.processes == 1 and getattr(table, "sharding", None) == on.split)

    def _dealt(self, table: Array | LazyArray) -> jax.Array:
        on = self._devices
        deal = RowSharding(len(table), on.count)
        size = min(block_rows(table), deal.end)
        dtype = jax.dtypes.canonicalize_dtype(table.dtype)
        shards = on.zeros((deal.each, *table.shape[1:]), dtype, on.split)
        for start in range(0, deal.each, size):
            by_key = np.zeros((len(on.local), size, *table.shape[1:]), dtype)
            for device, block in zip(on.numbers, by_key, strict=True):
                first = start * on.count + device * size
                by_row = np.asarray(table[first : first + size])
                block[deal.in_block(first, size)[: len(by_row)]] = by_row
            own = on.swap(on.put_split(by_key.reshape(-1, *table.shape[1:])))
            write = functools.partial(_with_span, start=start, size=min(size, deal.each - start))
            shards = on.each(write, on.split, shards, own).block_until_ready()
        return shards

    def _filled(self, table: LazyArray) -> jax.Array:
        on = self._devices
        if is_one_block(table):
            return on.put_whole(table[:].copy())
        filled = on.zeros(table.shape, table.dtype, on.whole)
        for block in blocks_of(table):
            write = functools.partial(_with_span, start=block.start, size=block.stop - block.start)
            filled = on.each(write, on.whole, filled, on.put_whole(table[block])).block_until_ready()
        return filled

    def _gathered(self, shards: jax.Array, deal: RowSharding, start: int, stop: int) -> np.ndarray:
        on = self._devices
        first = start // on.count
        rounds = -(-stop // on.count) - first
        by_key = on.exchange((), on.each(functools.partial(_span, start=first, size=rounds), on.split, shards))[1]
        places = deal.in_block(first * on.count, rounds * on.count)
        return np.asarray(by_key)[places[start % on.count :][: stop - start]]


@functools.partial(jax.jit, static_argnames="size")
def _span(array: jax.Array, start: int, size: int) -> jax.Array:
    return array.at[start + jnp.arange(size)].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames="size", donate_argnums=0)
def _with_span(array: jax.Array, rows: jax.Array, start: int, size: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, rows[:size], start, 0)


def _places(rows: jax.Array, device: jax.Array | int, deal: RowSharding) -> jax.Array:
    """Where `rows` lie on that device. Those of others get distinct places past its end."""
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
