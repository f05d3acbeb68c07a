"""TabM, an ensemble of MLPs that share most of their weights (Gorishniy et al., 2024, arXiv:2410.24210)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._nn.layers import apply_dropout, branch_key, check_dropout, matmul
from .._nn.types import Batch
from .body import Body
from .fields import Fields, FieldSpec, Side

HEAD_SCALE = 0.3  # Small heads make the first predictions nearly constant.


class SharedLayer(eqx.Module):
    """A linear layer from `(members, n, inputs)`. The members share `weight`, but not the scales and biases."""

    weight: jax.Array
    scale: jax.Array
    bias: jax.Array

    def __init__(self, members: int, inputs: int, outputs: int, *, key: jax.Array) -> None:
        weight_key, bias_key = jax.random.split(key)
        self.weight = _uniform(weight_key, (inputs, outputs), inputs)
        self.scale = jnp.zeros((members, 1, outputs), jnp.float32)
        self.bias = _uniform(bias_key, (members, 1, outputs), inputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        product = matmul(jax.lax.collapse(x, 0, 2), self.weight).reshape(*x.shape[:2], self.weight.shape[1])
        return product * (1 + self.scale) + self.bias


class TabM(Body):
    """Several MLPs in one model. It maps a batch to the mean of their logits, `(n,)` or `(n, outputs)`.

    The members share the embeddings and the hidden layers' matrices. Each scales the inputs and the hidden units in its
    own way, and has its own head. Train it with `mean_over_members`. The stored scales are differences from the initial
    ones, so weight decay keeps the members different.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        members: The number of MLPs. The cost of a row grows in proportion.
        hidden: The widths of the hidden layers.
        dropout: The fraction of hidden units that are dropped in training.
        inputs: The fields and numbers to read. By default that is all of them.

    Raises:
        ValueError: If there is no member, no hidden layer or no input, or if `dropout` isn't at least 0 and below 1.

    Examples:
        >>> model = models.TabM(models.FieldSpec(rows=5, ids=2), members=4, hidden=[8], key=jax.random.key(0))
        >>> batch = {"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))}
        >>> model(batch).shape, model.members(batch).shape
        ((1,), (4, 1))
    """

    input_scale: jax.Array
    layers: tuple[SharedLayer, ...]
    head_weight: jax.Array
    head_bias: jax.Array
    inputs: Side = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        spec: FieldSpec,
        *,
        key: jax.Array,
        members: int = 8,
        hidden: Sequence[int] = (192, 192),
        dropout: float = 0.0,
        inputs: Side | None = None,
    ) -> None:
        self.inputs = Side(range(spec.fields), range(spec.numbers)) if inputs is None else inputs
        widths = [self.inputs._width(spec), *hidden]
        if members < 1 or not hidden or not widths[0]:
            raise ValueError("TabM needs a member, a layer in hidden, and an input.")
        check_dropout(dropout)
        self.dropout = dropout
        keys = iter(jax.random.split(key, 2 + len(hidden)))
        self.fields = Fields(spec, key=next(keys), linear=False)
        self.input_scale = jnp.zeros((members, 1, widths[0]), jnp.float32)
        self.layers = tuple(SharedLayer(members, a, b, key=next(keys)) for a, b in pairwise(widths))
        outputs = self.fields.head.width
        self.head_weight = HEAD_SCALE * _uniform(next(keys), (members, widths[-1], outputs), widths[-1])
        self.head_bias = jnp.zeros((members, 1, outputs), jnp.float32)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        return self.members(batch, key=key).mean(axis=0)

    def members(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        """Run each member on a batch.

        Args:
            batch: The arrays that the model's `FieldSpec` describes.
            key: A random key, which turns dropout on.

        Returns:
            The members' outputs, `(members, n)`, or `(members, n, spec.outputs)` if the spec has `outputs`.
        """
        x = self.inputs._select(self.fields.vectors(batch), batch["numbers"])
        x = x * (self._initial_input_scale() + self.input_scale)
        for index, layer in enumerate(self.layers):
            x = apply_dropout(jax.nn.relu(layer(x)), self.dropout, branch_key(key, index))
        return self.fields.head.shaped(matmul(x, self.head_weight) + self.head_bias)

    def _initial_input_scale(self) -> np.ndarray:
        """Return a nearly normal factor for each member and each field or number, as `(members, 1, width)`."""
        widths = [self.fields.spec.dim] * len(self.inputs.fields) + [1] * len(self.inputs.numbers)
        # Stored weights depend on these numbers, and NumPy keeps the stream of `RandomState` the same in all versions.
        first, second, third = np.random.RandomState(0).random_sample((3, len(self.input_scale), 1, len(widths)))
        return np.repeat(2 * (first + second + third) - 3, widths, axis=2).astype(np.float32)


def _uniform(key: jax.Array, shape: tuple[int, ...], inputs: int) -> jax.Array:
    return jax.random.uniform(key, shape, jnp.float32, -1, 1) * inputs**-0.5
