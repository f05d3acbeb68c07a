"""Embed numbers by piecewise-linear encoding (Gorishniy et al., 2022, arXiv:2203.05556)."""

from __future__ import annotations

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .layers import matmul


class PiecewiseLinear(eqx.Module):
    """Embeds positions `(n, columns)` as `(n, columns, dim)`. A position is from 0 to 1, or negative if missing.

    Each column's range is cut into `pieces` equal pieces, each with a vector. The embedding is the sum of those
    vectors, each weighted by how far the position has passed through its piece. The weights are centred, so that an
    average number contributes as little as an unknown category does.
    """

    weight: jax.Array  # (columns, max(pieces) + 1, dim); a column's last vector is for a missing number
    pieces: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, pieces: Sequence[int], dim: int, scale: float, *, key: jax.Array) -> None:
        self.pieces = tuple(pieces)
        self.weight = scale * jax.random.normal(key, (len(pieces), max(pieces) + 1, dim), jnp.float32)

    def __call__(self, positions: jax.Array) -> jax.Array:
        pieces = np.array(self.pieces, np.float32)[:, None, None]
        starts = np.arange(max(self.pieces) + 1, dtype=np.float32)
        means = np.maximum(1 - (starts + 0.5) / pieces, 0)
        positions = positions.T[..., None]
        # Neighbouring pieces get similar updates, so without the last factor a column with more would learn faster.
        weights = (jnp.clip(positions * pieces - starts, 0, 1) - means) * np.sqrt(4 / pieces)
        weights = jnp.where(positions < 0, (starts == starts[-1]).astype(np.float32), weights)
        return matmul(weights, self.weight).swapaxes(0, 1)
