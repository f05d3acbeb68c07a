"""Find the runs of equal keys in a batch, and add up each run's values in an order that only the run decides."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._nn.types import Array


class Segments(NamedTuple):
    """`n` items, grouped by key. A key past the end stands for no row."""

    order: Array | None  # (n,): the items' positions, by key and then by position. None if they stay as they came.
    run: Array  # (n,): in that order, each item's run, or a number past the last
    keys: Array  # each run's key, filled up with distinct keys past the end
    found: Array  # (1,): how many runs there are


@functools.partial(jax.jit, static_argnames=("end", "size", "lanes", "is_sorted"))
def find_segments(keys: jax.Array, end: int, size: int, *, lanes: int = 1, is_sorted: bool = False) -> Segments:
    """From uint32 `(n,)`, by rising key, with room for `size`. Each of `lanes` equal parts has runs of its own."""
    order = None
    if not is_sorted:
        keys, order = jax.lax.sort((keys, jnp.arange(len(keys), dtype=np.uint32)), num_keys=2)
    is_real = keys < np.uint32(end)
    changes = keys[1:] != keys[:-1]
    if order is not None:
        lane = order // np.uint32(len(keys) // lanes)
        changes |= lane[1:] != lane[:-1]
    starts = jnp.concatenate([is_real[:1], changes & is_real[1:]])
    started = jnp.cumsum(starts, dtype=np.uint32)
    run = jnp.where(is_real, started - 1, np.uint32(size))
    filler = np.uint32(end) + jnp.arange(size, dtype=np.uint32)
    return Segments(order, run, _set_at_starts(filler, run, keys), started[-1:])


def segment_ids(runs: Segments) -> jax.Array:
    """`runs.run`, in the items' own order."""
    run = jnp.asarray(runs.run)
    return run if runs.order is None else jnp.zeros_like(run).at[runs.order].set(run, unique_indices=True)


def sum_segments(values: jax.Array, runs: Segments) -> jax.Array:
    """From the items' `(n, dim)` to the runs' `(size, dim)`. It only adds, so no fusion can change a bit."""
    if runs.order is not None:
        values = values.at[runs.order].get(mode="promise_in_bounds", unique_indices=True)
    zeros = jnp.zeros((len(runs.keys), values.shape[1]), values.dtype)
    return jax.lax.platform_dependent(zeros, runs.run, values, cpu=_sum_in_turn, default=sum_in_trees)


def _sum_in_turn(zeros: jax.Array, run: jax.Array, values: jax.Array) -> jax.Array:
    """A CPU scatters item by item. A GPU that must be deterministic would too, with a kernel for each."""
    return zeros.at[run].add(values, mode="drop")


def sum_in_trees(zeros: jax.Array, run: jax.Array, values: jax.Array) -> jax.Array:
    """In round r, an item adds the one 2^r places on, if that is of its segment. So the first gets all."""
    items = len(run)

    def add_neighbours(round: jax.Array, sums: jax.Array) -> jax.Array:
        other = jnp.arange(items) + (1 << round)
        is_same_run = (other < items) & (run.at[other].get(mode="clip") == run)
        return jnp.where(is_same_run[:, None], sums + sums.at[other].get(mode="clip"), sums)

    return _set_at_starts(zeros, run, jax.lax.fori_loop(0, (items - 1).bit_length(), add_neighbours, values))


def _set_at_starts(by_run: jax.Array, run: jax.Array, by_item: jax.Array) -> jax.Array:
    """Each run gets the entry of its first item."""
    size = len(by_run)
    is_start = jnp.concatenate([jnp.ones_like(run[:1], bool), run[1:] != run[:-1]]) & (run < size)
    nowhere = jnp.arange(size, size + len(run), dtype=np.uint32)
    return by_run.at[jnp.where(is_start, run, nowhere)].set(by_item, mode="drop", unique_indices=True)
