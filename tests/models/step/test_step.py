import functools

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from zoo import programs_run

from tensorspan import models

ROWS, FIELDS, NUMBERS = 40, 3, 2
SGD = optax.sgd(0.5)
ADAM = optax.chain(optax.clip_by_global_norm(0.05), optax.adam(0.01))


def deepfm(rows=ROWS, **options):
    spec = models.FieldSpec(rows, FIELDS, NUMBERS, dim=4)
    return models.DeepFM(spec, key=jax.random.key(0), **{"hidden": (8, 8)} | options)


@functools.cache
def trainer_for(optimizer=SGD, dropout=0.0, **options):
    """Share a trainer, and so its compiled programs, between tests. Return it with its first state."""
    model = deepfm(dropout=dropout)
    trainer = models.Trainer(model, models.binary_loss, optimizer, **options)
    return trainer, trainer.init(model)


def draw(size=32, seed=0, high=ROWS):
    rng = np.random.default_rng(seed)
    return {
        "ids": rng.integers(1, high, (size, FIELDS)).astype(np.int32),
        "numbers": rng.standard_normal((size, NUMBERS), np.float32),
        "label": rng.integers(0, 2, size).astype(np.float32),
    }


def train(batches, optimizer=SGD, embedding_updates="dense", **options):
    trainer, state = trainer_for(optimizer, embedding_updates=embedding_updates, **options)
    state = state.clone()
    for batch in batches:
        state, loss = trainer.step(state, trainer.prepare(batch))
    return jax.device_get(state), float(loss)


def plain_step(model, batch):
    """Return the weights after a step of `SGD` on the mean loss, and that loss."""
    loss, gradients = jax.jit(jax.value_and_grad(lambda m: models.binary_loss(m, batch, None).mean()))(model)
    return jax.tree.map(lambda w, g: np.asarray(w) - 0.5 * np.asarray(g), model, gradients), float(loss)


def assert_close(actual, expected, atol=2e-6):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=atol)


@pytest.mark.parametrize("updates", ["dense", "sparse"])
def test_a_step_follows_the_plain_gradient_of_the_mean_loss(updates):
    expected, loss = plain_step(deepfm(), draw())
    state, reported = train([draw()], embedding_updates=updates)
    assert reported == pytest.approx(loss, rel=1e-5)
    assert_close(state.params, expected)


@pytest.mark.slow
def test_so_does_a_step_with_products_that_are_large_enough_for_other_kernels():
    model, batch = deepfm(hidden=(400, 400)), draw(1024)
    trainer = models.Trainer(model, models.binary_loss, SGD, embedding_updates="sparse")
    state, _ = trainer.step(trainer.init(model), trainer.prepare(batch))
    assert_close(state.params, plain_step(model, batch)[0])


def test_sparse_and_dense_adam_agree_when_every_row_is_touched():
    every_row = np.resize(np.arange(1, ROWS, dtype=np.int32), (32, FIELDS))
    batches = [draw(seed=seed) | {"ids": every_row} for seed in range(3)]
    sparse, dense = (train(batches, ADAM, updates)[0] for updates in ("sparse", "dense"))
    assert_close(sparse, dense)


def test_untouched_rows_keep_their_weights_and_optimizer_state():
    first, second = draw(), draw(seed=1, high=10)
    before, after = (train(batches, ADAM, "sparse")[0] for batches in ([first], [first, second]))
    for pick in (lambda s: s.params, lambda s: s.optimizer[1][0].mu, lambda s: s.optimizer[1][0].nu):
        old, new = pick(before).fields.embedding.weight, pick(after).fields.embedding.weight
        np.testing.assert_array_equal(old[10:], new[10:])
        assert (old[1:10] != new[1:10]).all()


@pytest.mark.parametrize("updates", ["dense", "sparse"])
def test_invalid_rows_and_padding_train_nothing(updates):
    real = draw(16, high=20)
    real["ids"][:4, 0] = 0
    filler = draw(16, seed=1) | {"ids": np.full((16, FIELDS), 30, np.int32)}
    padded = {name: np.concatenate([real[name], filler[name]]) for name in real} | {"_valid": np.arange(32) < 16}
    expected, loss = plain_step(deepfm(), real)
    state, padded_loss = train([padded], embedding_updates=updates)
    assert padded_loss == pytest.approx(loss)
    assert_close(state.params, expected)
    before = np.asarray(deepfm().fields.embedding.weight)
    np.testing.assert_array_equal(state.params.fields.embedding.weight[[0, 30]], before[[0, 30]])


