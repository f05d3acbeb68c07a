"""The table of update rules, by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import optax
from jax.typing import ArrayLike

from . import sparsifying


@dataclass(frozen=True)
class Rule:
    """An update rule, which `make(learning_rate, **options)` builds. Checkpoints store its state's fields by name."""

    make: Callable[..., optax.GradientTransformation]
    default_rate: float = 1e-3  # used when the config gives no learning rate
    recomputes_weights: bool = False  # whether it derives the weights from its state, undoing any weight decay

    @property
    def options(self) -> dict[str, object]:
        """The options that a user may set, with their defaults."""
        parameters = list(inspect.signature(self.make).parameters.values())[1:]
        return {p.name: p.default for p in parameters if not p.name.endswith(("dtype", "mask"))}


def _sgd(learning_rate: ArrayLike) -> optax.GradientTransformation:
    return optax.sgd(learning_rate)


def _momentum(learning_rate: ArrayLike, momentum: float = 0.9, nesterov: bool = False) -> optax.GradientTransformation:
    return optax.sgd(learning_rate, momentum, nesterov)


RULES = {
    "sgd": Rule(_sgd, 0.1),
    "momentum": Rule(_momentum, 0.01),
    "adagrad": Rule(optax.adagrad, 0.05),
    "adagrad_da": Rule(sparsifying.adagrad_da, 0.5, recomputes_weights=True),
    "adadelta": Rule(optax.adadelta, 1.0),
    "adam": Rule(optax.adam),
    "adamax": Rule(optax.adamax, 2e-3),
    "nadam": Rule(optax.nadam),
    "rmsprop": Rule(optax.rmsprop),
    "ftrl": Rule(sparsifying.ftrl, 0.5, recomputes_weights=True),
}
