"""Group a batch's equal keys into segments, and sum each segment in an order that depends on that segment alone."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._nn.types import Array


class Segments(NamedTuple):
    """A grouping of `n` items by key. An item whose key is past the table's end belongs to no segment."""

    order: Array | None  # (n,): the permutation that sorts the items stably by key, or None if they keep their order
    ids: Array  # (n,): each item's segment, in that order, or an index past the last segment
    keys: Array  # each segment's key, padded with distinct keys past the end
    num_segments: Array  # (1,): the number of segments


@functools.partial(jax.jit, static_argnames=("end", "size", "lanes", "is_sorted"))
def find_segments(keys: jax.Array, end: int, size: int, *, lanes: int = 1, is_sorted: bool = False) -> Segments:
    """Group uint32 keys `(n,)` into at most `size` segments, in ascending order of key.

    Keys from `end` on belong to no segment. Each of `lanes` equal slices of the keys gets segments of its own.
    """
    order = None
    if not is_sorted:
        keys, order = jax.lax.sort((keys, jnp.arange(len(keys), dtype=np.uint32)), num_keys=2)
    is_real = keys < np.uint32(end)
    changes = keys[1:] != keys[:-1]
    if order is not None:
        lane = order // np.uint32(len(keys) // lanes)
        changes |= lane[1:] != lane[:-1]
    starts = jnp.concatenate([is_real[:1], changes & is_real[1:]])
    segments_so_far = jnp.cumsum(starts, dtype=np.uint32)
    segment = jnp.where(is_real, segments_so_far - 1, np.uint32(size))
    padding_keys = np.uint32(end) + jnp.arange(size, dtype=np.uint32)
    return Segments(order, segment, _set_at_starts(padding_keys, segment, keys), segments_so_far[-1:])


def segment_ids(segments: Segments) -> jax.Array:
    """Return each item's segment, in the items' original order."""
    ids = jnp.asarray(segments.ids)
    if segments.order is None:
        return ids
    return jnp.zeros_like(ids).at[segments.order].set(ids, unique_indices=True)


def sum_segments(values: jax.Array, segments: Segments) -> jax.Array:
    """Sum the items' values `(n, dim)` by segment, to `(size, dim)`. It only adds, so no fusion can change a bit."""
    if segments.order is not None:
        values = values.at[segments.order].get(mode="promise_in_bounds", unique_indices=True)
    zeros = jnp.zeros((len(segments.keys), values.shape[1]), values.dtype)
    return jax.lax.platform_dependent(zeros, segments.ids, values, cpu=_sum_sequentially, default=sum_pairwise)


def _sum_sequentially(zeros: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
    """Sum by scatter-add, which a CPU does item by item. A deterministic GPU would launch a kernel for each item."""
    return zeros.at[ids].add(values, mode="drop")


def sum_pairwise(zeros: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
    """Sum the sorted segments of `find_segments` pairwise.

    In round r, each item adds the item 2^r positions later, if that is in the same segment. A segment's first item ends
    up with its total.
    """
    items = len(ids)

    def add_neighbours(round: jax.Array, sums: jax.Array) -> jax.Array:
        other = jnp.arange(items) + (1 << round)
        is_same_segment = (other < items) & (ids.at[other].get(mode="clip") == ids)
        return jnp.where(is_same_segment[:, None], sums + sums.at[other].get(mode="clip"), sums)

    rounds = (items - 1).bit_length()
    return _set_at_starts(zeros, ids, jax.lax.fori_loop(0, rounds, add_neighbours, values))


def _set_at_starts(by_segment: jax.Array, ids: jax.Array, by_item: jax.Array) -> jax.Array:
    """Set each segment's entry in `by_segment` to the entry of its first item in `by_item`."""
    size = len(by_segment)
    is_start = jnp.concatenate([jnp.ones_like(ids[:1], bool), ids[1:] != ids[:-1]]) & (ids < size)
    out_of_bounds = jnp.arange(size, size + len(ids), dtype=np.uint32)
    return by_segment.at[jnp.where(is_start, ids, out_of_bounds)].set(by_item, mode="drop", unique_indices=True)
