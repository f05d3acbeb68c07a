"""Each model against its paper's formula, written out for one row at a time."""

from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from scipy.special import expit, logsumexp, softmax

from tensorspan import models
from tensorspan.models.internal import with_logit_l2


def mlp(w, name, x):
    for i in range(sum(key.startswith(f"{name}.layers.") for key in w) // 2):
        x = np.maximum(x @ w[f"{name}.layers.{i}.weight"] + w[f"{name}.layers.{i}.bias"], 0)
    return x @ w[f"{name}.head.weight"] + w[f"{name}.head.bias"] if f"{name}.head.bias" in w else x


def linear(w, row):
    return w["fields.linear.weight"][row["ids"]].sum() + row["numbers"] @ w["fields.linear_numbers"]


def vectors(w, row):
    return w["fields.embedding.weight"][row["ids"]]


def flat(w, row):
    return np.hstack([*vectors(w, row), row["numbers"]])


def pairs(w, row):
    return sum(a @ b for a, b in combinations(vectors(w, row), 2))


def lr(w, row):
    return w["bias"] + linear(w, row)


def fm(w, row):
    return lr(w, row) + pairs(w, row)


def wide_deep(w, row):
    return linear(w, row) + mlp(w, "deep", flat(w, row))[0]


def deepfm(w, row):
    return wide_deep(w, row) + pairs(w, row)


def dcnv2(w, row):
    x = x0 = flat(w, row)
    for i in range(2):
        x = x0 * (w[f"cross.{i}.weight"].T @ x + w[f"cross.{i}.bias"]) + x
    return (np.hstack([x, mlp(w, "deep", x0)]) @ w["head.weight"] + w["head.bias"])[0]


def xdeepfm(w, row):
    x0, pooled = vectors(w, row), []
    x = x0
    for k in range(2):
        weight = w[f"cin.{k}"].reshape(len(x), len(x0), -1)
        x = [
            sum(weight[i, j, h] * x[i] * x0[j] for i, j in np.ndindex(len(x), len(x0))) for h in range(weight.shape[2])
        ]
        pooled += [feature_map.sum() for feature_map in x]
    return wide_deep(w, row) + pooled @ w["cin_head"][:, 0]


def finalmlp(w, row):
    contexts = np.hstack([vectors(w, row)[0], row["numbers"][1]]), w["gates.1.context"][0]
    one, other = (
        mlp(w, f"streams.{i}", 2 * expit(mlp(w, f"gates.{i}.mlp", contexts[i])) * flat(w, row)) for i in (0, 1)
    )
    bilinear = sum(a @ m @ b for a, m, b in zip(np.split(one, 2), w["bilinear"], np.split(other, 2), strict=True))
    return (np.hstack([one, other]) @ w["head.weight"] + w["head.bias"])[0] + bilinear


def din(w, row):
    c, interest = vectors(w, row)[1], np.zeros(4)
    for e in w["fields.embedding.weight"][[id for id in row["history"] if id]]:
        interest += mlp(w, "fields.pools.history.scorer", np.hstack([e, c, e - c, e * c])) * e
    return mlp(w, "deep", np.hstack([*vectors(w, row), interest, row["numbers"]]))[0]


def mmoe(w, row, task=0):
    x = flat(w, row)
    gate = softmax(x @ w[f"gates.{task}.weight"] + w[f"gates.{task}.bias"])
    return linear(w, row) + mlp(w, f"towers.{task}", sum(gate[i] * mlp(w, f"experts.{i}", x) for i in range(2)))[0]


def two_tower(w, row):
    v, numbers = vectors(w, row), row["numbers"]
    user, item = mlp(w, "user", np.hstack([v[0], v[1], numbers[1]])), mlp(w, "item", np.hstack([v[2], numbers[0]]))
    return user @ item / np.linalg.norm(user) / np.linalg.norm(item) / 0.5


def tabm_member(w, row, member):
    initial = 2 * np.random.RandomState(0).random_sample((3, 3, 5)).sum(axis=0) - 3  # by member, and field or number
    x = flat(w, row) * (np.repeat(initial[member], [4, 4, 4, 1, 1]) + w["input_scale"][member, 0])
    for i in range(2):
        scale, bias = (w[f"layers.{i}.{name}"][member, 0] for name in ("scale", "bias"))
        x = np.maximum(x @ w[f"layers.{i}.weight"] * (1 + scale) + bias, 0)
    return (x @ w["head_weight"][member] + w["head_bias"][member, 0])[0]


def tabm(w, row):
    return np.mean([tabm_member(w, row, member) for member in range(3)])


def weights_of(model):
    return {name: np.asarray(array, np.float64) for name, array in models.parameters(model).items()}


def by_formula(formula, weights, batch, *options):
    rows = [{key: array[row] for key, array in batch.items()} for row in range(len(batch["ids"]))]
    return [formula(weights, row, *options) for row in rows]


def small(name, **options):
    """Build a model with the fields that its formula knows."""
    return zoo.randomized(zoo.build, name, bags=zoo.BAGS[1:2] if name == "din" else [], **options)


def outputs_of(model, batch):
    return np.asarray(jax.jit(lambda model: model(batch))(model))


@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_model_follows_its_formula_and_has_that_gradient(name):
    model, batch = small(name), zoo.draw(8)
    outputs = zoo.check_gradient(lambda model: model(batch), model)
    np.testing.assert_allclose(outputs, by_formula(globals()[name], weights_of(model), batch), rtol=1e-5, atol=1e-6)


def second_output_alone(several, single):
    """Slice the weights of a model with several outputs to the shapes of the model with one."""
    weights = weights_of(several)
    for key, like in models.parameters(single).items():
        if weights[key].shape != like.shape:
            weights[key] = weights[key][1] if key == "bilinear" else weights[key][..., 1].reshape(like.shape)
    return weights


@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name not in ("two_tower", "mmoe")])
def test_each_of_several_outputs_is_the_single_model_with_its_own_slice_of_the_head(name):
    several, batch = small(name, outputs=3), zoo.draw(8)
    if name in ("fm", "deepfm"):  # the second output weighs all dimensions alike, as the single one does
        several = models.with_parameters(several, {"fields.pair_weights": np.tile(np.float32([0, 1, 2]), (4, 1))})
    outputs = outputs_of(several, batch)
    assert outputs.shape == (8, 3) and not np.allclose(outputs[:, 0], outputs[:, 1])
    expected = by_formula(globals()[name], second_output_alone(several, small(name)), batch)
    np.testing.assert_allclose(outputs[:, 1], expected, rtol=1e-4, atol=1e-5)


