"""How a device gets the embedding rows that it looks up, and how their gradients reach the device that updates them.

A "pair" is a distinct (lane, row) among a batch's lookups. Every strategy first sums the gradients within each pair,
and then sums a row's pairs in the order of the lanes, so all strategies give the same bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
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

    Lookup `i` reads `sources[table][slots[i]]`. `reduce_gradients` takes the tables' gradients from `Step.gradients`,
    and returns the gradients by row, with the segments of the touched rows.
    """

    sources: Tables
    slots: Array
    reduce_gradients: Callable[[Tables], tuple[Tables, Segments]]


class LookupStrategy:
    """The strategy for a single device, and the base class of the others.

    `lanes` is the number of lanes on one device. `is_row_wise` says that the optimizer treats each row by itself, so
    that it can run on a chunk of rows at a time. A sparse table's gradient has a row for each touched row, padded to a
    multiple of `chunk_rows`. A dense table's gradient has the table's shape.
    """

    gradients_are_sharded = False  # whether each device gets the gradients of only the rows that it owns

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, is_row_wise: bool) -> None:
        self.lookup = lookup
        self._devices = devices
        self._lanes = lanes
        self._is_row_wise = is_row_wise
        self._sharding = RowSharding(lookup.rows, 1)

    def chunk_rows(self, num_lookups: int) -> int:
        """Choose how many rows to update at a time, given the number of lookups on a device.

        Only a CPU's chunks are capped, because each chunk costs a GPU a few kernel launches.
        """
        if not (self._is_row_wise and self.lookup.sparse):
            return 1
        rows = math.ceil(num_lookups / self._lanes / 128) * 128
        return min(rows, CPU_CHUNK_ROWS) if self._devices.are_cpus else rows

    def request(self, rows: np.ndarray) -> LookupRequest:
        """Group this process's lookups. This uses no collective, so any thread may call it."""
        devices = self._devices
        num_lookups = len(rows) // len(devices.local)
        if devices.count > 1:
            return LookupRequest(devices.shard(rows), self._group_pairs(rows, num_lookups))
        if not devices.are_cpus:
            pairs = self._group_pairs(rows, num_lookups)
            touched = self._group_rows(pairs.keys, self.lookup.rows, num_lookups, is_sorted=True)
            return LookupRequest(devices.shard(rows), pairs, touched)
        # A pair's index is the position of one of its lookups, so `rows` also gives each pair's row.
        # The indices that belong to no pair get gradients of zero.
        touched = self._group_rows(rows, self.lookup.rows, num_lookups)
        pairs = Segments(None, pair_representatives(touched, self._lanes), rows, touched.num_segments)
        return LookupRequest(rows, pairs, touched)

    def fetch(self, request: LookupRequest, tables: Tables) -> LookupResult:
        """Make the requested rows available to each device."""
        touched = request.touched
        assert touched is not None
        # `Step.gradients` is given the touched rows, so it has already summed by row.
        return LookupResult(tables, request.rows, lambda row_gradients: (row_gradients, touched))

    def fetch_for_inference(self, rows: np.ndarray, tables: Tables) -> tuple[Tables, Array]:
        """Return the `sources` and `slots` of a `LookupResult`, for lookups that need no gradients."""
        if not self.lookup.sharded:
            return tables, self._devices.shard(rows)
        result = self.fetch(self.request(rows), tables)
        return result.sources, result.slots

    def _group_pairs(self, rows: np.ndarray, num_lookups: int) -> Segments:
        """Group each device's lookups into (lane, row) pairs, sorted by the device that owns the row."""
        devices = self._devices
        sharding = self._sharding
        end = sharding.end
        keys = rows
        if sharding.devices > 1:
            keys = np.where(rows < sharding.rows, sharding.key(rows), np.uint32(end))
        if devices.are_cpus:
            return devices.run_on_host(
                pairs_by_owner, keys, end=end, rows_per_shard=sharding.rows_per_shard, lanes=self._lanes
            )
        keys = devices.shard(keys)
        return devices.run(find_segments, devices.sharded, keys, end=end, size=num_lookups, lanes=self._lanes)

    def _group_rows(
        self, keys: Array, end: int, num_lookups: int, is_sorted: bool = False, is_replicated: bool = False
    ) -> Segments:
        """Group pairs by row. `keys` has their rows, and is sharded between the devices unless `is_replicated`."""
        devices = self._devices
        chunk = self.chunk_rows(num_lookups)
        keys_per_device = len(keys) if is_replicated else len(keys) // len(devices.local)
        capacity = math.ceil(min(keys_per_device, end) / chunk) * chunk
        if not devices.are_cpus:
            out_sharding = devices.replicated if is_replicated else devices.sharded
            return devices.run(find_segments, out_sharding, keys, end=end, size=capacity, is_sorted=is_sorted)
        if is_replicated:
            return devices.replicate(segments_by_key(np.asarray(keys), end, capacity))
        return devices.run_on_host(segments_by_key, keys, end=end, size=capacity)


