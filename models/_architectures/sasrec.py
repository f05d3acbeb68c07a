"""Self-attentive sequential recommendation (Kang and McAuley, 2018, arXiv:1808.09781)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._nn.attention import CausalBlock, LayerNorm
from .._nn.decayed import DecayedSums
from .._nn.layers import apply_dropout, branch_key, matmul
from .._nn.sampled import sampled_softmax, with_negatives_rows
from .._nn.types import Batch
from .body import Body
from .fields import Fields, FieldSpec, Side

SUMS_BRANCH = 1 << 16  # folded into the key for the decayed sums; larger than any number of blocks


class SASRec(Body):
    """Scores an item by causal self-attention over the user's history. It maps a batch to scores `(n,)`.

    A score is the dot product of the state after the last item of the history and the item's embedding. The model
    differs from the paper's in two ways. A learned vector starts each history, so that an empty one has a state. And
    attention has a bias for each distance in place of position embeddings, so that several short histories can share a
    row in training.

    Any further inputs are side features. The vectors of the item's are added to its embedding, and those of the user's
    to the state.

    Args:
        spec: The layout of the batches. The first column of `ids` is the item, and the first bag is the history.
        key: The random key for the initial weights.
        item: The side features that describe the item. All others describe the user.
        blocks: The number of transformer blocks.
        heads: The number of attention heads.
        dropout: The dropout rate in training.
        decays: For each of these factors, from 0 to 1, the state gains a sum of the history's embeddings, in which an
            item counts that factor times as much as the next one.

    Raises:
        ValueError: If the spec lacks those two inputs, has `outputs` or a separate table for the history, or if `heads`
            doesn't divide its `dim`, or a decay is out of range.

    Examples:
        >>> spec = models.FieldSpec(rows=9, ids=1, bags=[models.Bag("history")])
        >>> batch = {"ids": np.array([[3]]), "history": np.array([[5, 4, 0]])}
        >>> models.SASRec(spec, key=jax.random.key(0))(batch).shape
        (1,)
    """

    opening: jax.Array
    blocks: tuple[CausalBlock, ...]
    norm: LayerNorm
    sums: DecayedSums | None
    item_numbers: jax.Array | None
    user_numbers: jax.Array | None
    sides: tuple[Side, Side] = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        spec: FieldSpec,
        *,
        key: jax.Array,
        item: Side | None = None,
        blocks: int = 1,
        heads: int = 1,
        dropout: float = 0.0,
        decays: Sequence[float] = (),
    ) -> None:
        if not (spec.ids and spec.bags) or spec.outputs is not None or spec.bags[0].table:
            raise ValueError("SASRec takes a column of ids and a bag in the same table, and gives one score.")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
        if blocks < 1:
            raise ValueError(f"blocks must be at least 1, not {blocks}.")
        if heads < 1 or spec.dim % heads:
            raise ValueError(f"heads = {heads} must divide the embeddings' width, {spec.dim}.")
        if not all(0 <= decay <= 1 for decay in decays):
            raise ValueError(f"decays must be from 0 to 1, not {list(decays)}.")
        fields_key, opening_key, *block_keys = jax.random.split(key, 2 + blocks)
        self.fields = Fields(spec, key=fields_key, linear=False)
        self.opening = spec.scale * jax.random.normal(opening_key, (spec.dim,), jnp.float32)
        self.blocks = tuple(CausalBlock(spec.dim, heads, dropout, key=block_key) for block_key in block_keys)
        self.norm = LayerNorm(spec.dim)
        self.sums = DecayedSums(spec.dim, decays, dropout) if decays else None
        self.dropout = dropout

        self.sides = _user_and_item_sides(spec, item or Side())
        self.user_numbers, self.item_numbers = (
            jnp.zeros((len(side.numbers), spec.dim), jnp.float32) if side.numbers else None for side in self.sides
        )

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
        is_next = jnp.arange(vectors.shape[1]) == (history != 0).sum(axis=1, keepdims=True)
        x = self._inputs_of_last_block(vectors, jnp.zeros(vectors.shape[:2], jnp.int32), key)
        users = self.norm(self.blocks[-1].at(x, is_next, key=branch_key(key, len(self.blocks))))
        if self.sums is not None:
            users += self.sums.at(vectors, is_next, branch_key(key, SUMS_BRANCH))
        of_users, of_items = self._side_vectors(batch)
        return users + of_users, self.fields.embedding(batch["ids"])[:, 0] + of_items

    def __call__(self, batch: Batch, *, key: jax.Array | None = None) -> jax.Array:
        user, item = self.towers(batch, key=key)
        return (user * item).sum(axis=1)

    def _side_vectors(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Sum the vectors of the user's side features, and those of the item's. Each sum is `(n, dim)`."""
        dim = self.fields.spec.dim
        sums = [jnp.zeros((batch["ids"].shape[0], dim), jnp.float32)] * 2
        if self.sides == (Side(), Side()):
            return sums[0], sums[1]
        vectors = self.fields.vectors(batch)
        for index, (side, weights) in enumerate(zip(self.sides, (self.user_numbers, self.item_numbers), strict=True)):
            if side.fields:
                selected = Side(side.fields)._select(vectors, batch["numbers"])
                sums[index] += selected.reshape(selected.shape[0], len(side.fields), dim).sum(axis=1)
            if weights is not None:
                numbers = Side(numbers=side.numbers)._select(vectors, batch["numbers"])
                sums[index] += matmul(numbers, weights) / len(side.numbers) ** 0.5
        return sums[0], sums[1]

    def _states(self, vectors: jax.Array, sequences: jax.Array, key: jax.Array | None) -> jax.Array:
        """Compute each position's state, `(n, length, dim)`, from the earlier items with its id in `sequences`."""
        x = self._inputs_of_last_block(vectors, sequences, key)
        states = self.norm(self.blocks[-1](x, sequences, key=branch_key(key, len(self.blocks))))
        if self.sums is not None:
            states += self.sums(vectors, sequences, branch_key(key, SUMS_BRANCH))
        return states

    def _inputs_of_last_block(self, vectors: jax.Array, sequences: jax.Array, key: jax.Array | None) -> jax.Array:
        """Shift the vectors by one position, so that `opening` starts each sequence, and apply the other blocks."""
        is_start = sequences != jnp.pad(sequences[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
        x = jnp.where(is_start[..., None], self.opening, jnp.roll(vectors, 1, axis=1))
        x = apply_dropout(x * self.fields.spec.dim**0.5, self.dropout, branch_key(key, 0))
        for index, block in enumerate(self.blocks[:-1], 1):
            x = block(x, sequences, key=branch_key(key, index))
        return x


def _user_and_item_sides(spec: FieldSpec, item: Side) -> tuple[Side, Side]:
    """Divide the side features, all inputs but the item's id and the history, between the user and the item."""
    item._width(spec)  # This checks that the side fits the spec.
    id_field, history_field = 0, spec.ids
    side_fields = [field for field in range(spec.fields) if field not in (id_field, history_field)]
    user = Side(
        [field for field in side_fields if field not in item.fields],
        [number for number in range(spec.numbers) if number not in item.numbers],
    )
    return user, Side([field for field in side_fields if field in item.fields], item.numbers)


def all_positions_loss(
    length: int,
    count: int,
    horizon: float,
    skips_seen: bool,
    model: SASRec,
    batch: Mapping[str, jax.Array],
    key: jax.Array | None,
) -> jax.Array:
    """Compute the sampled softmax loss of predicting each event's item from the earlier ones, weighted by `label`.

    With a `horizon` above 1, the target is a mixture of that item and the later ones of its history, whose shares decay
    so that their mean distance is `horizon`. With `skips_seen`, a history's earlier items are not among the negatives.

    A lane has a row for each event, in sequences of `length`, and then `count` rows that only supply the negatives. The
    batch's history is not read. It has these further entries:

    - `_item` has the items' ids, and `_expected` the negatives' expected counts.
    - `_sequences` says which history each event belongs to.
    - With `_basket_starts`, an event is predicted only from those before the start of its basket, so that simultaneous
      events don't see each other.
    - With `_hides_id`, those rows' items are known only by their side features, and with `_hides_history`, so are
      those rows' users.
    """
    assert model.fields.embedding is not None

    def by_sequence(array: jax.Array) -> jax.Array:
        return array[:-count].reshape(-1, length, *array.shape[1:])

    embedded = model.fields.embedding(batch["ids"])[:, 0]
    states = model._states(by_sequence(embedded), by_sequence(batch["_sequences"]), key)
    if "_basket_starts" in batch:  # This is a one-hot product and not a gather, whose gradient would be a scatter.
        states = matmul(jax.nn.one_hot(by_sequence(batch["_basket_starts"]), length, dtype=states.dtype), states)
    if "_hides_history" in batch:  # A sequence's first state is that of an empty history.
        states = jnp.where(by_sequence(batch["_hides_history"])[..., None], states[:, :1], states)
    if "_hides_id" in batch:
        embedded = jnp.where(batch["_hides_id"][:, None], 0, embedded)

    of_users, of_items = model._side_vectors(batch)
    users = jax.lax.collapse(states, 0, 2) + of_users[:-count]
    items = embedded + of_items
    are_equal = batch["_item"][:-count, None] == batch["_item"][-count:]
    if skips_seen:
        are_equal = _any_so_far(are_equal.reshape(-1, length, count), by_sequence(batch["_sequences"]))
    losses = sampled_softmax(users, items[:-count], items[-count:], are_equal, batch["_expected"][-count:])
    if horizon > 1:  # A later item's loss differs from the next one's only in its logit.
        later = _mean_ahead(by_sequence(items), by_sequence(batch["_sequences"]), by_sequence(batch["label"]), horizon)
        losses += (users * (items[:-count] - jax.lax.collapse(later, 0, 2))).sum(axis=1)
    return with_negatives_rows(losses, count) * batch["label"]


def _any_so_far(flags: jax.Array, sequences: jax.Array) -> jax.Array:
    """Turn booleans `(n, length, m)` into `(n * length, m)`: whether any is set up to each position of its history."""
    is_so_far = (sequences[:, :, None] == sequences[:, None]) & np.tri(flags.shape[1], dtype=bool)
    return jax.lax.collapse(matmul(is_so_far.astype(jnp.float32), flags.astype(jnp.float32)), 0, 2) > 0


def _mean_ahead(vectors: jax.Array, sequences: jax.Array, weights: jax.Array, horizon: float) -> jax.Array:
    """Average the vectors `(n, length, dim)` from each position to the end of its history, with decaying shares."""
    positions = np.arange(vectors.shape[1])
    steps_ahead = positions - positions[:, None]
    decay = np.where(steps_ahead >= 0, (1 - 1 / horizon) ** abs(steps_ahead), 0).astype(np.float32)
    shares = jnp.where(sequences[:, :, None] == sequences[:, None], decay * weights[:, None], 0)
    totals = shares.sum(axis=2, keepdims=True)
    return matmul(shares / jnp.where(totals > 0, totals, 1), vectors)
