"""The average of the weights equals its definition, also for the rows of a sparse table."""

import equinox as eqx
import jax
import numpy as np
import pytest

from tensorspan import models
from tensorspan.models.internal import averaged_params, averaging, named_arrays, restarted_from_average

STEPS = 12


@pytest.mark.parametrize("updates", ["dense", "sparse"])
def test_each_step_has_its_share_of_the_average(updates):
    model = models.FM(models.FieldSpec(rows=60, ids=2, dim=4), key=jax.random.key(0))
    optimizer = averaging(models.optimizer("adam", 0.1, clip_norm=1), typical_steps=1000)
    trainer = models.Trainer(model, models.binary_loss, optimizer, embedding_updates=updates, frozen=["bias"])
    state = trainer.init(model)
    rng = np.random.default_rng(0)
    by_step = []
    for _ in range(STEPS):
        batch = {"ids": rng.integers(1, 60, (8, 2), np.int32), "numbers": np.zeros((8, 0), np.float32)}
        state, _ = trainer.step(state, trainer.prepare(batch | {"label": np.float32(rng.random(8) < 0.5)}))
        by_step.append({name: np.array(array) for name, array in named_arrays(trainer.collect(state.params)).items()})

    shares = np.diff(np.linspace(0, 1, STEPS + 1) ** 8)
    restarted = restarted_from_average(state)
    for name, found in named_arrays(trainer.collect(restarted.params)).items():
        expected = np.average([weights[name] for weights in by_step], axis=0, weights=shares)
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not eqx.tree_equal(restarted.params, state.params)
    assert eqx.tree_equal(averaged_params(restarted), restarted.params)
