import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
import zoo
from support import TESTS

from tensorspan import models


class Twins(eqx.Module):
    left: models.MLP
    right: models.MLP


def twins():
    return Twins(*(models.MLP(2, [3], key=jax.random.key(seed)) for seed in (0, 1)))


def loss(model, batch, key):
    return (model.left(batch["numbers"]) * model.right(batch["numbers"] + 1))[:, 0]


# The other two are in the fixtures labels-1 and means-2.
@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name not in ("mmoe", "tabm")])
def test_weights_stored_under_format_1s_names_give_the_outputs_that_they_gave(name):
    stored = safetensors.numpy.load_file(TESTS / "fixtures" / "models-1.safetensors")
    weights, batch = (
        {k.partition("/")[2]: x for k, x in stored.items() if k.startswith(f"{p}/")} for p in (name, "batch")
    )
    model = models.from_bytes(eqx.filter_eval_shape(zoo.build, name, batch_norm=True), safetensors.numpy.save(weights))
    np.testing.assert_allclose(
        jax.jit(lambda model: model(batch))(model), stored[f"outputs/{name}"], rtol=1e-4, atol=1e-5
    )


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
    gradient = jax.jit(jax.grad(lambda one: loss(Twins(one, one), batch, None).mean()))(model.left)
    trained = trainer.model(state)
    assert eqx.tree_equal(trained.left, trained.right) and not any("right" in part.name for part in state.layout())
    jax.tree.map(lambda a, b, g: np.testing.assert_allclose(a, b - g, atol=1e-6), trained.left, model.left, gradient)
    with pytest.raises(ValueError, match="same shape"):
        models.Trainer(model, loss, optax.sgd(1.0), shared={"right.head.bias": "left.head.weight"})


def test_a_frozen_batch_norm_keeps_its_averages():
    model = zoo.randomized(zoo.build, "wide_deep", bags=[], batch_norm=True)
    trainer = models.Trainer(model, models.binary_loss, optax.sgd(1.0), frozen=["deep.norms.0"])
    norms = trainer.step(trainer.init(model), trainer.prepare(zoo.draw()))[0].params.deep.norms
    assert eqx.tree_equal(norms[0], model.deep.norms[0]) and not eqx.tree_equal(
        norms[1].averages, model.deep.norms[1].averages
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int32", "uint8", "bool"])
def test_weights_of_any_dtype_load_as_they_were_saved(dtype):
    tree = {"matrix": np.arange(6).reshape(2, 3).astype(dtype), "scalar": np.ones((), dtype)}
    loaded = models.from_bytes(jax.tree.map(np.zeros_like, tree), b"".join(models.to_chunks(tree)))
    assert loaded["matrix"].dtype == dtype and models.weights_sha256(loaded) == models.weights_sha256(tree)
