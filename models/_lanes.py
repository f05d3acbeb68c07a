"""Sums over a batch whose order doesn't depend on the number of devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

AXIS = "lanes"


def tree_sum(stacked: jax.Array) -> jax.Array:
    """Add along the first axis, whose length is a power of two: neighbours first, then their sums."""
    terms = list(jax.lax.optimization_barrier(stacked))
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return jax.lax.optimization_barrier(terms[0])


def over_lanes(
    function: Callable[[Any, Any, jax.Array], tuple[Any, Any]], shared: Any, batch: Any, lanes: int, mesh: Mesh
) -> tuple[Any, Any]:
    """Run `function(shared, lane's rows, lane's number) -> (terms, rows)` on each lane alone.

    Returns the `terms` added in a fixed tree, and the `rows` joined in lane order. A device holds
    consecutive lanes, so its own sum is a subtree of that tree.
    """
    local = lanes // mesh.size

    def on_device(shared: Any, batch: Any) -> tuple[Any, Any]:
        numbers = jax.lax.axis_index(AXIS) * local + jnp.arange(local, dtype=jnp.int32)
        cut = jax.tree.map(lambda x: x.reshape(local, len(x) // local, *x.shape[1:]), batch)

        def lane(inputs: Any) -> tuple[Any, Any]:
            # XLA inlines a loop of one turn. The barriers keep it from then fusing across the lane's edge.
            arguments = jax.lax.optimization_barrier((shared, *inputs))
            return jax.lax.optimization_barrier(function(*arguments))

        terms, rows = jax.lax.map(lane, (cut, numbers))
        terms = jax.tree.map(tree_sum, terms)
        rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows)
        if mesh.size > 1:
            terms = jax.tree.map(lambda x: tree_sum(jax.lax.all_gather(x, AXIS)), terms)
            rows = jax.tree.map(lambda x: jax.lax.all_gather(x, AXIS, tiled=True), rows)
        return terms, rows

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    return jax.shard_map(on_device, mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=False)(
        shared, batch
    )
