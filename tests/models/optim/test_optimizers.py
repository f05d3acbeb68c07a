import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from relu_network import OPTIMIZERS, two_steps
from support import TESTS, child_environment

from tensorspan import models

TENSORFLOW = json.loads((TESTS / "fixtures" / "tensorflow.json").read_text())


class Table(eqx.Module):
    table: models.Embedding
    bias: jax.Array


def table_of(weights):
    return Table(models.Embedding(*np.shape(weights), vectors=weights, inputs=["ids"]), np.float32([-0.0, 1.0]))


def steered(model, batch, key):
    """A loss whose gradient is `push[i]` for the row `ids[i]` of each table, and 1 for each bias."""
    parts = model if isinstance(model, list) else [model]
    return sum(
        (part.table(batch["ids"]) * batch["push"]).sum(1) * len(batch["ids"]) + part.bias.sum() for part in parts
    )


def trained(model, optimizer, steps, **options):
    trainer = models.Trainer(model, steered, optimizer, lanes=1, **options)
    state = trainer.init(model)
    for ids, gradients in steps:
        state, _ = trainer.step(state, trainer.prepare({"ids": np.int32(ids), "push": np.float32(gradients)}))
    return state


def push(weights, optimizer, steps, **options):
    return trained(table_of(weights), optimizer, steps, **options)


def push_each(weights, optimizers, steps, **options):
    """Train a table with each optimizer, all in one compiled step, and return their weights."""
    groups = {str(index): optimizer for index, optimizer in enumerate(optimizers[1:], 1)}
    state = trained([table_of(weights) for _ in optimizers], models.grouped(optimizers[0], groups), steps, **options)
    return [np.asarray(part.table.weight) for part in state.params]


def updated(weights, optimizer, gradients):
    """Apply the optimizer to a plain array, without a `Trainer`."""
    weights = np.float32(weights)
    state = optimizer.init(weights)
    for gradient in gradients:
        updates, state = optimizer.update(np.float32(gradient), state, weights)
        weights = weights + np.asarray(updates)
    return weights


@pytest.mark.parametrize("updates", ["dense", "sparse"])
def test_against_tensorflows_kernels(updates):
    touched = TENSORFLOW["touched"] if updates == "sparse" else [range(5)] * 4
    steps = [
        (rows, np.array(gradients)[rows]) for rows, gradients in zip(touched, TENSORFLOW["gradients"], strict=True)
    ]
    cases = TENSORFLOW["cases"]
    optimizers = [models.optimizer(case["name"], TENSORFLOW["rate"], **case["options"]) for case in cases]
    tables = push_each(TENSORFLOW["start"], optimizers, steps, embedding_updates=updates)
    for case, weights in zip(cases, tables, strict=True):
        np.testing.assert_allclose(weights, case[updates], rtol=1e-5, atol=1e-6, err_msg=str(case["options"]))
        np.testing.assert_array_equal(weights == 0, np.array(case[updates]) == 0)


@pytest.mark.parametrize("updates", ["dense", "sparse"])
def test_repeated_ids_are_summed_and_updated_once_as_without_a_table(updates):
    rng = np.random.default_rng(0)
    start, ids, pushes = rng.normal(size=(3, 2)), [0, 1, 2, 1, 1, 0, 1, 1], rng.normal(size=(3, 8, 2))
    optimizers = [models.optimizer(name, 0.1, **options) for name, options in OPTIMIZERS]
    tables = push_each(start, optimizers, [(ids, step) for step in pushes], embedding_updates=updates)
    for (name, _), optimizer, weights in zip(OPTIMIZERS, optimizers, tables, strict=True):
        expected = updated(start, optimizer, np.eye(3)[ids].T @ pushes)
        np.testing.assert_allclose(weights, expected, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("sgd", {}, 1 - 0.1 * 2 * 2),
        ("momentum", {"momentum": 0.5}, 1 - 0.1 * (2 + 3)),
        ("momentum", {"momentum": 0.5, "nesterov": True}, 1 - 0.1 * (3 + 3.5)),
        ("sgd", {"weight_decay": 0.5}, (1 * 0.95 - 0.2) * 0.95 - 0.2),
        ("adagrad", {"eps": 1}, 1 - 0.1 * (2 / 5.1**0.5 + 2 / 9.1**0.5)),
        ("adadelta", {"rho": 0.5, "eps": 2}, 1 - 0.1 * (2**0.5 + 2 * (3 / 5) ** 0.5)),
        ("rmsprop", {"decay": 0.5, "eps": 1}, 1 - 0.1 * (2 / 3**0.5 + 1)),
        ("adam", {"eps": 2}, 1 - 0.1 * 2 * 2 / (2 + 2)),
        ("nadam", {"b1": 0.5}, 1 - 0.1 * ((0.5 / 0.75 + 1 / 0.5) + (0.75 / 0.875 + 1 / 0.75)) / 2),
        ("adamax", {"eps": 1}, 1 - 0.1 * 2 * 2 / 3),
    ],
)
def test_two_steps_with_a_gradient_of_2_follow_the_documented_equations(name, options, expected):
    weights = updated(np.ones((3, 2)), models.optimizer(name, 0.1, **options), np.full((2, 3, 2), 2))
    np.testing.assert_allclose(weights, expected, rtol=1e-4)


@pytest.mark.parametrize("updates", ["dense", "sparse"])
def test_clipping_counts_the_table_and_the_other_weights(updates):
    state = push([[1.0]], models.optimizer("sgd", 0.1, clip_norm=0.5), [([0], [[2.0]])], embedding_updates=updates)
    norm = (2**2 + 1 + 1) ** 0.5  # The bias has a gradient of (1, 1).
    assert state.params.table.weight.item() == pytest.approx(1 - 0.1 * 2 * 0.5 / norm, rel=1e-5)


