"""Losses in the form that `Trainer` takes: functions of `(model, batch, key)` that return one value per row."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from .types import Loss, Model

FULL_PENALTY_LOSS = 0.1  # Below this mean loss, `with_logit_l2` shrinks its penalty in proportion.


def binary_loss(model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Compute the binary cross-entropy of a model's logits.

    Args:
        model: A model whose `model(batch, key=key)` returns logits `(n,)`.
        batch: The model's inputs, and `label`, `(n,)`, which holds 0 or 1.
        key: A random key in training, and otherwise None.

    Returns:
        The loss of each row, `(n,)`.

    Examples:
        >>> model = models.LR(models.FieldSpec(rows=5, ids=1), key=jax.random.key(0))  # it starts at a logit of 0
        >>> batch = {"ids": np.array([[3]]), "numbers": np.zeros((1, 0)), "label": np.ones(1)}
        >>> round(models.binary_loss(model, batch, None).item(), 4)
        0.6931
    """
    return optax.sigmoid_binary_cross_entropy(model(batch, key=key), batch["label"])


def multiclass_loss(model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Compute the softmax cross-entropy of a model's logits.

    Args:
        model: A model whose `model(batch, key=key)` returns logits `(n, classes)`.
        batch: The model's inputs, and `label`, `(n,)`, which holds each row's class, counted from 0.
        key: A random key in training, and otherwise None.

    Returns:
        The loss of each row, `(n,)`. It is NaN where the label is out of range.

    Examples:
        >>> model = models.LR(models.FieldSpec(rows=5, ids=1, outputs=4), key=jax.random.key(0))
        >>> batch = {"ids": np.array([[3]]), "numbers": np.zeros((1, 0)), "label": np.array([2])}
        >>> round(models.multiclass_loss(model, batch, None).item(), 4)  # the log of 4
        1.3863
    """
    logits = model(batch, key=key)
    # This is a mask and not a gather, whose gradient would be a scatter.
    is_label = jax.nn.one_hot(batch["label"].astype(jnp.int32), logits.shape[1], dtype=logits.dtype)
    return jax.nn.logsumexp(logits, axis=1) - (logits * is_label).sum(axis=1) / is_label.sum(axis=1)


def squared_loss(model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Compute the squared error of a model's outputs.

    Args:
        model: A model whose `model(batch, key=key)` returns predictions `(n,)`.
        batch: The model's inputs, and `label`, `(n,)`.
        key: A random key in training, and otherwise None.

    Returns:
        The loss of each row, `(n,)`.

    Examples:
        >>> model = models.LR(models.FieldSpec(rows=5, ids=1), key=jax.random.key(0))  # it starts at 0
        >>> batch = {"ids": np.array([[3]]), "numbers": np.zeros((1, 0)), "label": np.array([3.0])}
        >>> models.squared_loss(model, batch, None).tolist()
        [9.0]
    """
    return jnp.square(model(batch, key=key) - batch["label"])


def in_batch_loss(model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
    """Compute the softmax cross-entropy of each row's item, with the other rows' items as negatives.

    In a `Trainer` the rows are those of one lane, so each has `batch_size / lanes - 1` negatives on any number of
    devices.

    Args:
        model: A model whose `model.towers(batch, key=key)` returns user and item vectors, each `(n, dim)`.
        batch: The model's inputs, and up to three optional entries, each `(n,)`. A `label` of 0 makes a row serve only
            as a negative for the others. `_item` is an integer id, which keeps rows with the same item from being each
            other's negatives. `_item_share` is each item's frequency, without which popular items are ranked too low.
        key: A random key in training, and otherwise None.

    Returns:
        The loss of each row, `(n,)`.

    Examples:
        >>> model = models.TwoTower(models.FieldSpec(rows=5, ids=2), item=models.Side([1]), key=jax.random.key(0))
        >>> batch = {"ids": np.array([[1, 4], [2, 4]]), "numbers": np.zeros((2, 0))}  # two users, and one item twice
        >>> [round(loss, 4) for loss in models.in_batch_loss(model, batch, None).tolist()]
        [0.6931, 0.6931]
    """
    users, items = model.towers(batch, key=key)
    logits = users @ items.T
    eye = jnp.eye(len(users), dtype=bool)
    if "_item_share" in batch:
        logits -= jnp.log(batch["_item_share"])
    is_negative = batch["_item"][:, None] != batch["_item"] if "_item" in batch else ~eye
    if "_valid" in batch:
        is_negative &= batch["_valid"]
    log_normalizer = jax.nn.logsumexp(jnp.where(eye | is_negative, logits, -jnp.inf), axis=1)
    losses = log_normalizer - jnp.where(eye, logits, 0).sum(axis=1)
    return losses * batch["label"] if "label" in batch else losses


def mean_over_members(loss: Loss) -> Loss:
    """Make a loss that trains each member of an ensemble by itself, so that the members' errors stay independent.

    Args:
        loss: The loss of one member's outputs, such as `binary_loss`.

    Returns:
        A loss for a model whose `model.members(batch, key=key)` returns `(members, n, ...)`, as `TabM`'s does.

    Examples:
        >>> model = models.TabM(models.FieldSpec(rows=5, ids=1), hidden=[8], key=jax.random.key(0))
        >>> batch = {"ids": np.array([[3]]), "numbers": np.zeros((1, 0)), "label": np.ones(1)}
        >>> models.mean_over_members(models.binary_loss)(model, batch, None).shape
        (1,)
    """

    def mean_loss(model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
        by_member = jax.vmap(lambda outputs: loss(constant_model(outputs), batch, key))(model.members(batch, key=key))
        return by_member.mean(axis=0)

    return mean_loss


def with_logit_l2(loss: Loss, factor: float) -> Loss:
    """Add `factor` times the squared distance of each logit from its mean over the rows.

    That keeps a model from growing ever more certain of rows that it already fits. Shifting all logits costs nothing,
    so the mean probability stays calibrated, however rare a class is. The penalty fades with the rows' mean loss, so
    a label that is all but certain can be predicted so. It counts in the gradient, but not in the reported value.
    """
    if not factor:
        return loss

    def penalized(model: Model, batch: Mapping[str, jax.Array], key: jax.Array | None) -> jax.Array:
        outputs = model(batch, key=key)
        losses = loss(constant_model(outputs), batch, key)
        logits = outputs.reshape(len(outputs), -1)
        distances = jnp.square(logits - _mean_of_valid(logits, batch["_valid"])).sum(axis=1)
        strength = jnp.minimum(_mean_of_valid(losses[:, None], batch["_valid"]) / FULL_PENALTY_LOSS, 1)
        penalty = factor * jax.lax.stop_gradient(strength) * distances
        return losses + (penalty - jax.lax.stop_gradient(penalty))

    return penalized


def _mean_of_valid(values: jax.Array, is_valid: jax.Array) -> jax.Array:
    """Average `(n, columns)` over the rows that aren't padding."""
    return jnp.where(is_valid[:, None], values, 0).sum(axis=0) / jnp.maximum(is_valid.sum(dtype=jnp.float32), 1)


def constant_model(outputs: jax.Array) -> Model:
    """Return a stand-in model that returns `outputs`, so that a loss can score outputs that are already computed."""
    return lambda batch, key: outputs
