"""The optimizer that a config describes."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from tensorspan import models

from .._base.errors import JobError
from .._config.settings import Optimizer, Rule


def build_optimizer(settings: Optimizer, total_steps: int) -> Any:
    def one(rule: Rule, clip_norm: float | None = None) -> Any:
        rate = _schedule(settings, rule.rate, total_steps)
        return models.optimizer(rule.name, rate, weight_decay=rule.weight_decay, clip_norm=clip_norm, **rule.options)

    try:
        if not settings.groups:
            return one(settings, settings.clip_norm)
        groups = {pattern: one(rule) for pattern, rule in settings.groups.items()}
        return models.grouped(one(settings), groups, clip_norm=settings.clip_norm)
    except ValueError as error:
        raise JobError(f"[optimizer]: {error}") from None


def _schedule(settings: Optimizer, peak: float, total_steps: int) -> Any:
    warmup = settings.warmup_steps

    def rate(step: Any) -> Any:
        done = jnp.clip((step - warmup) / max(total_steps - warmup, 1), 0, 1)
        fall: dict[str, Any] = {
            "constant": 1,
            "linear": 1 - done,
            "cosine": (1 + jnp.cos(jnp.pi * done)) / 2,
            "exponential": 0.01**done,
        }
        return peak * jnp.minimum((step + 1) / (warmup + 1), 1) * fall[settings.schedule]

    return rate
