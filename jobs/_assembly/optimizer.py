"""Build the optimizer and the learning-rate schedule that a config describes."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax

from tensorspan import models
from tensorspan.bridge._base.errors import suggestion
from tensorspan.models.internal import RULES, averaging

from .._base.errors import JobError
from .._config.sections import group_title, keys_of, unknown_key
from .._config.settings import Optimizer, Rule

TYPICAL_EPOCHS = 100  # With this unit, the average fits float32 from the first epoch to the millionth.


def check_optimizer(settings: Optimizer) -> None:
    known_options = [option for rule in RULES.values() for option in rule.options]
    tables = {"optimizer": settings} | {group_title(pattern): rule for pattern, rule in settings.groups.items()}
    for title, rule in tables.items():
        if rule.name not in RULES:
            raise JobError(f"[{title}] name can't be {rule.name!r}. {suggestion(rule.name, RULES)}")
        for key in rule.options:
            if key not in known_options:
                raise unknown_key(title, key, [*keys_of(type(rule)), *RULES[rule.name].options])
    build_optimizer(settings, epochs=1, steps_per_epoch=1)


def rule_defaults(rule: Rule) -> dict[str, object]:
    """Return the rate and every option of an update rule, with its defaults where the config has none."""
    defaults = RULES[rule.name].options
    options = {key: value for key, value in defaults.items() if value is not None and key not in keys_of(Rule)}
    return {"learning_rate": _peak_rate(rule)} | options | rule.options


def build_optimizer(settings: Optimizer, epochs: int, steps_per_epoch: int) -> optax.GradientTransformation:
    def build(rule: Rule, clip_norm: float | None = None) -> optax.GradientTransformation:
        rate = schedule(settings, _peak_rate(rule), epochs * steps_per_epoch)
        if settings.anneal:
            rate = _annealed(rate, steps_per_epoch)
        return models.optimizer(rule.name, rate, weight_decay=rule.weight_decay, clip_norm=clip_norm, **rule.options)

    try:
        if settings.groups:
            groups = {pattern: build(rule) for pattern, rule in settings.groups.items()}
            optimizer = models.grouped(build(settings), groups, clip_norm=settings.clip_norm)
        else:
            optimizer = build(settings, settings.clip_norm)
    except ValueError as error:
        raise JobError(f"[optimizer]: {error}") from None
    if settings.average:
        return averaging(optimizer, typical_steps=steps_per_epoch * TYPICAL_EPOCHS)
    return optimizer


def schedule(settings: Optimizer, peak: float, total_steps: int) -> optax.Schedule:
    """Return a schedule that warms up linearly to `peak`, and then decays as `settings.schedule` says."""
    warmup = settings.warmup_steps

    def rate(step: jax.Array) -> jax.Array:
        fraction_done = jnp.clip((step - warmup) / max(total_steps - warmup, 1), 0, 1)
        decay: dict[str, jax.Array | int] = {
            "constant": 1,
            "linear": 1 - fraction_done,
            "cosine": (1 + jnp.cos(jnp.pi * fraction_done)) / 2,
            "exponential": 0.01**fraction_done,
        }
        return peak * jnp.minimum((step + 1) / (warmup + 1), 1) * decay[settings.schedule]

    return rate


def _annealed(rate: optax.Schedule, steps_per_epoch: int) -> optax.Schedule:
    """Scale `rate` by a factor that falls from 2 to 0 in each epoch, so validated weights carry little batch noise."""
    return lambda step: rate(step) * (2 - (2 * (step % steps_per_epoch) + 1) / steps_per_epoch)


def _peak_rate(rule: Rule) -> float:
    return rule.learning_rate or RULES[rule.name].default_rate
