"""Self-attentive sequential recommendation (Kang and McAuley, 2018, arXiv:1808.09781)."""

from __future__ import annotations

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp

from .._nn.attention import CausalBlock, LayerNorm
from .._nn.layers import apply_dropout, branch_key, matmul
from .._nn.sampled import sampled_softmax
from .._nn.types import Batch
from .body import Body
from .fields import Fields, FieldSpec


class SASRec(Body):
    """Scores an item by causal self-attention over the user's history. It maps a batch to scores `(n,)`.

    A score is the dot product of the state after the last item of the history and the item's embedding. The model
    differs from the paper's in two ways. A learned vector starts each history, so that an empty one has a state. And
    attention has a bias for each distance in place of position embeddings, so that several short histories can share a
    row in training.

    Args:
        spec: The layout of the batches: one column of `ids` for the item, and one bag for the history.
        key: The random key for the initial weights.
        blocks: The number of transformer blocks.
        heads: The number of attention heads.
        dropout: The dropout rate in training.

    Raises:
        ValueError: If the spec has other inputs, `outputs` or a separate table for the bag, or if `heads` doesn't
            divide its `dim`.

    Examples:
        >>> spec = models.FieldSpec(rows=9, ids=1, bags=[models.Bag("history")])
        >>> batch = {"ids": np.array([[3]]), "history": np.array([[5, 4, 0]])}
        >>> models.SASRec(spec, key=jax.random.key(0))(batch).shape
        (1,)
    """

    opening: jax.Array
    blocks: tuple[CausalBlock, ...]
    norm: LayerNorm
    dropout: float = eqx.field(static=True)

    def __init__(
        self, spec: FieldSpec, *, key: jax.Array, blocks: int = 1, heads: int = 1, dropout: float = 0.0
    ) -> None:
        if (spec.ids, len(spec.bags), spec.numbers, spec.outputs) != (1, 1, 0, None) or spec.bags[0].table:
            raise ValueError("SASRec takes one column of ids and one bag in the same table, and gives one score.")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
        if heads < 1 or spec.dim % heads:
            raise ValueError(f"heads = {heads} must divide the embeddings' width, {spec.dim}.")
        fields_key, opening_key, *block_keys = jax.random.split(key, 2 + blocks)
        self.fields = Fields(spec, key=fields_key, linear=False)
        self.opening = spec.scale * jax.random.normal(opening_key, (spec.dim,), jnp.float32)
        self.blocks = tuple(CausalBlock(spec.dim, heads, dropout, key=block_key) for block_key in block_keys)
        self.norm = LayerNorm(spec.dim)
        self.dropout = dropout

    def towers(self, batch: Batch, *, key: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """Compute the user and item vectors whose dot product is the score.

        Args:
            batch: The arrays that the spec describes.
            key: A random key in training, and otherwise None.

        Returns:
            The users' vectors and the items' vectors, each `(n, dim)`.
        """
        assert self.fields.embedding is not None
        history = batch[self.fields.spec.bags[0].name]
        # A position's state covers the items before it, so the state after a full history needs one more position.
        vectors = jnp.pad(self.fields.embedding(history), [(0, 0), (0, 1), (0, 0)])
        states = self._states(vectors, jnp.zeros(vectors.shape[:2], jnp.int32), key)
        is_next = jnp.arange(vectors.shape[1]) == (history != 0).sum(axis=1, keepdims=True)
        users = jnp.where(is_next[..., None], states, 0).sum(axis=1)
        return users, self.fields.embedding(batch["ids"])[:, 0]

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        user, item = self.towers(batch, key=key)
        return (user * item).sum(axis=1)

    def _states(self, vectors: jax.Array, sequences: jax.Array, key: jax.Array | None) -> jax.Array:
        """Compute each position's state, `(n, length, dim)`, from the earlier items with its id in `sequences`."""
        is_start = sequences != jnp.pad(sequences[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
        x = jnp.where(is_start[..., None], self.opening, jnp.roll(vectors, 1, axis=1))
        x = apply_dropout(x * self.fields.spec.dim**0.5, self.dropout, branch_key(key, 0))
        for index, block in enumerate(self.blocks, 1):
            x = block(x, sequences, key=branch_key(key, index))
        return self.norm(x)


def all_positions_loss(model: SASRec, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Compute the sampled softmax loss of predicting each item from the earlier ones, averaged over a row's positions.

    In each row, the bag holds the items and then the row's share of the lane's negatives. `_sequences` says which
    history each item belongs to, and `_expected` has the negatives' expected counts. With `_basket_starts`, an item is
    predicted only from the items before the start of its basket, so that simultaneous events don't see each other.
    """
    assert model.fields.embedding is not None
    ids = batch[model.fields.spec.bags[0].name]
    vectors = model.fields.embedding(ids)
    length = batch["_sequences"].shape[1]
    states = model._states(vectors[:, :length], batch["_sequences"], key)
    if "_basket_starts" in batch:  # This is a one-hot product and not a gather, whose gradient would be a scatter.
        states = matmul(jax.nn.one_hot(batch["_basket_starts"], length, dtype=states.dtype), states)
    users, targets, negatives = (jax.lax.collapse(x, 0, 2) for x in (states, vectors[:, :length], vectors[:, length:]))
    are_equal = ids[:, :length].reshape(-1, 1) == ids[:, length:].ravel()
    losses = sampled_softmax(users, targets, negatives, are_equal, batch["_expected"].ravel())
    return jnp.where(ids[:, :length] != 0, losses.reshape(-1, length), 0).mean(axis=1)
