"""Sum over a batch in an order that doesn't depend on the number of devices."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._nn.types import PyTree


def tree_sum(stacked: jax.Array) -> jax.Array:
    """Reduce `(2^k, ...)` to `(1, ...)` by pairwise summation: neighbours first, and then their sums."""
    terms = jnp.split(stacked, len(stacked))
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


def map_lanes(
    function: Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]],
    shared: PyTree,
    batch: PyTree,
    lane_indices: jax.Array,
    gather: Callable[[PyTree], PyTree],
) -> tuple[PyTree, PyTree]:
    """Run `function(shared, gather(lane_batch), lane_index)` separately on each lane of a device.

    `function` returns two trees. The first is summed over the lanes by `tree_sum`, and the second is concatenated. A
    device holds consecutive lanes, so its sum is a subtree of the sum over all lanes. `gather` must do no arithmetic
    that rounds.
    """

    def run_lane(lane: tuple[PyTree, jax.Array]) -> PyTree:
        lane_batch, index = lane
        return call_isolated(function, (shared, gather(lane_batch), index), always=index >= 0)

    lanes = len(lane_indices)
    by_lane = jax.tree.map(lambda x: x.reshape(lanes, len(x) // lanes, *x.shape[1:]), batch)
    to_sum, to_concatenate = jax.lax.map(run_lane, (by_lane, lane_indices))
    return jax.tree.map(tree_sum, to_sum), jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), to_concatenate)


def call_isolated(function: Callable[..., PyTree], arguments: tuple[PyTree, ...], always: jax.Array) -> PyTree:
    """Call `function(*arguments)` so that XLA compiles it the same way whatever code surrounds it.

    XLA's fusions decide which products are rounded before they are added, and they depend on shapes that change with
    the number of devices. On a CPU, XLA drops optimization barriers before it fuses, but it never fuses across a
    branch. So the call goes inside a branch on `always`, which must be true without the compiler knowing that.
    """
    traced = jax.jit(function)
    barrier = jax.lax.optimization_barrier
    shapes = traced.eval_shape(*arguments)

    def never_taken(*_: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, shapes)

    return jax.lax.platform_dependent(
        *arguments,
        cpu=lambda *given: jax.lax.cond(always, traced, never_taken, *given),
        default=lambda *given: barrier(traced(*barrier(given))),
    )
