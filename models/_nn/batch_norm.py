"""Batch normalization, which normalizes each lane by that lane's own statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from .names import nodes_of, replace_nodes
from .types import Model, Tree

MOMENTUM = 0.1
EPSILON = 1e-5


class BatchStats(NamedTuple):
    """The statistics of one lane's inputs, in a form that can be summed over lanes."""

    rows: jax.Array
    total: jax.Array
    degrees_of_freedom: jax.Array
    squares: jax.Array  # the sum of squared deviations from the lane's own mean


class Averages(eqx.Module):
    """The running statistics. They are stored with the weights, but no optimizer updates them."""

    mean: jax.Array
    variance: jax.Array

    def moments(self, x: jax.Array, training: bool) -> tuple[jax.Array, jax.Array]:
        return (x.mean(axis=0), x.var(axis=0)) if training else (self.mean, self.variance)

    def updated(self, stats: BatchStats, step: jax.Array) -> Averages:
        # The first steps are weighted equally, so that the initial values have no effect.
        rate = jnp.where(stats.degrees_of_freedom > 0, jnp.maximum(MOMENTUM, 1 / (step.astype(jnp.float32) + 1)), 0)
        mean = stats.total / jnp.maximum(stats.rows, 1)
        variance = stats.squares / jnp.maximum(stats.degrees_of_freedom, 1)
        return Averages(self.mean + rate * (mean - self.mean), self.variance + rate * (variance - self.variance))


@dataclass(eq=False)
class MaskedStatistics:
    """Replaces `Averages` inside the step, to leave out padded rows and to record the statistics of the others."""

    averages: Averages
    valid: jax.Array
    frozen: bool
    stats: list[BatchStats] = field(default_factory=list)

    def moments(self, x: jax.Array, training: bool) -> tuple[jax.Array, jax.Array]:
        if self.frozen or not training:
            return self.averages.mean, self.averages.variance
        valid = self.valid[:, None]
        rows = self.valid.sum(dtype=x.dtype)
        total = jnp.where(valid, x, 0).sum(axis=0)
        mean = total / jnp.maximum(rows, 1)
        squares = jnp.square(jnp.where(valid, x - mean, 0)).sum(axis=0)
        self.stats.append(BatchStats(rows, total, jnp.maximum(rows - 1, 0), squares))
        return mean, squares / jnp.maximum(rows, 1)

    def sums(self) -> BatchStats | None:
        return jax.tree.map(lambda *terms: sum(terms), *self.stats) if self.stats else None


class BatchNorm(eqx.Module):
    scale: jax.Array
    shift: jax.Array
    averages: Averages

    def __init__(self, width: int) -> None:
        self.scale = jnp.ones(width, jnp.float32)
        self.shift = jnp.zeros(width, jnp.float32)
        self.averages = Averages(jnp.zeros(width, jnp.float32), jnp.ones(width, jnp.float32))

    def __call__(self, x: jax.Array, *, training: bool) -> jax.Array:
        mean, variance = self.averages.moments(x, training)
        return (x - mean) * (self.scale * jax.lax.rsqrt(variance + EPSILON)) + self.shift


def is_averages(node: object) -> bool:
    return isinstance(node, Averages)


def update_averages(model: Tree, stats: Sequence[BatchStats | None], step: jax.Array) -> Tree:
    """Move each layer's running statistics towards its entry in `stats`, which is None if the layer is frozen."""
    averages = zip(nodes_of(model, is_averages), stats, strict=True)
    updated = [node if sums is None else node.updated(sums, step) for node, sums in averages]
    return replace_nodes(model, is_averages, updated)


def has_batch_norm(model: Model) -> bool:
    return bool(nodes_of(model, is_averages))
