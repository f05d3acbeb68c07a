"""FTRL and Adagrad dual averaging, as TensorFlow's kernels compute them.

Both recompute each weight from their accumulators at every step, and their L1 term makes weights exactly zero. The
docstring of `optimizer` has their equations.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._nn.types import PyTree


class FtrlState(NamedTuple):
    linear: PyTree
    squares: PyTree


class DualAveragingState(NamedTuple):
    sums: PyTree
    squares: PyTree
    steps: jax.Array


def ftrl(
    learning_rate: float | jax.Array,
    l1: float = 0.0,
    l2: float = 0.0,
    l2_shrinkage: float = 0.0,
    beta: float = 0.0,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
) -> optax.GradientTransformation:
    """Build FTRL-Proximal (McMahan et al., 2013)."""
    if min(l1, l2, l2_shrinkage, beta, initial_accumulator_value, -learning_rate_power) < 0:
        raise ValueError("ftrl's learning_rate_power must be at most 0, and its other options at least 0.")

    def init(params: PyTree) -> FtrlState:
        return FtrlState(_filled(params, 0), _filled(params, initial_accumulator_value))

    def power(n: jax.Array) -> jax.Array:
        return jnp.sqrt(n) if learning_rate_power == -0.5 else n**-learning_rate_power

    def update_leaf(g: jax.Array, w: jax.Array, z: jax.Array, n: jax.Array) -> tuple[jax.Array, ...]:
        squares = n + g * g
        linear = z + g + 2 * l2_shrinkage * w - (power(squares) - power(n)) / learning_rate * w
        weight = _ratio(-_shrink(linear, l1), (power(squares) + beta) / learning_rate + 2 * l2)
        has_rate = learning_rate > 0  # a warm-up may start at a rate of zero
        return jnp.where(has_rate, weight - w, 0), jnp.where(has_rate, linear, z), jnp.where(has_rate, squares, n)

    def update(gradients: PyTree, state: FtrlState, params: PyTree) -> tuple[PyTree, FtrlState]:
        updates, *slots = _map_to_three(update_leaf, gradients, params, *state)
        return updates, FtrlState(*slots)

    return optax.GradientTransformation(init, update)


def adagrad_da(
    learning_rate: float | jax.Array, l1: float = 0.0, l2: float = 0.0, initial_accumulator_value: float = 0.1
) -> optax.GradientTransformation:
    """Build Adagrad dual averaging (Duchi et al., 2011)."""
    if min(l1, l2, initial_accumulator_value) < 0:
        raise ValueError("adagrad_da's options must be at least 0.")

    def init(params: PyTree) -> DualAveragingState:
        return DualAveragingState(_filled(params, 0), _filled(params, initial_accumulator_value), jnp.int32(0))

    def update(gradients: PyTree, state: DualAveragingState, params: PyTree) -> tuple[PyTree, DualAveragingState]:
        steps = optax.safe_increment(state.steps)

        def update_leaf(g: jax.Array, w: jax.Array, s: jax.Array, n: jax.Array) -> tuple[jax.Array, ...]:
            sums = s + g
            squares = n + g * g
            t = steps.astype(g.dtype)
            weight = _ratio(-learning_rate * _shrink(sums, l1 * t), l2 * t * learning_rate + jnp.sqrt(squares))
            return weight - w, sums, squares

        updates, sums, squares = _map_to_three(update_leaf, gradients, params, state.sums, state.squares)
        return updates, DualAveragingState(sums, squares, steps)

    return optax.GradientTransformation(init, update)


def _shrink(x: jax.Array, amount: float | jax.Array) -> jax.Array:
    """Apply soft thresholding: move `x` towards zero by `amount`, and stop at zero."""
    return x - jnp.clip(x, -amount, amount)


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    return a / jnp.where(b == 0, 1, b)


def _filled(params: PyTree, value: float) -> PyTree:
    return jax.tree.map(lambda x: jnp.full_like(x, value), params)


def _map_to_three(function: Callable[..., tuple[jax.Array, ...]], *trees: PyTree) -> list[PyTree]:
    """Map a function with three results over the leaves of `trees`, and return three trees."""
    structure = jax.tree.structure(trees[0])
    results = [function(*leaves) for leaves in zip(*map(jax.tree.leaves, trees), strict=True)]
    return [jax.tree.unflatten(structure, [result[index] for result in results]) for index in range(3)]
