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
    embedding = models.Embedding(*np.shape(weights), key=jax.random.key(0), inputs=["ids"])
    return Table(eqx.tree_at(lambda e: e.weight, embedding, jnp.array(weights, jnp.float32)), jnp.array([-0.0, 1.0]))


def steered(model, batch, key):
    """A loss whose gradient for row `ids[i]` is `push[i]`, and for the bias 1."""
    return (model.table(batch["ids"]) * batch["push"]).sum(1) * batch["count"] + model.bias.sum()


def push(weights, optimizer, steps, **options):
    model = table_of(weights)
    trainer = models.Trainer(model, steered, optimizer, lanes=1, **options)
    state = trainer.init(model)
    for ids, gradients in steps:
        batch = {"ids": np.int32(ids), "push": np.float32(gradients), "count": np.float32([len(ids)] * len(ids))}
        state, _ = trainer.step(state, trainer.prepare(batch))
    return state


@pytest.mark.parametrize("updates", ["dense", "sparse"])
@pytest.mark.parametrize("case", TENSORFLOW["cases"], ids=lambda case: f"{case['name']} {case['options']}")
def test_against_tensorflows_kernels(case, updates):
    touched = TENSORFLOW["touched"] if updates == "sparse" else [range(5)] * 4
    steps = [
        (rows, np.array(gradients)[rows]) for rows, gradients in zip(touched, TENSORFLOW["gradients"], strict=True)
    ]
    optimizer = models.optimizer(case["name"], TENSORFLOW["rate"], **case["options"])
    weights = push(TENSORFLOW["start"], optimizer, steps, embedding_updates=updates).params.table.weight
    np.testing.assert_allclose(weights, case[updates], rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(weights == 0, np.array(case[updates]) == 0)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_repeated_ids_are_summed_and_updated_once_as_in_a_dense_step(name, options):
    rng = np.random.default_rng(0)
    start, ids, pushes = rng.normal(size=(3, 2)), [0, 1, 2, 1, 1, 0, 1, 1], rng.normal(size=(3, 8, 2))
    optimizer = models.optimizer(name, 0.1, **options)
    weights = jnp.float32(start)
    state = optimizer.init(weights)
    for step in pushes:
        updates, state = optimizer.update(jnp.float32(np.eye(3)[ids].T @ step), state, weights)
        weights += updates
    for way in ("sparse", "dense"):
        trained = push(start, optimizer, [(ids, step) for step in pushes], embedding_updates=way)
        np.testing.assert_allclose(trained.params.table.weight, weights, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("sgd", {}, 1 - 0.1 * 2 * 2),
        ("momentum", {"momentum": 0.5}, 1 - 0.1 * (2 + 3)),
        ("momentum", {"momentum": 0.5, "nesterov": True}, 1 - 0.1 * (3 + 3.5)),
        ("sgd", {"weight_decay": 0.5}, (1 * 0.95 - 0.2) * 0.95 - 0.2),
        ("sgd", {"clip_norm": 0.5}, 1 - 0.1 * 2 * 0.5 * 2 / 6**0.5),  # the bias has a gradient of (1, 1)
        ("adam", {}, 0.8),
    ],
)
def test_two_steps_worked_out_by_hand(name, options, expected):
    state = push([[1.0]], models.optimizer(name, 0.1, **options), [([0], [[2.0]])] * 2)
    assert float(state.params.table.weight[0, 0]) == pytest.approx(expected, rel=1e-4)


def test_a_schedule_gets_the_step():
    state = push([[0.0]], models.optimizer("sgd", lambda step: 10.0**step), [([0], [[1.0]])] * 3)
    assert float(state.params.table.weight[0, 0]) == pytest.approx(-111)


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
    assert mixed.params.table.weight[0] == push(start, ftrl, steps, embedding_updates=updates).params.table.weight[0]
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


@pytest.fixture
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
    clone, vector = state.clone(), state.to_vector()
    jax.tree.map(lambda array: array.delete(), state)
    np.testing.assert_array_equal(clone.to_vector(), vector)


def test_replicas_are_averaged_with_exact_counters():
    replicas = [push([[1.0]], models.optimizer("momentum", 1.0), [([0], [[g]])]) for g in (1.0, 2.0, 6.0)]
    mean = models.TrainState.average(replicas)
    assert (float(mean.params.table.weight[0, 0]), mean.step.dtype, int(mean.step)) == (-2, jnp.int32, 1)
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
def test_twenty_runs_of_each_optimizer_give_the_same_bits():
    script = TESTS / "relu_network.py"
    fresh = [json.loads(subprocess.check_output([sys.executable, script], env=child_environment())) for _ in range(2)]
    for index, (name, options) in enumerate(OPTIMIZERS):
        runs = [*two_steps(name, options, 18), *(process[index] for process in fresh)]
        assert len(runs) == 20 and all(run == runs[0] for run in runs), name
        assert runs[0]["after"] != runs[0]["before"] and np.isfinite(runs[0]["losses"]).all()
    assert len({process["after"] for process in fresh[0]}) == len(OPTIMIZERS)
