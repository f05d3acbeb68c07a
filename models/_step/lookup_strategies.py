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
from .state_layout import StateLayout

CPU_CHUNK_ROWS = 4096

Tables = dict[int, jax.Array]  # keyed by the table's index in `declared_tables`


class LookupRequest(NamedTuple):
    """What a device knows about its lookups before it communicates with the others."""

    rows: Array  # the row that each lookup reads
    pairs: Segments  # the lookups, grouped by (lane, row)
    touched: Segments | None = None  # the pairs, grouped by row; known this early only on a single device


class LookupResult(NamedTuple):
    """Where a device's lookups read their vectors, and how their gradients are reduced.

    Lookup `i` reads `sources[table][slots[i]]`. `reduce_gradients` takes the gradients from `Step.gradients`, and returns the
    gradients by row, with the segments of the touched rows.
    """

    sources: Tables
    slots: Array
    reduce_gradients: Callable[[Tables], tuple[Tables, Segments]]


class LookupStrategy:
    """The strategy for a single device, and the base class of the others.

    A sparse table's gradient has a row for each touched row, padded to a multiple of `chunk`. A dense table's gradient
    has the table's shape.
    """

    gradients_are_sharded = False  # whether each device gets the gradients of only the rows that it owns

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, is_row_wise: bool) -> None:
        """`lanes` is the number of lanes on one device."""
        self.lookup = lookup
        self._devices = devices
        self._lanes = lanes
        self._is_row_wise = is_row_wise
        self._sharding = RowSharding(lookup.rows, 1)

    def chunk(self, lookups: int) -> int:
        """Choose how many rows to update at a time, given the number of lookups on a device.

        Only a CPU's chunks are capped, because each chunk costs a GPU a few kernel launches.
        """
        if not (self._is_row_wise and self.lookup.sparse):
            return 1
        rows = -(-lookups // self._lanes // 128) * 128
        return min(rows, CPU_CHUNK_ROWS) if self._devices.are_cpus else rows

    def request(self, rows: np.ndarray) -> LookupRequest:
        """Group this process's lookups. This uses no collective, so any thread may call it."""
        devices = self._devices
        lookups = len(rows) // len(devices.local)
        if devices.count > 1:
            return LookupRequest(devices.shard(rows), self._group_pairs(rows, lookups))
        if not devices.are_cpus:
            pairs = self._group_pairs(rows, lookups)
            return LookupRequest(
                devices.shard(rows), pairs, self._group_rows(pairs.keys, self.lookup.rows, lookups, is_sorted=True)
            )
        # A pair's index is the position of one of its lookups, so `rows` also gives each pair's row.
        # The indices that belong to no pair get gradients of zero.
        touched = self._group_rows(rows, self.lookup.rows, lookups)
        return LookupRequest(
            rows, Segments(None, pair_representatives(touched, self._lanes), rows, touched.num_segments), touched
        )

    def fetch(self, request: LookupRequest, tables: Tables) -> LookupResult:
        """Make the requested rows available to each device."""
        touched = request.touched
        assert touched is not None
        return LookupResult(tables, request.rows, lambda sums: (sums, touched))  # `Step.gradients` has summed by row

    def read(self, rows: np.ndarray, tables: Tables) -> tuple[Tables, Array]:
        """Return the `sources` and `slots` of a `LookupResult`, for lookups that need no gradients."""
        if not self.lookup.sharded:
            return tables, self._devices.shard(rows)
        return self.fetch(self.request(rows), tables)[:2]

    def _group_pairs(self, rows: np.ndarray, lookups: int) -> Segments:
        """Group each device's lookups into (lane, row) pairs, sorted by the device that owns the row."""
        devices = self._devices
        sharding = self._sharding
        keys = (
            rows
            if sharding.devices == 1
            else np.where(rows < sharding.rows, sharding.key(rows), np.uint32(sharding.end))
        )
        if not devices.are_cpus:
            program = functools.partial(find_segments, end=sharding.end, size=lookups, lanes=self._lanes)
            return devices.run(program, devices.sharded, devices.shard(keys))
        return devices.run_on_host(
            functools.partial(
                pairs_by_owner, end=sharding.end, rows_per_shard=sharding.rows_per_shard, lanes=self._lanes
            ),
            keys,
        )

    def _group_rows(
        self, keys: Array, end: int, lookups: int, is_sorted: bool = False, is_replicated: bool = False
    ) -> Segments:
        """Group pairs by row. `keys` is split between the devices or, with `is_replicated`, replicated on them."""
        devices = self._devices
        chunk = self.chunk(lookups)
        items = len(keys) if is_replicated else len(keys) // len(devices.local)
        capacity = -(-min(items, end) // chunk) * chunk
        if not devices.are_cpus:
            program = functools.partial(find_segments, end=end, size=capacity, is_sorted=is_sorted)
            return devices.run(program, devices.replicated if is_replicated else devices.sharded, keys)
        on_host = functools.partial(segments_by_key, end=end, size=capacity)
        return devices.replicate(on_host(np.asarray(keys))) if is_replicated else devices.run_on_host(on_host, keys)


class AllToAllStrategy(LookupStrategy):
    """Send each row's gradients to the device that owns the row, which sums them.

    A device's work and traffic then don't grow with the number of devices. If the table is sharded, only the owner
    holds the row. Otherwise the owners' sums are gathered on all devices.
    """

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, is_row_wise: bool) -> None:
        super().__init__(lookup, devices, lanes, is_row_wise)
        self.gradients_are_sharded = lookup.sharded
        self._sharding = RowSharding(lookup.rows, devices.count)
        # How many pairs fit in the message to one owner, keyed by the number of lookups on a device.
        self._capacities: dict[int, int] = {}

    def fetch(self, request: LookupRequest, tables: Tables) -> LookupResult:
        if not self.lookup.sharded:
            return LookupResult(
                tables, request.rows, lambda sums: self._reduce_gradients(sums, *self._send_requests(request.pairs))
            )
        devices = self._devices
        lookups, pair_indices, requested_rows = self._send_requests(request.pairs)
        responses = devices.all_to_all(devices.run(_gather_rows, devices.sharded, tables, requested_rows))
        sources, slots = devices.run(_unpack_responses, devices.sharded, responses, pair_indices, request.pairs)
        return LookupResult(
            sources, slots, lambda sums: self._reduce_gradients(sums, lookups, pair_indices, requested_rows)
        )

    def _send_requests(self, pairs: Segments) -> tuple[int, jax.Array, jax.Array]:
        """Tell each owner which of its rows this device looks up.

        Returns the number of lookups on a device, the pair in each slot of its messages, and the rows that the devices
        request from it. Each message also carries the size that its sender's largest message needed, so all devices
        learn together that the capacity is too small, and retry with a larger one.
        """
        devices = self._devices
        lookups = len(pairs.ids) // len(devices.local)
        while True:
            capacity = self._capacities.get(lookups, 1)
            pair_indices, requests = devices.run(
                functools.partial(_pack_requests, sharding=self._sharding, capacity=capacity), devices.sharded, pairs
            )
            requested_rows = devices.all_to_all(requests)
            needed = int(np.asarray(requested_rows)[:, -1].max()) - self._sharding.rows_per_shard
            if needed <= capacity:
                return lookups, pair_indices, requested_rows
            spare = needed // 16 + math.isqrt(needed)  # headroom, because each new capacity needs a compilation
            self._capacities[lookups] = min(needed + spare, lookups, self._lanes * self._sharding.rows_per_shard)

    def _reduce_gradients(
        self, sums: Tables, lookups: int, pair_indices: jax.Array, requested_rows: jax.Array
    ) -> tuple[Tables, Segments]:
        """Send the pairs' gradients to the owners, and sum them by row there."""
        devices = self._devices
        received = devices.all_to_all(devices.run(_gather_rows, devices.sharded, sums, pair_indices))
        keys = (
            np.asarray(requested_rows).ravel()
            if devices.are_cpus
            else devices.run(jnp.ravel, devices.sharded, requested_rows)
        )
        touched = self._group_rows(keys, self._sharding.rows_per_shard, lookups)
        if self.lookup.sharded:
            return devices.run(_sum_pairs_by_row_jit, devices.sharded, received, touched), touched
        owned_rows = devices.run(
            functools.partial(_sum_pairs_by_row_jit, dense_rows=self._sharding.rows_per_shard),
            devices.sharded,
            received,
            touched,
        )
        return devices.run(
            functools.partial(_in_row_order, sharding=self._sharding),
            devices.replicated,
            devices.exchange((), owned_rows)[1],
        ), touched


class AllGatherStrategy(LookupStrategy):
    """Send every gradient to every device, for sparse tables that are replicated or whose optimizer mixes rows."""

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, is_row_wise: bool, layout: StateLayout) -> None:
        super().__init__(lookup, devices, lanes, is_row_wise)
        self._layout = layout

    def fetch(self, request: LookupRequest, tables: Tables) -> LookupResult:
        devices = self._devices

        @functools.cache
        def touched() -> Segments:
            keys = devices.exchange((), devices.shard(request.pairs.keys))[1]
            return self._group_rows(keys, self.lookup.rows, len(keys) // devices.count, is_replicated=True)

        def reduce_gradients(sums: Tables) -> tuple[Tables, Segments]:
            segments = touched()
            return devices.run(
                _sum_pairs_by_row_jit, devices.replicated, devices.exchange((), sums)[1], segments
            ), segments

        if not self.lookup.sharded:
            return LookupResult(tables, request.rows, reduce_gradients)
        gathered = {
            table: self._layout.gather_rows(rows, self.lookup, touched().keys) for table, rows in tables.items()
        }
        return LookupResult(
            gathered, devices.run(jnp.searchsorted, devices.sharded, touched().keys, request.rows), reduce_gradients
        )


def sum_pairs_by_row(sums: Mapping[int, jax.Array], touched: Segments, dense_rows: int | None = None) -> Tables:
    """Sum the pairs' gradients by touched row. With `dense_rows`, scatter the sums into a table of that many rows."""
    totals = {table: sum_segments(jax.lax.collapse(x, 0, -1), touched) for table, x in sums.items()}
    if dense_rows is None:
        return totals
    return {table: _scatter_rows(x, touched.keys, dense_rows) for table, x in totals.items()}


_sum_pairs_by_row_jit = jax.jit(sum_pairs_by_row, static_argnames="dense_rows")


@functools.partial(jax.jit, static_argnames=("sharding", "capacity"))
def _pack_requests(pairs: Segments, sharding: RowSharding, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Build a request for each owner: the indices of its pairs, and their rows within its shard.

    Both arrays are `(devices, capacity + 1)`. Unused slots, which include the last column, have the row `sharding.rows_per_shard`
    plus the size of the largest request. That is past the end of a shard, and tells the receiver the size.
    """
    first_keys = jnp.arange(sharding.devices + 1, dtype=np.uint32)[:, None] * np.uint32(sharding.rows_per_shard)
    bounds = (pairs.keys < first_keys).sum(axis=1, keepdims=True, dtype=np.uint32)
    columns = jnp.arange(capacity + 1, dtype=np.uint32)
    is_used = (columns < bounds[1:] - bounds[:-1]) & (columns < capacity)
    out_of_bounds = len(pairs.keys) + jnp.arange(is_used.size, dtype=np.uint32).reshape(is_used.shape)
    pair_indices = jnp.where(is_used, bounds[:-1] + columns, out_of_bounds)
    largest = (bounds[1:] - bounds[:-1]).max()
    rows = jnp.asarray(pairs.keys).at[pair_indices].get(mode="clip") - first_keys[:-1]
    return pair_indices, jnp.where(is_used, rows, np.uint32(sharding.rows_per_shard) + largest)


@jax.jit
def _gather_rows(tables: Tables, rows: jax.Array) -> Tables:
    return {table: x.at[rows].get(mode="fill", fill_value=0) for table, x in tables.items()}


@jax.jit
def _unpack_responses(responses: Tables, pair_indices: jax.Array, pairs: Segments) -> tuple[Tables, jax.Array]:
    """Put the received vectors in the order of the pairs, and return them with each lookup's pair."""
    return {table: _scatter_rows(x, pair_indices, len(pairs.keys)) for table, x in responses.items()}, segment_ids(
        pairs
    )


@functools.partial(jax.jit, static_argnames="sharding")
def _in_row_order(by_key: Tables, sharding: RowSharding) -> Tables:
    """Reorder tables from the order of `RowSharding.key` to the order of their rows."""
    keys = sharding.key(jnp.arange(sharding.rows, dtype=np.uint32))
    return {table: x[keys] for table, x in by_key.items()}


def _scatter_rows(values: jax.Array, pair_indices: Array, size: int) -> jax.Array:
    return (
        jnp.zeros((size, values.shape[-1]), values.dtype).at[pair_indices].set(values, mode="drop", unique_indices=True)
    )
