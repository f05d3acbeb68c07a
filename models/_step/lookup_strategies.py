"""How a device gets the embedding rows that it looks up, and how their gradients reach the device that updates them.

A "pair" is a distinct (lane, row) among a batch's lookups. Every strategy first sums the gradients within each pair,
and then sums a row's pairs in the order of the lanes, so all strategies give the same bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._nn.types import Array
from .devices import Devices
from .host_segments import pair_representatives, pairs_by_owner, segments_by_key
from .lookups import Lookup
from .row_sharding import RowSharding
from .segments import Segments, find_segments, segment_ids, sum_segments
from .shards import Shards

CPU_CHUNK_ROWS = 4096

Tables = dict[int, jax.Array]  # keyed by the table's index in `declared_tables`


class LookupRequest(NamedTuple):
    """What a device knows about its lookups before it communicates with the others."""

    rows: Array  # the row that each lookup reads
    pairs: Segments  # the lookups, grouped by (lane, row)
    touched: Segments | None = None  # the pairs, grouped by row; known this early only on a single device


class LookupResult(NamedTuple):
    """Where a device's lookups read their vectors, and how their gradients are reduced.

    Lookup `i` reads `sources[table][slots[i]]`. `settle` takes the gradients from `Step.gradients`, and returns the
    gradients by row, with the segments of the touched rows.
    """

    sources: Tables
    slots: Array
    settle: Callable[[Tables], tuple[Tables, Segments]]


class LookupStrategy:
    """The strategy for a single device, and the base class of the others.

    A sparse table's gradient has a row for each touched row, padded to a multiple of `chunk`. A dense table's gradient
    has the table's shape.
    """

    is_owned = False  # whether each device gets the gradients of only the rows that it owns

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, by_chunks: bool) -> None:
        """`lanes` is the number of lanes on one device."""
        self.lookup = lookup
        self._devices = devices
        self._lanes = lanes
        self._by_chunks = by_chunks
        self._deal = RowSharding(lookup.rows, 1)

    def chunk(self, lookups: int) -> int:
        """Choose how many rows to update at a time, given the number of lookups on a device.

        Only a CPU's chunks are capped, because each chunk costs a GPU a few kernel launches.
        """
        if not (self._by_chunks and self.lookup.sparse):
            return 1
        rows = -(-lookups // self._lanes // 128) * 128
        return min(rows, CPU_CHUNK_ROWS) if self._devices.are_cpus else rows

    def ask(self, rows: np.ndarray) -> LookupRequest:
        """Group this process's lookups. This uses no collective, so any thread may call it."""
        devices = self._devices
        lookups = len(rows) // len(devices.local)
        if devices.count > 1:
            return LookupRequest(devices.put_split(rows), self._pairs(rows, lookups))
        if not devices.are_cpus:
            pairs = self._pairs(rows, lookups)
            return LookupRequest(
                devices.put_split(rows), pairs, self._touched(pairs.keys, self.lookup.rows, lookups, is_sorted=True)
            )
        # A pair's index is the position of one of its lookups, so `rows` also gives each pair's row.
        # The indices that belong to no pair get gradients of zero.
        touched = self._touched(rows, self.lookup.rows, lookups)
        return LookupRequest(
            rows, Segments(None, pair_representatives(touched, self._lanes), rows, touched.found), touched
        )

    def find(self, asked: LookupRequest, tables: Tables) -> LookupResult:
        """Make the requested rows available to each device."""
        touched = asked.touched
        assert touched is not None
        return LookupResult(tables, asked.rows, lambda sums: (sums, touched))  # `Step.gradients` has summed by row

    def read(self, rows: np.ndarray, tables: Tables) -> tuple[Tables, Array]:
        """Return the `sources` and `slots` of a `LookupResult`, for lookups that need no gradients."""
        if not self.lookup.sharded:
            return tables, self._devices.put_split(rows)
        return self.find(self.ask(rows), tables)[:2]

    def _pairs(self, rows: np.ndarray, lookups: int) -> Segments:
        """Group each device's lookups into (lane, row) pairs, sorted by the device that owns the row."""
        devices = self._devices
        sharding = self._deal
        keys = (
            rows
            if sharding.devices == 1
            else np.where(rows < sharding.rows, sharding.key(rows), np.uint32(sharding.end))
        )
        if not devices.are_cpus:
            program = functools.partial(find_segments, end=sharding.end, size=lookups, lanes=self._lanes)
            return devices.each(program, devices.split, devices.put_split(keys))
        return devices.each_on_host(
            functools.partial(pairs_by_owner, end=sharding.end, each=sharding.each, lanes=self._lanes), keys
        )

    def _touched(
        self, keys: Array, end: int, lookups: int, is_sorted: bool = False, is_whole: bool = False
    ) -> Segments:
        """Group pairs by row. `keys` is split between the devices or, with `is_whole`, replicated on them."""
        devices = self._devices
        chunk = self.chunk(lookups)
        items = len(keys) if is_whole else len(keys) // len(devices.local)
        capacity = -(-min(items, end) // chunk) * chunk
        if not devices.are_cpus:
            program = functools.partial(find_segments, end=end, size=capacity, is_sorted=is_sorted)
            return devices.each(program, devices.whole if is_whole else devices.split, keys)
        on_host = functools.partial(segments_by_key, end=end, size=capacity)
        return devices.put_whole(on_host(np.asarray(keys))) if is_whole else devices.each_on_host(on_host, keys)


class AllToAllStrategy(LookupStrategy):
    """Send each row's gradients to the device that owns the row, which sums them.

    A device's work and traffic then don't grow with the number of devices. If the table is sharded, only the owner
    holds the row. Otherwise the owners' sums are gathered on all devices.
    """

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, by_chunks: bool) -> None:
        super().__init__(lookup, devices, lanes, by_chunks)
        self.is_owned = lookup.sharded
        self._deal = RowSharding(lookup.rows, devices.count)
        # How many pairs fit in the message to one owner, keyed by the number of lookups on a device.
        self._capacities: dict[int, int] = {}

    def find(self, asked: LookupRequest, tables: Tables) -> LookupResult:
        if not self.lookup.sharded:
            return LookupResult(tables, asked.rows, lambda sums: self._settle(sums, *self._order(asked.pairs)))
        devices = self._devices
        lookups, places, wanted = self._order(asked.pairs)
        responses = devices.swap(devices.each(_gather_rows, devices.split, tables, wanted))
        sources, slots = devices.each(_unpack_responses, devices.split, responses, places, asked.pairs)
        return LookupResult(sources, slots, lambda sums: self._settle(sums, lookups, places, wanted))

    def _order(self, pairs: Segments) -> tuple[int, jax.Array, jax.Array]:
        """Tell each owner which of its rows this device looks up.

        Returns the number of lookups on a device, the pair in each slot of its messages, and the rows that the devices
        request from it. Each message also carries the size that its sender's largest message needed, so all devices
        learn together that the capacity is too small, and retry with a larger one.
        """
        devices = self._devices
        lookups = len(pairs.run) // len(devices.local)
        while True:
            capacity = self._capacities.get(lookups, 1)
            places, requests = devices.each(
                functools.partial(_pack_requests, deal=self._deal, capacity=capacity), devices.split, pairs
            )
            wanted = devices.swap(requests)
            needed = int(np.asarray(wanted)[:, -1].max()) - self._deal.each
            if needed <= capacity:
                return lookups, places, wanted
            spare = needed // 16 + math.isqrt(needed)  # headroom, because each new capacity needs a compilation
            self._capacities[lookups] = min(needed + spare, lookups, self._lanes * self._deal.each)

    def _settle(self, sums: Tables, lookups: int, places: jax.Array, wanted: jax.Array) -> tuple[Tables, Segments]:
        """Send the pairs' gradients to the owners, and sum them by row there."""
        devices = self._devices
        received = devices.swap(devices.each(_gather_rows, devices.split, sums, places))
        keys = np.asarray(wanted).ravel() if devices.are_cpus else devices.each(jnp.ravel, devices.split, wanted)
        touched = self._touched(keys, self._deal.each, lookups)
        if self.lookup.sharded:
            return devices.each(_sum_pairs_by_row_jit, devices.split, received, touched), touched
        owned_rows = devices.each(
            functools.partial(_sum_pairs_by_row_jit, dense_rows=self._deal.each), devices.split, received, touched
        )
        return devices.each(
            functools.partial(_by_row, deal=self._deal), devices.whole, devices.exchange((), owned_rows)[1]
        ), touched