def test_a_schedule_gets_the_step():
    assert updated(0, models.optimizer("sgd", lambda step: 10.0**step), [1, 1, 1]) == pytest.approx(-111)


def test_untouched_rows_neither_coast_nor_decay():
    optimizer, steps = models.optimizer("momentum", 0.1, weight_decay=0.1), [([0], [[1.0]]), ([1], [[1.0]])]
    sparse, dense = (
        push([[1.0], [1.0]], optimizer, steps, embedding_updates=way).params.table.weight[0, 0]
        for way in ("sparse", "dense")
    )
    assert (float(sparse), float(dense)) == pytest.approx((0.89, 0.89 * 0.99 - 0.09))


@pytest.mark.parametrize("updates", ["dense", "sparse"])
def test_groups_and_frozen_layers(updates):
    start, steps = [[1.0], [-0.0], [1e-42]], [([0, 0], [[1.0], [2.0]])]
    ftrl, adam = models.optimizer("ftrl", 0.1), models.optimizer("adam", 0.1)
    mixed = push(start, models.grouped(adam, {"tab*": ftrl}), steps, embedding_updates=updates)
    np.testing.assert_allclose(mixed.params.table.weight[0], updated([1], ftrl, [[3]]), rtol=1e-5)
    np.testing.assert_allclose(mixed.params.bias, [-0.1, 0.9], rtol=1e-4)
    slots = {(part.parameter, part.slot) for part in mixed.layout() if part.parameter and part.slot != "value"}
    assert slots == {("table.weight", "linear"), ("table.weight", "squares"), ("bias", "mu"), ("bias", "nu")}

    frozen = push(
        start, models.optimizer("adam", 0.1, weight_decay=1), steps, embedding_updates=updates, frozen=["table"]
    )
    assert np.asarray(frozen.params.table.weight).tobytes() == np.float32(start).tobytes()
    assert [part.slot for part in frozen.layout() if part.parameter == "table.weight"] == ["value"]


def test_mistakes_are_refused():
    sgd = models.optimizer("sgd", 0.1)
    for optimizer, frozen in ((models.grouped(sgd, {"tabel": sgd}), []), (sgd, ["tabel"])):
        with pytest.raises(ValueError, match=r"'tabel' matches no parameter.*table\.weight, bias"):
            push([[1.0]], optimizer, [], frozen=frozen)
    for name, options, message in [
        ("adamw", {}, "Choose from"),
        ("adam", {"l1": 1}, "It has: b1"),
        ("ftrl", {"weight_decay": 1}, "l2"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.optimizer(name, 0.1, **options)


@pytest.fixture(scope="module")
def state():
    return push([[1.0, 2.0], [3.0, 4.0]], models.optimizer("adam", 0.1), [([1], [[1.0, -2.0]])])


def test_the_state_as_a_vector(state):
    vector, parts = state.to_vector(), {(part.parameter, part.slot): part for part in state.layout()}
    mu, step = parts["table.weight", "mu"], parts[None, "step"]
    np.testing.assert_allclose(vector[mu.start : mu.stop].reshape(mu.shape), [[0, 0], [0.1, -0.2]], rtol=1e-6)
    assert state.with_vector(vector).equals(state)
    vector[step.start] = 2**24 + 1
    assert int(state.with_vector(vector).step) == 2**24 + 1 and not state.with_vector(vector).equals(state)
    for wrong, message in [(vector[1:], "shape"), (vector.astype(np.float32), "counter"), (vector + 0.5, "counter")]:
        with pytest.raises(ValueError, match=message):
            state.with_vector(wrong)


def test_a_clone_outlives_the_original(state):
    original = state.with_vector(state.to_vector())
    clone = original.clone()
    jax.tree.map(lambda array: array.delete(), original)
    assert clone.equals(state)


def test_replicas_are_averaged_with_exact_counters():
    replicas = [models.TrainState(np.float32([x]), np.float32([-x]), np.int32(1)) for x in (1, 2, 6)]
    mean = models.TrainState.average(replicas)
    assert (mean.to_vector().tolist(), mean.step.dtype) == ([3, -3, 1], jnp.int32)
    assert models.TrainState.average([replicas[0]] * 3).equals(replicas[0])
    with pytest.raises(ValueError, match="counter 'step' differs"):
        models.TrainState.average([mean, mean._replace(step=jnp.int32(2))])


def test_saved_state_is_plain_safetensors_and_is_not_copied(state):
    chunks = list(models.to_chunks(state))
    np.testing.assert_array_equal(
        safetensors.numpy.load(b"".join(chunks))["params.table.weight"], state.params.table.weight
    )
    assert models.from_bytes(state, b"".join(chunks)).equals(state)
    assert np.asarray(chunks[1]).ctypes.data == state.params.table.weight.unsafe_buffer_pointer()


@pytest.mark.slow
@pytest.mark.extended
def test_twenty_runs_of_each_optimizer_give_the_same_bits(tmp_path):
    """One run is in another process, which has a compilation cache of its own."""
    environment = child_environment(JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    fresh = json.loads(subprocess.check_output([sys.executable, TESTS / "relu_network.py"], env=environment))
    for (name, options), expected in zip(OPTIMIZERS, fresh, strict=True):
        assert list(two_steps(name, options, 19)) == [expected] * 19, name
        assert expected["after"] != expected["before"] and np.isfinite(expected["losses"]).all()
    assert len({run["after"] for run in fresh}) == len(OPTIMIZERS)
