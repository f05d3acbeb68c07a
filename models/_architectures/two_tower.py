"""Two towers, for retrieval (Yi et al., 2019, doi:10.1145/3298689.3346996)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import equinox as eqx
import jax
import jax.numpy as jnp

from .._nn.layers import MLP, branch_key
from .._nn.types import Batch
from .body import Body, DeepOptions
from .fields import Fields, FieldSpec, Side


class TwoTower(Body):
    """A retrieval model with one `MLP` for the item's inputs, and one for all other inputs, the user's.

    It maps a batch to scores `(n,)`: the cosine of the two towers' vectors, divided by `temperature`. Train it with
    `in_batch_loss`.

    Args:
        spec: The layout of the batches.
        key: The random key for the initial weights.
        item: The inputs that describe the item.
        hidden: The widths of each tower's hidden layers.
        temperature: The divisor of the cosine.
        **options: `dropout` and `batch_norm` for both towers, as for `MLP`.

    Raises:
        ValueError: If the spec has `outputs`, if `item` doesn't fit the spec or leaves a tower without inputs, or if a
            bag attends to a candidate in the other tower.

    Examples:
        >>> model = models.TwoTower(models.FieldSpec(rows=5, ids=2), item=models.Side([1]), key=jax.random.key(0))
        >>> users, items = model.towers({"ids": np.array([[1, 4]]), "numbers": np.zeros((1, 0))})
        >>> users.shape, items.shape
        ((1, 16), (1, 16))
    """

    user: MLP
    item: MLP
    sides: tuple[Side, Side] = eqx.field(static=True)
    temperature: float = eqx.field(static=True)

    def __init__(
        self,
        spec: FieldSpec,
        *,
        key: jax.Array,
        item: Side,
        hidden: Sequence[int] = (256, 128),
        temperature: float = 0.1,
        **options: Unpack[DeepOptions],
    ) -> None:
        if spec.outputs is not None:
            raise ValueError("two towers give one score for each row. Leave the spec's outputs out.")
        user = Side(
            [i for i in range(spec.fields) if i not in item.fields],
            [i for i in range(spec.numbers) if i not in item.numbers],
        )
        if not item._width(spec) or not user._width(spec):
            raise ValueError("each tower needs an input: name some, but not all, as the item's.")
        for index, bag in enumerate(spec.bags, spec.ids):
            if bag.combiner == "attention" and (index in item.fields) != (bag.candidate in item.fields):
                raise ValueError("a history can't attend to a candidate in the other tower. Use another combiner.")
        fields_key, user_key, item_key = jax.random.split(key, 3)
        self.fields = Fields(spec, key=fields_key, linear=False)
        self.sides = (user, item)
        self.user = MLP(user._width(spec), hidden, spec.dim, key=user_key, **options)
        self.item = MLP(item._width(spec), hidden, spec.dim, key=item_key, **options)
        self.temperature = temperature

    def towers(self, batch: Batch, *, key: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """Compute the user and item vectors whose dot product is the score.

        Args:
            batch: The arrays that the spec describes.
            key: A random key in training, and otherwise None.

        Returns:
            The users' vectors and the items' vectors, each `(n, dim)`.
        """
        vectors = self.fields.vectors(batch)
        user, item = (
            tower(self.sides[i]._select(vectors, batch["numbers"]), key=branch_key(key, i))
            for i, tower in enumerate((self.user, self.item))
        )
        return _normalize(user) / self.temperature, _normalize(item)

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        user, item = self.towers(batch, key=key)
        return (user * item).sum(axis=1)


def _normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=1, keepdims=True) + 1e-12)
