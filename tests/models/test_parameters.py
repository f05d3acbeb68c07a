import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import zoo

from tensorspan import models


class Twins(eqx.Module):
    left: models.MLP
    right: models.MLP


def twins():
    return Twins(*(models.MLP(2, [3], key=jax.random.key(seed)) for seed in (0, 1)))


def loss(model, batch, key):
    return (model.left(batch["numbers"]) * model.right(batch["numbers"] + 1))[:, 0]


def test_the_names_are_these_for_good():
    """Stored runs depend on them."""
    assert sorted(models.parameters(zoo.build("deepfm", hidden=[4], batch_norm=True))) == [
        *("deep.head.bias", "deep.head.weight", "deep.layers.0.bias", "deep.layers.0.weight"),
        *(f"deep.norms.0.{name}" for name in ("averages.mean", "averages.variance", "scale", "shift")),
        *("fields.embedding.weight", "fields.linear.weight", "fields.linear_numbers"),
        *(
            f"fields.pools.clicks.{a}.{b}"
            for a in ("backward", "forward")
            for b in ("bias", "bias_n", "weight_hh", "weight_ih")
        ),
        *(f"fields.pools.history.scorer.{a}.{b}" for a in ("head", "layers.0") for b in ("bias", "weight")),
        *(f"fields.tables.tags.{name}" for name in ("embedding.weight", "linear.weight", "projection")),
    ]


def test_parameters_are_replaced_by_name():
    changed = models.with_parameters(twins(), {"left.head.bias": [7]})
    assert changed.left.head.bias.tolist() == [7] and eqx.tree_equal(changed.right, twins().right)
    with pytest.raises(ValueError, match=r"no parameter 'left.haed.bias'. The nearest are: left.head.bias"):
        models.with_parameters(changed, {"left.haed.bias": [7]})
    with pytest.raises(ValueError, match=r"shape \(1,\), and the new value \(2,\)"):
        models.with_parameters(changed, {"left.head.bias": [7, 8]})


def test_a_shared_parameter_is_kept_once_and_gets_both_gradients():
    model, batch = twins(), zoo.draw()
    trainer = models.Trainer(model, loss, optax.sgd(1.0), shared={"right": "left"})
    state, _ = trainer.step(trainer.init(model), trainer.prepare(batch))
    gradient = jax.grad(lambda one: loss(Twins(one, one), batch, None).mean())(model.left)
    trained = trainer.model(state)
    assert eqx.tree_equal(trained.left, trained.right) and not any("right" in part.name for part in state.layout())
    jax.tree.map(lambda a, b, g: np.testing.assert_allclose(a, b - g, atol=1e-6), trained.left, model.left, gradient)
    with pytest.raises(ValueError, match="same shape"):
        models.Trainer(model, loss, optax.sgd(1.0), shared={"right.head.bias": "left.head.weight"})


def test_a_frozen_batch_norm_keeps_its_averages():
    model = zoo.build("deepfm", bags=[], batch_norm=True)
    trainer = models.Trainer(model, models.binary_loss, optax.sgd(1.0), frozen=["deep.norms.0"])
    norms = trainer.step(trainer.init(model), trainer.prepare(zoo.draw()))[0].params.deep.norms
    assert eqx.tree_equal(norms[0], model.deep.norms[0]) and norms[1].averages.mean.all()
