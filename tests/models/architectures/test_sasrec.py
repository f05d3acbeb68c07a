"""SASRec, and the softmax that trains it."""

import equinox as eqx
import jax
import numpy as np
import pytest
import zoo
from scipy.special import log_softmax

from tensorspan import models
from tensorspan.models._nn.sampled import sampled_softmax
from tensorspan.models.internal import all_positions_loss


@pytest.mark.parametrize("horizon", [1, 2])
def test_a_row_of_several_histories_has_the_losses_of_each_event_scored_alone(horizon):
    """Those get only earlier items, so no place looks ahead or at another history."""
    model = zoo.sasrec()
    bias = np.linspace(-1, 1, 24, dtype=np.float32)
    model = eqx.tree_at(lambda model: model.blocks[-1].into_heads.bias, model, bias)
    items, catalogue = [3, 7, 5, 9, 4, 7, 0], np.arange(1, 12)
    ids = np.array([*items, *catalogue])
    batch = {"ids": ids[:, None], "_item": ids, "_sequences": np.arange(18) // 3, "_expected": np.ones(18)}
    batch["label"] = np.float32(ids != 0)
    histories = np.array([[0, 0], [3, 0], [3, 7], [0, 0], [9, 0], [9, 4]])
    users, _ = eqx.filter_jit(model.towers)({"ids": np.zeros((6, 1), int), "history": histories})
    logits = np.asarray(users) @ np.asarray(model.fields.embedding.weight)[catalogue].T
    if horizon > 1:  # These cases also leave each history's earlier items out.
        logits[(histories[:, :, None] == catalogue).any(axis=1)] = -np.inf
    logs = log_softmax(logits, axis=1)
    expected = 0
    for place in range(6):
        ahead = np.array(items[place : 3 if place < 3 else 6])
        expected -= np.average(logs[place, ahead - 1], weights=(1 - 1 / horizon) ** np.arange(len(ahead))) / 7
    assert jax.jit(
        lambda: all_positions_loss(7, 11, horizon, horizon > 1, model, batch, None)
    )().mean() == pytest.approx(expected, rel=1e-5)


def test_a_state_follows_the_formula():
    model = zoo.sasrec()
    weights = {name: np.asarray(array, np.float64) for name, array in models.parameters(model).items()}

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normed(x):
        return (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)

    x = np.vstack([weights["opening"], weights["fields.embedding.weight"][[3, 7]]]) * 8**0.5
    back = np.subtract.outer(range(3), range(3))
    for block in ("blocks.0", "blocks.1"):
        queries, keys, values = dense(f"{block}.into_heads", normed(x)).reshape(3, 3, 2, 4).transpose(1, 2, 0, 3)
        logits = queries @ keys.swapaxes(1, 2) / 2 + weights[f"{block}.by_distance"][:, back]
        attended = np.exp(log_softmax(np.where(back >= 0, logits, -np.inf), axis=2)) @ values
        x = x + dense(f"{block}.from_heads", np.hstack(attended))
        x = x + dense(f"{block}.narrow", dense(f"{block}.widen", normed(x)).clip(min=0))
    found = eqx.filter_jit(model.towers)({"ids": np.array([[1]]), "history": np.array([[3, 7, 0]])})[0]
    items = normed(weights["fields.embedding.weight"][[3, 7]])
    sums = [shares @ items / shares.sum() ** 0.5 for shares in np.array([[0.5, 1], [1, 1]])]
    np.testing.assert_allclose(
        found[0], normed(x)[-1] + 0.3 * (sums * weights["sums.gains"]).sum(axis=0), rtol=1e-4, atol=1e-5
    )


def test_a_negative_counts_once_over_how_often_it_is_drawn():
    users, own, negatives = np.float32([[1]]), np.float32([[2]]), np.float32([[0], [1], [2], [9]])
    found = sampled_softmax(users, own, negatives, np.array([[False, False, True, False]]), np.float32([0.5, 4, 1, 0]))
    assert found.item() == pytest.approx(np.log(np.exp(2) + 2 + np.e / 4) - 2, rel=1e-5)
