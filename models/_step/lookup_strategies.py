"""The ways by which a lane gets the rows that it looks up, and by which their gradients reach whoever updates them.

On each of them a row's gradient is the sum, in the lanes' order, of each lane's own sum. So all give the same bits.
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

Tables = dict[int, jax.Array]  # by the number of a declared table


class LookupRequest(NamedTuple):
    """What is known of a device's lookups before any exchange."""

    rows: Array  # the row of each
    pairs: Segments  # of a lane and a row
    touched: Segments | None = None  # the pairs' rows, if no other device has any


class LookupResult(NamedTuple):
    """Lookup `i` reads `sources[table][slots[i]]`. `settle` takes the pairs' gradients, and gives the rows'."""

    sources: Tables
    slots: Array
    settle: Callable[[Tables], tuple[Tables, Segments]]


class LookupStrategy:
    """The way for a single device, which the others build on.

    A sparse table's gradient has a row for each of the `touched` runs, whose room is a multiple of `chunk`.
    Another table's gradient has the table's shape.
    """

    is_owned = False  # whether each device gets other rows' gradients

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, by_chunks: bool) -> None:
        """`lanes` are those of one device."""
        self.lookup = lookup
        self._devices = devices
        self._lanes = lanes
        self._by_chunks = by_chunks
        self._deal = RowSharding(lookup.rows, 1)

    def chunk(self, lookups: int) -> int:
        """How many rows are updated at a time, given a device's lookups. Each round costs a GPU a few launches."""
        if not (self._by_chunks and self.lookup.sparse):
            return 1
        rows = -(-lookups // self._lanes // 128) * 128
        return min(rows, CPU_CHUNK_ROWS) if self._devices.are_cpus else rows

    def ask(self, rows: np.ndarray) -> LookupRequest:
        """From this process's lookups. It exchanges nothing, so any thread may call it."""
        on = self._devices
        lookups = len(rows) // len(on.local)
        if on.count > 1:
            return LookupRequest(on.put_split(rows), self._pairs(rows, lookups))
        if not on.are_cpus:
            pairs = self._pairs(rows, lookups)
            return LookupRequest(
                on.put_split(rows), pairs, self._touched(pairs.keys, self.lookup.rows, lookups, is_sorted=True)
            )
        # A pair has the number of one of its lookups, and so that lookup's row. The other numbers get only zeros.
        touched = self._touched(rows, self.lookup.rows, lookups)
        return LookupRequest(
            rows, Segments(None, pair_representatives(touched, self._lanes), rows, touched.found), touched
        )

    def find(self, asked: LookupRequest, tables: Tables) -> LookupResult:
        touched = asked.touched
        assert touched is not None
        return LookupResult(
            tables, asked.rows, lambda sums: (sums, touched)
        )  # the gradients' program has added them up

    def read(self, rows: np.ndarray, tables: Tables) -> tuple[Tables, Array]:
        """`sources` and `slots` for lookups that train nothing."""
        if not self.lookup.sharded:
            return tables, self._devices.put_split(rows)
        return self.find(self.ask(rows), tables)[:2]

    def _pairs(self, rows: np.ndarray, lookups: int) -> Segments:
        """Each owner's come together."""
        on = self._devices
        deal = self._deal
        keys = rows if deal.devices == 1 else np.where(rows < deal.rows, deal.key(rows), np.uint32(deal.end))
        if not on.are_cpus:
            program = functools.partial(find_segments, end=deal.end, size=lookups, lanes=self._lanes)
            return on.each(program, on.split, on.put_split(keys))
        return on.each_on_host(functools.partial(pairs_by_owner, end=deal.end, each=deal.each, lanes=self._lanes), keys)

    def _touched(
        self, keys: Array, end: int, lookups: int, is_sorted: bool = False, is_whole: bool = False
    ) -> Segments:
        """The runs of pairs with one row, from each device's `keys`, or from the same on all."""
        on = self._devices
        chunk = self.chunk(lookups)
        items = len(keys) if is_whole else len(keys) // len(on.local)
        room = -(-min(items, end) // chunk) * chunk
        if not on.are_cpus:
            program = functools.partial(find_segments, end=end, size=room, is_sorted=is_sorted)
            return on.each(program, on.whole if is_whole else on.split, keys)
        on_host = functools.partial(segments_by_key, end=end, size=room)
        return on.put_whole(on_host(np.asarray(keys))) if is_whole else on.each_on_host(on_host, keys)


class AllToAllStrategy(LookupStrategy):
    """A row's owner adds up its gradient, so a device's work and traffic don't grow with the number of devices.

    The owner also holds the row, if the table is sharded. Otherwise all devices get the owners' sums.
    """

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, by_chunks: bool) -> None:
        super().__init__(lookup, devices, lanes, by_chunks)
        self.is_owned = lookup.sharded
        self._deal = RowSharding(lookup.rows, devices.count)
        self._capacities: dict[int, int] = {}  # by a device's lookups: how many pairs fit a parcel for one owner

    def find(self, asked: LookupRequest, tables: Tables) -> LookupResult:
        if not self.lookup.sharded:
            return LookupResult(tables, asked.rows, lambda sums: self._settle(sums, *self._order(asked.pairs)))
        on = self._devices
        lookups, places, wanted = self._order(asked.pairs)
        sent = on.swap(on.each(_gather_rows, on.split, tables, wanted))
        sources, slots = on.each(_unpack_responses, on.split, sent, places, asked.pairs)
        return LookupResult(sources, slots, lambda sums: self._settle(sums, lookups, places, wanted))

    def _order(self, pairs: Segments) -> tuple[int, jax.Array, jax.Array]:
        """A device's number of lookups, its pair at each place of its parcels, and the rows that are wanted of it.

        Each parcel also says how full its sender's fullest is. So all devices learn at once if one is too small.
        """
        on = self._devices
        lookups = len(pairs.run) // len(on.local)
        while True:
            capacity = self._capacities.get(lookups, 1)
            places, parcels = on.each(
                functools.partial(_pack_requests, deal=self._deal, capacity=capacity), on.split, pairs
            )
            wanted = on.swap(parcels)
            needed = int(np.asarray(wanted)[:, -1].max()) - self._deal.each
            if needed <= capacity:
                return lookups, places, wanted
            spare = needed // 16 + math.isqrt(needed)  # each new capacity is compiled anew
            self._capacities[lookups] = min(needed + spare, lookups, self._lanes * self._deal.each)

    def _settle(self, sums: Tables, lookups: int, places: jax.Array, wanted: jax.Array) -> tuple[Tables, Segments]:
        on = self._devices
        received = on.swap(on.each(_gather_rows, on.split, sums, places))
        keys = np.asarray(wanted).ravel() if on.are_cpus else on.each(jnp.ravel, on.split, wanted)
        touched = self._touched(keys, self._deal.each, lookups)
        if self.lookup.sharded:
            return on.each(_sum_pairs_by_row_jit, on.split, received, touched), touched
        own_rows = on.each(
            functools.partial(_sum_pairs_by_row_jit, dense_rows=self._deal.each), on.split, received, touched
        )
        return on.each(functools.partial(_by_row, deal=self._deal), on.whole, on.exchange((), own_rows)[1]), touched


class AllGatherStrategy(LookupStrategy):
    """Every device gets every gradient: of sparse tables that stay whole, or whose optimizer mixes rows."""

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
            runs = touched()
            return on.each(_sum_pairs_by_row_jit, on.whole, on.exchange((), sums)[1], runs), runs

        if not self.lookup.sharded:
            return LookupResult(tables, asked.rows, settle)
        borrowed = {table: self._shards.borrow(rows, self.lookup, touched().keys) for table, rows in tables.items()}
        return LookupResult(borrowed, on.each(jnp.searchsorted, on.split, touched().keys, asked.rows), settle)


def sum_pairs_by_row(sums: Mapping[int, jax.Array], touched: Segments, dense_rows: int | None = None) -> Tables:
    """From the gradients of pairs to those of the touched rows, or of all `dense_rows`."""
    totals = {table: sum_segments(jax.lax.collapse(x, 0, -1), touched) for table, x in sums.items()}
    if dense_rows is None:
        return totals
    return {table: _scatter_rows(x, touched.keys, dense_rows) for table, x in totals.items()}


_sum_pairs_by_row_jit = jax.jit(sum_pairs_by_row, static_argnames="dense_rows")


@functools.partial(jax.jit, static_argnames=("deal", "capacity"))
def _pack_requests(pairs: Segments, deal: RowSharding, capacity: int) -> tuple[jax.Array, jax.Array]:
    """`(devices, capacity + 1)`: for each owner, which pairs it gets, and their rows among its own.

    The last column has the size of the fullest parcel, past the end of those rows.
    """
    first_keys = jnp.arange(deal.devices + 1, dtype=np.uint32)[:, None] * np.uint32(deal.each)
    bounds = (pairs.keys < first_keys).sum(axis=1, keepdims=True, dtype=np.uint32)
    columns = jnp.arange(capacity + 1, dtype=np.uint32)
    is_used = (columns < bounds[1:] - bounds[:-1]) & (columns < capacity)
    nowhere = len(pairs.keys) + jnp.arange(is_used.size, dtype=np.uint32).reshape(is_used.shape)
    places = jnp.where(is_used, bounds[:-1] + columns, nowhere)
    fullest = (bounds[1:] - bounds[:-1]).max()
    rows = jnp.asarray(pairs.keys).at[places].get(mode="clip") - first_keys[:-1]
    return places, jnp.where(is_used, rows, np.uint32(deal.each) + fullest)


@jax.jit
def _gather_rows(tables: Tables, rows: jax.Array) -> Tables:
    return {table: x.at[rows].get(mode="fill", fill_value=0) for table, x in tables.items()}


@jax.jit
def _unpack_responses(parcels: Tables, places: jax.Array, pairs: Segments) -> tuple[Tables, jax.Array]:
    return {table: _scatter_rows(x, places, len(pairs.keys)) for table, x in parcels.items()}, segment_ids(pairs)


@functools.partial(jax.jit, static_argnames="deal")
def _by_row(by_key: Tables, deal: RowSharding) -> Tables:
    keys = deal.key(jnp.arange(deal.rows, dtype=np.uint32))
    return {table: x[keys] for table, x in by_key.items()}


def _scatter_rows(values: jax.Array, places: Array, size: int) -> jax.Array:
    return jnp.zeros((size, values.shape[-1]), values.dtype).at[places].set(values, mode="drop", unique_indices=True)
