"""FinalMLP (Mao et al., 2023, arXiv:2304.00902)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Unpack

import equinox as eqx
import jax
import jax.numpy as jnp

from .._nn.layers import MLP, Dense, branch_key
from .._nn.types import Array, Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, Side, concat_features


class Gate(eqx.Module):
    """Factors from 0 to 2 for a stream's inputs: from a side of the batch, or without one from a learned vector."""

    mlp: MLP
    context: jax.Array | None
    side: Side = eqx.field(static=True)

    def __init__(self, spec: FieldSpec, side: Side, hidden: Sequence[int], key: jax.Array) -> None:
        self.side = side
        width = side._width(spec)
        self.context = None if width else jnp.ones((1, spec.dim), jnp.float32)
        self.mlp = MLP(width or spec.dim, hidden, spec.width, key=key)

    def __call__(self, vectors: jax.Array, numbers: Array) -> jax.Array:
        return 2 * jax.nn.sigmoid(self.mlp(self.side._pick(vectors, numbers) if self.context is None else self.context))


class FinalMLP(Body):
    """Two gated `MLP`s, of `hidden` and `second_hidden`, both with `options`, fused by `heads` bilinear forms.

    The first's gate looks at the `user`, and the second's at the `item`, through `gate_hidden`. It maps a batch of
    `spec` to logits `(n,)`.
    """

    gates: tuple[Gate, Gate]
    streams: tuple[MLP, MLP]
    head: Dense
    bilinear: jax.Array  # (heads, first's share, second's share), for each output if there are several

    def __init__(
        self,
        spec: FieldSpec,
        *,
        key: jax.Array,
        user: Side | None = None,
        item: Side | None = None,
        hidden: Sequence[int] = (256, 128),
        second_hidden: Sequence[int] = (128,),
        gate_hidden: Sequence[int] = (128,),
        heads: int = 4,
        **options: Unpack[DeepOptions],
    ) -> None:
        keys = iter(jax.random.split(key, 7))
        self.fields = Fields(spec, key=next(keys), linear=False)
        first, second = (Gate(spec, side or Side(), gate_hidden, next(keys)) for side in (user, item))
        one, other = (MLP(spec.width, widths, None, key=next(keys), **options) for widths in (hidden, second_hidden))
        if one.outputs % heads or other.outputs % heads:
            raise ValueError(
                f"heads = {heads} must divide both streams' last widths, {one.outputs} and {other.outputs}."
            )
        self.gates = (first, second)
        self.streams = (one, other)
        self.head = Dense(one.outputs + other.outputs, self.fields.head.width, key=next(keys))
        shape = (heads, one.outputs // heads, other.outputs // heads)
        drawn = jax.random.normal(next(keys), (*self.fields.head.shape, *shape), jnp.float32)
        self.bilinear = drawn * (2 / math.prod(shape)) ** 0.5

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        vectors = self.fields.vectors(batch)
        numbers = batch["numbers"]
        x = concat_features(vectors, numbers)
        one, other = (self.streams[i](x * self.gates[i](vectors, numbers), key=branch_key(key, i)) for i in range(2))

        def fuse(forms: jax.Array) -> jax.Array:
            return ((one @ jax.scipy.linalg.block_diag(*forms)) * other).sum(axis=1)

        fused = jax.vmap(fuse, out_axes=1)(self.bilinear) if self.fields.head.shape else fuse(self.bilinear)
        return self.fields.head.shaped(self.head(jnp.concatenate([one, other], axis=1))) + fused
