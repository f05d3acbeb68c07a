"""Keep an average of the weights over the steps, which predicts better than the weights of any one step.

After `T` steps, the weights of step `t` have the share `(t^POWER - (t - 1)^POWER) / T^POWER`. So the average lags about
a ninth of the training behind, however long that is. It equals the weights minus the sum of all updates, each times
`((t - 1) / T)^POWER`. A step adds nothing to that sum for a table row that it doesn't update, so the average is exact
for sparse tables too.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._nn.types import PyTree
from .._state.state import TrainState
from .optimizers import Clipping, clipped

POWER = 8


class Averaging(NamedTuple):
    """The state of an optimizer that averages. The average is the weights minus `lead / total`.

    `row_rates` multiplies the updates of each row of weights. A warm start raises it for new ids, which have more to
    learn.
    """

    inner: PyTree
    lead: PyTree
    total: jax.Array
    steps: jax.Array
    row_rates: PyTree


def averaging(inner: optax.GradientTransformation, typical_steps: float) -> optax.GradientTransformation:
    """Make an optimizer keep the average. Steps count in units of `typical_steps`, so that their powers fit float32."""
    if isinstance(inner.update, Clipping):  # The step recognizes clipping only if it is outermost.
        return clipped(averaging(inner.update.inner, typical_steps), inner.update.norm)

    def init(params: PyTree) -> Averaging:
        lead = jax.tree.map(jnp.zeros_like, params)
        row_rates = jax.tree.map(lambda x: jnp.ones((*x.shape[:-1], 1) if x.ndim else (), x.dtype), params)
        return Averaging(inner.init(params), lead, jnp.float32(0), jnp.int32(0), row_rates)

    def update(gradients: PyTree, state: Averaging, params: PyTree = None) -> tuple[PyTree, Averaging]:
        updates, inner_state = inner.update(gradients, state.inner, params)
        updates = jax.tree.map(jnp.multiply, updates, state.row_rates)
        lead = jax.tree.map(lambda old, new: old + state.total * new, state.lead, updates)
        steps = optax.safe_increment(state.steps)
        total = (steps.astype(jnp.float32) * (1 / typical_steps)) ** POWER
        return updates, Averaging(inner_state, lead, total, steps, state.row_rates)

    return optax.GradientTransformation(init, update)


def averaged_params(state: TrainState) -> PyTree:
    """Return the average of the weights or, if the optimizer keeps none, the weights themselves."""
    optimizer = state.optimizer
    if not isinstance(optimizer, Averaging) or not float(optimizer.total):
        return state.params
    factor = -1 / float(optimizer.total)

    def average(lead: jax.Array | None, weights: jax.Array) -> jax.Array:
        if lead is None:  # The weights are frozen.
            return weights
        # The product and the sum are separate programs, so they round alike however the arrays are sharded.
        return jax.device_put(weights + lead * factor, weights.sharding)

    return jax.tree.map(average, optimizer.lead, state.params, is_leaf=lambda lead: lead is None)


def restarted_from_average(state: TrainState) -> TrainState:
    """Return the state whose weights are the average, and whose own average begins anew."""
    optimizer = state.optimizer
    if not isinstance(optimizer, Averaging):
        return state
    sums = optimizer.lead, optimizer.total, optimizer.steps
    lead, total, steps = jax.tree.map(lambda x: jnp.zeros_like(x, device=x.sharding), sums)
    return TrainState(averaged_params(state), optimizer._replace(lead=lead, total=total, steps=steps), state.step)
