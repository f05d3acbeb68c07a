"""The config's [optimizer] reaches the step."""

import jax
import numpy as np
import optax
import pytest
from support import TESTS

from tensorspan import jobs, models
from tensorspan.jobs._assembly.optimizer import build_optimizer, schedule
from tensorspan.jobs._config.config import read_config

FALLS = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: np.cos(np.pi * done / 2) ** 2,
    "exponential": lambda done: 100.0**-done,
}


def factors(name):
    """The share of the peak rate in each of 12 steps, of which 3 warm up."""
    return [1 / 4, 2 / 4, 3 / 4] + [FALLS[name](done / 9) for done in range(9)]


@pytest.mark.parametrize("name", FALLS)
def test_a_schedule_warms_up_and_then_falls(name):
    settings = read_config({"optimizer": {"warmup_steps": 3, "schedule": name}}).optimizer
    rate = schedule(settings, peak=2, total_steps=12)
    assert np.asarray(rate(np.arange(12))) == pytest.approx([2 * factor for factor in factors(name)], rel=1e-5)


def test_each_step_is_as_long_as_the_clipping_the_warm_up_and_the_schedule_say(tmp_path, monkeypatch):
    def weights(state):
        return np.concatenate([np.array(array, np.float64).ravel() for array in jax.tree.leaves(state.params)])

    def measuring(trainer, state, inputs):
        before = weights(state)
        state, loss = step(trainer, state, inputs)
        lengths.append(np.linalg.norm(weights(state) - before))
        return state, loss

    lengths = []
    step = models.Trainer.step
    monkeypatch.setattr(models.Trainer, "step", measuring)
    optimizer = {"name": "sgd", "learning_rate": 20, "clip_norm": 1e-3, "warmup_steps": 3, "schedule": "cosine"}
    optimizer["anneal"] = False
    train = {"epochs": 2, "batch_size": 16, "patience": 0}  # 81 rows, so 12 steps
    jobs.train(TESTS / "fixtures" / "run-1" / "data", tmp_path, {"optimizer": optimizer, "train": train})
    assert lengths == pytest.approx([20 * 1e-3 * factor for factor in factors("cosine")], rel=1e-3)


def test_a_rules_options_its_default_rate_and_the_decay_give_optaxs_updates():
    settings = read_config({"optimizer": {"name": "nadam", "b1": 0.5, "weight_decay": 0.3, "anneal": False}}).optimizer
    weights = np.float32([1, -2])

    def second_update(optimizer):
        _, state = optimizer.update(np.float32([3, 1]), optimizer.init(weights), weights)
        return optimizer.update(np.float32([-1, 2]), state, weights)[0]

    expected = second_update(optax.nadamw(1e-3, b1=0.5, weight_decay=0.3))
    np.testing.assert_allclose(second_update(build_optimizer(settings, 1, 10)), expected, rtol=1e-5)


def test_an_annealed_rate_falls_from_twice_its_value_in_each_epoch():
    optimizer = build_optimizer(read_config({"optimizer": {"name": "sgd", "anneal": True}}).optimizer, 2, 4)
    state = optimizer.init(np.float32(0))
    rates = []
    for _ in range(8):
        update, state = optimizer.update(np.float32(-1), state)
        rates.append(float(update))
    assert rates == pytest.approx([0.175, 0.125, 0.075, 0.025] * 2)
