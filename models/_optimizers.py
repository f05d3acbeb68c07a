"""Optimizers by name."""

from __future__ import annotations

from typing import Any

import optax

RULES = {"adam": optax.adam, "adagrad": optax.adagrad, "sgd": optax.sgd}


def optimizer(name: str, learning_rate: float, **options: Any) -> optax.GradientTransformation:
    """The optax transformation called `name`: adam, adagrad or sgd. `options` are optax's own."""
    if name not in RULES:
        raise ValueError(f"there is no optimizer {name!r}. Choose from: {', '.join(RULES)}.")
    return RULES[name](learning_rate, **options)