def test_a_bag_has_a_linear_weight_for_each_output():
    several, single = (zoo.randomized(zoo.build, "lr", outputs=outputs) for outputs in (3, None))
    single, batch = models.with_parameters(single, second_output_alone(several, single)), zoo.draw(8)
    np.testing.assert_allclose(outputs_of(several, batch)[:, 1], outputs_of(single, batch), rtol=1e-4, atol=1e-5)


def test_each_of_mmoes_tasks_has_its_own_gate_and_tower():
    model, batch = small("mmoe", outputs=2), zoo.draw(1)
    weights, outputs = weights_of(model), outputs_of(model, batch)
    for task in range(2):
        own = {name: weights[name][:, task] for name in ("fields.linear.weight", "fields.linear_numbers")}
        np.testing.assert_allclose(outputs[:, task], by_formula(mmoe, weights | own, batch, task), rtol=1e-4)


def test_each_of_tabms_members_has_a_loss_of_its_own():
    model, batch = small("tabm"), zoo.draw(4)
    logits = np.array([by_formula(tabm_member, weights_of(model), batch, member) for member in range(3)])
    expected = (np.logaddexp(0, logits) - logits * batch["label"]).mean(axis=0)
    np.testing.assert_allclose(models.mean_over_members(models.binary_loss)(model, batch, None), expected, rtol=1e-4)


def test_logit_l2_pulls_the_valid_rows_logits_to_their_mean_and_is_not_reported():
    logits, batch = jnp.float32([1, 2, 6, 50]), {"label": jnp.zeros(4), "_valid": jnp.arange(4) < 3}

    def total(logits, factor):
        return with_logit_l2(models.binary_loss, factor)(lambda batch, key: logits, batch, None)[:3].sum()

    assert total(logits, 0.25) == total(logits, 0)
    np.testing.assert_allclose(
        jax.grad(total)(logits, 0.25) - jax.grad(total)(logits, 0), [-1, -0.5, 1.5, 0], atol=1e-6
    )


def test_logit_l2_fades_where_the_loss_is_small():
    logits, batch = jnp.float32([-5, 5]), {"label": jnp.float32([0, 1]), "_valid": jnp.ones(2, bool)}
    penalized = with_logit_l2(models.binary_loss, 0.25)
    gradient = jax.grad(lambda logits: penalized(lambda batch, key: logits, batch, None).sum())(logits)
    np.testing.assert_allclose(gradient[1], -expit(-5) + np.logaddexp(0, -5) / 0.1 * 0.25 * 2 * 5, rtol=1e-4)


