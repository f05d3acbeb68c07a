"""Two steps of a seeded 20-200-2 ReLU network. As a script, it prints one run of each optimizer."""

import json

import equinox as eqx
import jax
import numpy as np
import optax

from tensorspan import models

NAMES = ["sgd", "momentum", "adagrad", "adagrad_da", "adadelta", "adam", "adamax", "nadam", "rmsprop", "ftrl"]
OPTIMIZERS = [*((name, {}) for name in NAMES), ("momentum", {"nesterov": True}), ("rmsprop", {"centered": True})]


def network():
    return eqx.nn.MLP(20, 2, 200, 1, key=jax.random.key(0))


def loss(model, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(batch["x"]), batch["y"])


def two_steps(name, options, runs):
    model = network()
    trainer = models.Trainer(model, loss, models.optimizer(name, 0.01, **options))
    first_state = trainer.init(model)
    for _ in range(runs):
        rng, state, losses = np.random.default_rng(0), first_state.clone(), []
        before = models.weights_sha256(state.params)
        for _ in range(2):
            batch = {"x": rng.standard_normal((64, 20), np.float32), "y": rng.integers(2, size=64)}
            state, value = trainer.step(state, trainer.prepare(batch))
            losses.append(float(value))
        yield {"losses": losses, "before": before, "after": models.weights_sha256(state.params)}


if __name__ == "__main__":
    models.configure()
    print(json.dumps([next(two_steps(name, options, 1)) for name, options in OPTIMIZERS]))