class Routing(NamedTuple):
    """Which pairs a device has asked the owners for, and which rows the other devices have asked it for."""

    num_lookups: int  # on one device
    pair_indices: jax.Array  # (devices, capacity + 1): the pair in each slot of the message to each owner
    requested_rows: jax.Array  # (devices, capacity + 1): the row of this shard in each slot of each received message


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
            # Every device holds the table, so the owners needn't hear of the rows until there are gradients.
            def reduce_gradients(pair_gradients: Tables) -> tuple[Tables, Segments]:
                return self._reduce_gradients(self._send_requests(request.pairs), pair_gradients)

            return LookupResult(tables, request.rows, reduce_gradients)

        devices = self._devices
        routing = self._send_requests(request.pairs)
        responses = devices.all_to_all(devices.run(_gather_rows, devices.sharded, tables, routing.requested_rows))
        sources, slots = devices.run(_unpack_responses, devices.sharded, responses, routing.pair_indices, request.pairs)
        return LookupResult(sources, slots, functools.partial(self._reduce_gradients, routing))

    def _send_requests(self, pairs: Segments) -> Routing:
        """Tell each owner which of its rows this device looks up.

        Each message also carries the size that its sender's largest message needed, so all devices learn together that
        the capacity is too small, and retry with a larger one.
        """
        devices = self._devices
        rows_per_shard = self._sharding.rows_per_shard
        num_lookups = len(pairs.ids) // len(devices.local)
        while True:
            capacity = self._capacities.get(num_lookups, 1)
            pair_indices, messages = devices.run(
                _pack_requests, devices.sharded, pairs, sharding=self._sharding, capacity=capacity
            )
            requested_rows = devices.all_to_all(messages)
            needed = int(np.asarray(requested_rows)[:, -1].max()) - rows_per_shard
            if needed <= capacity:
                return Routing(num_lookups, pair_indices, requested_rows)
            headroom = needed // 16 + math.isqrt(needed)  # because each new capacity needs a compilation
            self._capacities[num_lookups] = min(needed + headroom, num_lookups, self._lanes * rows_per_shard)

    def _reduce_gradients(self, routing: Routing, pair_gradients: Tables) -> tuple[Tables, Segments]:
        """Send the pairs' gradients to the owners, and sum them by row there."""
        devices = self._devices
        rows_per_shard = self._sharding.rows_per_shard
        received = devices.all_to_all(devices.run(_gather_rows, devices.sharded, pair_gradients, routing.pair_indices))
        if devices.are_cpus:
            keys = np.asarray(routing.requested_rows).ravel()
        else:
            keys = devices.run(jnp.ravel, devices.sharded, routing.requested_rows)
        touched = self._group_rows(keys, rows_per_shard, routing.num_lookups)
        if self.lookup.sharded:
            return devices.run(_sum_pairs_by_row_jit, devices.sharded, received, touched), touched

        shard_gradients = devices.run(
            _sum_pairs_by_row_jit, devices.sharded, received, touched, dense_rows=rows_per_shard
        )
        by_key = devices.all_gather(shard_gradients)
        return devices.run(_in_row_order, devices.replicated, by_key, sharding=self._sharding), touched