def test_numbers_become_fields_by_projection_and_by_pieces():
    spec = models.FieldSpec(5, 1, 5, dim=3, projected=[(1, 3)], piecewise=[(0, 4), (4, 2)])
    fields = zoo.randomized(models.FM, spec, key=jax.random.key(0)).fields
    batch = {"ids": np.array([[2]] * 2), "numbers": np.float32([[0.625, 2, -3, 9, 1], [-1, 0, 0, 9, 0]])}
    (projection,), (four, two) = jax.device_get((fields.projections, fields.piecewise.weight))
    found = np.asarray(jax.jit(lambda: fields.vectors(batch))())
    assert found.shape == (2, spec.fields, 3)
    np.testing.assert_allclose(found[0, 1], 2 * projection[0] - 3 * projection[1], rtol=1e-5)
    np.testing.assert_allclose(
        found[0, 2], (np.array([1, 1, 0.5, 0]) - np.array([7, 5, 3, 1]) / 8) @ four[:4], rtol=1e-5
    )
    np.testing.assert_allclose(found[0, 3] - found[1, 3], (two[0] + two[1]) * 2**0.5, rtol=1e-5)
    np.testing.assert_allclose(found[1, 2], four[4], rtol=1e-5)


def test_multiclass_loss_is_the_log_of_a_softmax_and_nan_for_no_class():
    logits = np.float32([[1, 2, 3], [0, 900, 0], [1, 1, 1]])
    losses = models.multiclass_loss(lambda batch, key: logits, {"label": jnp.array([0, 2, 3])}, None)
    np.testing.assert_allclose(losses, [logsumexp([1, 2, 3]) - 1, 900, np.nan], rtol=1e-6)


def test_in_batch_loss_is_a_softmax_over_the_other_items_less_their_log_share():
    model, batch = small("two_tower"), zoo.draw(6)
    batch |= {"_item": np.array([0, 1, 1, 2, 3, 4]), "_item_share": np.float32([0.1, 0.3, 0.3, 0.2, 0.05, 0.05])}
    batch |= {"_valid": np.arange(6) < 5, "label": np.float32([1, 1, 1, 0, 1, 1])}
    (users, items), losses = jax.device_get(
        jax.jit(lambda model: (model.towers(batch), models.in_batch_loss(model, batch, None)))(model)
    )
    logits = users @ items.T - np.log(batch["_item_share"])
    among = {0: [0, 1, 2, 3, 4], 1: [0, 1, 3, 4], 2: [0, 2, 3, 4], 4: [0, 1, 2, 3, 4]}
    expected = [logsumexp(logits[i, among[i]]) - logits[i, i] if i in among else 0 for i in range(5)]
    np.testing.assert_allclose(losses[:5], expected, rtol=1e-5)


@pytest.mark.slow
def test_histories_and_weighted_rows_train_through_touched_rows_as_by_the_plain_gradient():
    model, batch = zoo.randomized(zoo.build, "deepfm", rows=400), zoo.draw(rows=400)
    batch["_weight"] = np.linspace(0, 3, 32, dtype=np.float32)
    plain = jax.jit(jax.grad(lambda m: (models.binary_loss(m, batch, None) * batch["_weight"]).mean()))(model)
    trainer = models.Trainer(model, models.binary_loss, optax.sgd(1.0), embedding_updates="sparse")
    state, _ = trainer.step(trainer.init(model), trainer.prepare(batch))
    only_in_history = np.setdiff1d(batch["clicks"], [0, *batch["ids"].ravel(), *batch["history"].ravel()])
    assert len(only_in_history) and np.asarray(plain.fields.embedding.weight)[only_in_history].all()
    expected = jax.tree.map(np.subtract, model, plain)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), state.params, expected)


def test_embedding_l2_pulls_on_every_row_but_padding():
    model, batch = small("fm"), zoo.draw()

    def table(**options):
        trainer = models.Trainer(model, models.binary_loss, optax.sgd(1.0), **options)
        return trainer.step(trainer.init(model), trainer.prepare(batch))[0].params.fields.embedding.weight

    pull = 0.25 * np.asarray(model.fields.embedding.weight) * (np.arange(40) > 0)[:, None]
    np.testing.assert_allclose(table() - table(embedding_l2=0.25), pull, atol=1e-6)
    with pytest.raises(ValueError, match="every row at every step"):
        table(embedding_l2=0.25, embedding_updates="sparse")