def test_the_step_compiles_once_reuses_its_buffers_and_copies_no_table():
    traces = []

    def loss(model, batch, key):
        traces.append(1)
        return models.binary_loss(model, batch, key)

    model = deepfm(rows=500_000)
    trainer = models.Trainer(model, loss, optax.adam(0.01))
    state = first = trainer.init(model)
    for high in (5, 500_000, 100):
        inputs = trainer.prepare(draw(high=high))
        state, _ = trainer.step(state, inputs)
    assert len(traces) == 1
    assert first.params.fields.embedding.weight.is_deleted() and not model.fields.embedding.weight.is_deleted()
    with programs_run(trainer) as calls:
        trainer.step(state, inputs)
    assert len(calls) == 3
    for program, arguments, options in calls:
        memory = program.lower(*arguments, **options).compile().memory_analysis()
        assert memory.temp_size_in_bytes < model.fields.linear.weight.nbytes / 10


def test_dropout_follows_the_seed():
    first, again, other = (train([draw()], dropout=0.5, seed=seed)[0] for seed in (0, 0, 1))
    assert first.equals(again) and not first.equals(other)


@pytest.mark.parametrize("bad", [ROWS, -1, 2**32 + 1])
def test_an_id_outside_the_table_is_named(bad):
    batch = draw()
    batch["ids"] = batch["ids"].astype(np.int64)
    batch["ids"][7, 2] = bad
    with pytest.raises(IndexError, match=rf"holds {bad} at \[7, 2\]"):
        train([batch])


def test_a_lookup_that_was_not_declared_is_refused():
    class Shifted(eqx.Module):
        table: models.Embedding

        def __call__(self, batch, key=None):
            return self.table(batch["ids"] - 1).sum((1, 2))

    model = Shifted(models.Embedding(ROWS, 4, key=jax.random.key(0), inputs=["ids"]))
    trainer = models.Trainer(model, models.binary_loss, SGD)
    with pytest.raises(ValueError, match="called with other ids"):
        trainer.step(trainer.init(model), trainer.prepare(draw()))


def test_sizes_that_do_not_fit_the_lanes_are_refused():
    with pytest.raises(ValueError, match="power of two"):
        train([], lanes=6)
    with pytest.raises(ValueError, match="multiple of 8"):
        train([draw(12)])


def test_weights_round_trip_and_must_fit():
    trained = train([draw()])[0].params
    data = b"".join(models.to_chunks(trained))
    jax.tree.map(np.testing.assert_array_equal, models.from_bytes(deepfm(), data), trained)
    with pytest.raises(ValueError, match=r"'fields\.embedding\.weight' is float32 \(40, 4\)"):
        models.from_bytes(eqx.filter_eval_shape(deepfm, rows=41), data)


def test_bfloat16_rounds_the_products_and_keeps_float32_weights():
    exact, rounded = train([draw(256)])[0], train([draw(256)], precision="bfloat16")[0]
    assert {leaf.dtype for leaf in jax.tree.leaves(rounded.params)} == {np.dtype("float32")}
    assert not rounded.equals(exact)
    assert_close(rounded, exact, atol=3e-3)


def test_a_sum_over_a_narrow_product_is_right_in_a_large_batch():
    """With its default options, jaxlib 0.10.2 gets the rows after the first 32,768 wrong."""
    rng, model = np.random.default_rng(0), deepfm()
    matrix, x = rng.random((3, 3), np.float32), rng.random((40_000, 3), np.float32)
    trainer = models.Trainer(model, models.binary_loss, optax.sgd(0.1), lanes=1)
    found = trainer.predict(
        trainer.init(model).params,
        draw(len(x)) | {"x": x},
        lambda model, batch: jax.vmap(lambda row: ((matrix @ row) ** 2).sum())(batch["x"]),
    )
    np.testing.assert_allclose(found, ((x @ matrix.T) ** 2).sum(1), rtol=1e-5)