class AllGatherStrategy(LookupStrategy):
    """Send every gradient to every device, for sparse tables that are replicated or whose optimizer mixes rows."""

    def __init__(self, lookup: Lookup, devices: Devices, lanes: int, is_row_wise: bool, layout: StateLayout) -> None:
        super().__init__(lookup, devices, lanes, is_row_wise)
        self._layout = layout

    def fetch(self, request: LookupRequest, tables: Tables) -> LookupResult:
        devices = self._devices

        @functools.cache  # A replicated table that is frozen never needs this.
        def touched() -> Segments:
            keys = devices.all_gather(devices.shard(request.pairs.keys))
            return self._group_rows(keys, self.lookup.rows, len(keys) // devices.count, is_replicated=True)

        def reduce_gradients(pair_gradients: Tables) -> tuple[Tables, Segments]:
            segments = touched()
            all_gradients = devices.all_gather(pair_gradients)
            return devices.run(_sum_pairs_by_row_jit, devices.replicated, all_gradients, segments), segments

        if not self.lookup.sharded:
            return LookupResult(tables, request.rows, reduce_gradients)
        rows = touched().keys
        sources = {index: self._layout.gather_rows(table, self.lookup, rows) for index, table in tables.items()}
        slots = devices.run(jnp.searchsorted, devices.sharded, rows, request.rows)
        return LookupResult(sources, slots, reduce_gradients)


def sum_pairs_by_row(pair_gradients: Tables, touched: Segments, dense_rows: int | None = None) -> Tables:
    """Sum the pairs' gradients by touched row. With `dense_rows`, scatter the sums into a table of that many rows."""
    sums = {table: sum_segments(jax.lax.collapse(x, 0, -1), touched) for table, x in pair_gradients.items()}
    if dense_rows is None:
        return sums
    return {table: _scatter_rows(x, touched.keys, dense_rows) for table, x in sums.items()}


_sum_pairs_by_row_jit = jax.jit(sum_pairs_by_row, static_argnames="dense_rows")


@functools.partial(jax.jit, static_argnames=("sharding", "capacity"))
def _pack_requests(pairs: Segments, sharding: RowSharding, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Build a request for each owner: the indices of its pairs, and their rows within its shard.

    Both arrays are `(devices, capacity + 1)`. The row in an unused slot, such as the last, is `rows_per_shard` plus the
    size of the largest request. That is past the end of a shard, and tells the receiver the size.
    """
    rows_per_shard = np.uint32(sharding.rows_per_shard)
    first_keys = jnp.arange(sharding.devices + 1, dtype=np.uint32)[:, None] * rows_per_shard
    offsets = (pairs.keys < first_keys).sum(axis=1, keepdims=True, dtype=np.uint32)  # where each owner's pairs start
    sizes = offsets[1:] - offsets[:-1]
    slots = jnp.arange(capacity + 1, dtype=np.uint32)
    is_used = (slots < sizes) & (slots < capacity)
    out_of_bounds = len(pairs.keys) + jnp.arange(is_used.size, dtype=np.uint32).reshape(is_used.shape)
    pair_indices = jnp.where(is_used, offsets[:-1] + slots, out_of_bounds)
    rows = jnp.asarray(pairs.keys).at[pair_indices].get(mode="clip") - first_keys[:-1]
    return pair_indices, jnp.where(is_used, rows, rows_per_shard + sizes.max())


@jax.jit
def _gather_rows(tables: Tables, rows: jax.Array) -> Tables:
    return {table: x.at[rows].get(mode="fill", fill_value=0) for table, x in tables.items()}


@jax.jit
def _unpack_responses(responses: Tables, pair_indices: jax.Array, pairs: Segments) -> tuple[Tables, jax.Array]:
    """Put the received vectors in the order of the pairs, and return them with each lookup's pair."""
    by_pair = {table: _scatter_rows(x, pair_indices, len(pairs.keys)) for table, x in responses.items()}
    return by_pair, segment_ids(pairs)


@functools.partial(jax.jit, static_argnames="sharding")
def _in_row_order(by_key: Tables, sharding: RowSharding) -> Tables:
    """Reorder tables from the order of `RowSharding.key` to the order of their rows."""
    keys = sharding.key(jnp.arange(sharding.rows, dtype=np.uint32))
    return {table: x[keys] for table, x in by_key.items()}


def _scatter_rows(values: jax.Array, rows: Array, size: int) -> jax.Array:
    zeros = jnp.zeros((size, values.shape[-1]), values.dtype)
    return zeros.at[rows].set(values, mode="drop", unique_indices=True)