class AllGatherStrategy(LookupStrategy):
    """Send every gradient to every device, for sparse tables that are replicated or whose optimizer mixes rows."""

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, by_chunks: bool, shards: Shards) -> None:
        super().__init__(lookup, devices, lanes, by_chunks)
        self._shards = shards

    def find(self, asked: LookupRequest, tables: Tables) -> LookupResult:
        on = self._devices

        @functools.cache
        def touched() -> Segments:
            keys = on.exchange((), on.put_split(asked.pairs.keys))[1]
            return self._touched(keys, self.lookup.rows, len(keys) // on.count, is_whole=True)

        def settle(sums: Tables) -> tuple[Tables, Segments]:
            segments = touched()
            return on.each(_sum_pairs_by_row_jit, on.whole, on.exchange((), sums)[1], segments), segments

        if not self.lookup.sharded:
            return LookupResult(tables, asked.rows, settle)
        borrowed = {table: self._shards.borrow(rows, self.lookup, touched().keys) for table, rows in tables.items()}
        return LookupResult(borrowed, on.each(jnp.searchsorted, on.split, touched().keys, asked.rows), settle)


def sum_pairs_by_row(sums: Mapping[int, jax.Array], touched: Segments, dense_rows: int | None = None) -> Tables:
    """Sum the pairs' gradients by touched row. With `dense_rows`, scatter the sums into a table of that many rows."""
    totals = {table: sum_segments(jax.lax.collapse(x, 0, -1), touched) for table, x in sums.items()}
    if dense_rows is None:
        return totals
    return {table: _scatter_rows(x, touched.keys, dense_rows) for table, x in totals.items()}


_sum_pairs_by_row_jit = jax.jit(sum_pairs_by_row, static_argnames="dense_rows")


@functools.partial(jax.jit, static_argnames=("deal", "capacity"))
def _pack_requests(pairs: Segments, deal: RowSharding, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Build a request for each owner: the indices of its pairs, and their rows within its shard.

    Both arrays are `(devices, capacity + 1)`. Unused slots, which include the last column, have the row `deal.each`
    plus the size of the largest request. That is past the end of a shard, and tells the receiver the size.
    """
    first_keys = jnp.arange(deal.devices + 1, dtype=np.uint32)[:, None] * np.uint32(deal.each)
    bounds = (pairs.keys < first_keys).sum(axis=1, keepdims=True, dtype=np.uint32)
    columns = jnp.arange(capacity + 1, dtype=np.uint32)
    is_used = (columns < bounds[1:] - bounds[:-1]) & (columns < capacity)
    out_of_bounds = len(pairs.keys) + jnp.arange(is_used.size, dtype=np.uint32).reshape(is_used.shape)
    places = jnp.where(is_used, bounds[:-1] + columns, out_of_bounds)
    largest = (bounds[1:] - bounds[:-1]).max()
    rows = jnp.asarray(pairs.keys).at[places].get(mode="clip") - first_keys[:-1]
    return places, jnp.where(is_used, rows, np.uint32(deal.each) + largest)


@jax.jit
def _gather_rows(tables: Tables, rows: jax.Array) -> Tables:
    return {table: x.at[rows].get(mode="fill", fill_value=0) for table, x in tables.items()}


@jax.jit
def _unpack_responses(parcels: Tables, places: jax.Array, pairs: Segments) -> tuple[Tables, jax.Array]:
    """Put the received vectors in the order of the pairs, and return them with each lookup's pair."""
    return {table: _scatter_rows(x, places, len(pairs.keys)) for table, x in parcels.items()}, segment_ids(pairs)


@functools.partial(jax.jit, static_argnames="deal")
def _by_row(by_key: Tables, deal: RowSharding) -> Tables:
    """Reorder tables from the order of `RowSharding.key` to the order of their rows."""
    keys = deal.key(jnp.arange(deal.rows, dtype=np.uint32))
    return {table: x[keys] for table, x in by_key.items()}


def _scatter_rows(values: jax.Array, places: Array, size: int) -> jax.Array:
    return jnp.zeros((size, values.shape[-1]), values.dtype).at[places].set(values, mode="drop", unique_indices=True)
