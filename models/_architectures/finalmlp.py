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
    """Computes a factor from 0 to 2 for each input of a stream, from `side` or, if that is empty, a learned vector."""

    mlp: MLP
    context: jax.Array | None
    side: Side = eqx.field(static=True)

    def __init__(self, spec: FieldSpec, side: Side, hidden: Sequence[int], key: jax.Array) -> None:
        self.side = side
        width = side._width(spec)
        self.context = None if width else jnp.ones((1, spec.dim), jnp.float32)
        self.mlp = MLP(width or spec.dim, hidden, spec.width, key=key)

    def __call__(self, vectors: jax.Array, numbers: Array) -> jax.Array:
        inputs = self.side._select(vectors, numbers) if self.context is None else self.context
        return 2 * jax.nn.sigmoid(self.mlp(inputs))


class FinalMLP(Body):
    """Two gated `MLP` streams, fused by bilinear forms. It maps a batch to logits `(n,)`.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        user: The inputs of the first stream's gate. Without them, the gate reads a learned vector.
        item: The inputs of the second stream's gate, with the same default.
        hidden: The widths of the first stream's layers.
        second_hidden: The widths of the second stream's layers.
        gate_hidden: The widths of each gate's hidden layers.
        heads: The number of bilinear forms.
        **options: `dropout` and `batch_norm` for both streams, as for `MLP`.

    Raises:
        ValueError: If `heads` doesn't divide the last width of both streams, or a side doesn't fit the spec.

    Examples:
        >>> model = models.FinalMLP(models.FieldSpec(rows=5, ids=2), user=models.Side([0]), key=jax.random.key(0))
        >>> model({"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))}).shape
        (1,)
    """

    gates: tuple[Gate, Gate]
    streams: tuple[MLP, MLP]
    head: Dense
    bilinear: jax.Array  # (heads, first width / heads, second width / heads), after an axis of outputs if any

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
        user_gate, item_gate = (Gate(spec, side or Side(), gate_hidden, next(keys)) for side in (user, item))
        first = MLP(spec.width, hidden, None, key=next(keys), **options)
        second = MLP(spec.width, second_hidden, None, key=next(keys), **options)
        if first.outputs % heads or second.outputs % heads:
            raise ValueError(
                f"heads = {heads} must divide both streams' last widths, {first.outputs} and {second.outputs}."
            )
        self.gates = (user_gate, item_gate)
        self.streams = (first, second)
        self.head = Dense(first.outputs + second.outputs, self.fields.head.width, key=next(keys))
        shape = (heads, first.outputs // heads, second.outputs // heads)
        noise = jax.random.normal(next(keys), (*self.fields.head.shape, *shape), jnp.float32)
        self.bilinear = noise * (2 / math.prod(shape)) ** 0.5

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        vectors = self.fields.vectors(batch)
        numbers = batch["numbers"]
        x = concat_features(vectors, numbers)
        first = self.streams[0](x * self.gates[0](vectors, numbers), key=branch_key(key, 0))
        second = self.streams[1](x * self.gates[1](vectors, numbers), key=branch_key(key, 1))

        def fuse(forms: jax.Array) -> jax.Array:
            return ((first @ jax.scipy.linalg.block_diag(*forms)) * second).sum(axis=1)

        fused = jax.vmap(fuse, out_axes=1)(self.bilinear) if self.fields.head.shape else fuse(self.bilinear)
        return self.fields.head.shaped(self.head(jnp.concatenate([first, second], axis=1))) + fused
