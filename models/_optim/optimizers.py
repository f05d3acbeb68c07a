"""Optimizers by name, and by group of parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from .._nn.names import first_matches, only
from .sparsifying import adagrad_da, ftrl


def _momentum(learning_rate: Any, momentum: float = 0.9, nesterov: bool = False) -> optax.GradientTransformation:
    return optax.sgd(learning_rate, momentum, nesterov)


RULES: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": lambda learning_rate: optax.sgd(learning_rate),
    "momentum": _momentum,
    "adagrad": optax.adagrad,
    "adagrad_da": adagrad_da,
    "adadelta": optax.adadelta,
    "adam": optax.adam,
    "adamax": optax.adamax,
    "nadam": optax.nadam,
    "rmsprop": optax.rmsprop,
    "ftrl": ftrl,
}


class Rate(NamedTuple):
    """The schedule's step, and the factor that plateaus have left on the rate."""

    steps: Any
    scale: Any


class State(NamedTuple):
    rate: Rate
    rule: Any


def optimizer(
    name: str,
    learning_rate: float | optax.Schedule,
    *,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
    **options: Any,
) -> optax.GradientTransformation:
    """sgd, momentum, adagrad, adagrad_da, adadelta, adam, adamax, nadam, rmsprop or ftrl, as an optax transformation.

    `learning_rate` is a number or a function of the step. `clip_norm` first scales the gradients down to that
    global norm. `weight_decay` takes `rate * weight_decay * w` off each weight, apart from the loss.
    docs/training.md has each rule's `options`. Raises `ValueError` for an unknown name or option.

    >>> adam = optimizer("adam", 1e-3, b2=0.99, clip_norm=10)
    """
    if name not in RULES:
        raise ValueError(f"there is no optimizer {name!r}. Choose from: {', '.join(RULES)}.")
    rule, parameters = RULES[name], inspect.signature(RULES[name]).parameters
    known = [key for key in parameters if key != "learning_rate" and not key.endswith(("dtype", "mask"))]
    for key, value in options.items():
        if key not in known:
            listed = ", ".join(dict.fromkeys([*known, "weight_decay", "clip_norm"]))
            raise ValueError(f"the optimizer {name} has no option {key!r}. It has: {listed}.")
        flag = isinstance(parameters[key].default, bool)
        if not isinstance(value, int | float) or isinstance(value, bool) != flag:
            raise ValueError(f"{name}'s option {key} must be {'true or false' if flag else 'a number'}, not {value!r}.")
    if weight_decay and name in ("ftrl", "adagrad_da"):
        raise ValueError(f"{name} works each weight out anew, which would undo weight_decay. Use its option l2.")
    start = rule(1.0, **options).init

    def init(params: Any) -> State:
        return State(Rate(jnp.int32(0), jnp.float32(1)), start(params))

    def update(gradients: Any, state: State, params: Any = None) -> tuple[Any, State]:
        steps, scale = state.rate
        rate = (learning_rate(steps) if callable(learning_rate) else learning_rate) * scale
        updates, inner = rule(rate, **options).update(gradients, state.rule, params)
        if weight_decay:
            updates = jax.tree.map(lambda u, w: u - rate * weight_decay * w, updates, params)
        return updates, State(Rate(optax.safe_increment(steps), scale), inner)

    return _clipped(optax.GradientTransformation(init, update), clip_norm)


def grouped(
    default: optax.GradientTransformation,
    groups: Mapping[str, optax.GradientTransformation],
    *,
    clip_norm: float | None = None,
) -> optax.GradientTransformation:
    """An optimizer for each pattern of parameter names, and `default` for the rest.

    A pattern is a glob, such as `"*linear*"`, or the start of a path, such as `"deep.layers.0"`. The first that
    matches wins, and one that gets no parameter raises `ValueError`. `clip_norm` is over all groups together.
    """
    rules = [*groups.values(), default]

    def parts(tree: Any) -> list[Any]:
        owners = first_matches(tree, list(groups))
        return [only(tree, [owner == index for owner in owners]) for index in range(len(rules))]

    def init(params: Any) -> list[Any]:
        return [rule.init(part) for rule, part in zip(rules, parts(params), strict=True)]

    def update(gradients: Any, state: list[Any], params: Any = None) -> tuple[Any, list[Any]]:
        weights = [None] * len(rules) if params is None else parts(params)
        results = [rule.update(*own) for rule, *own in zip(rules, parts(gradients), state, weights, strict=True)]
        return eqx.combine(*(updates for updates, _ in results)), [inner for _, inner in results]

    return _clipped(optax.GradientTransformation(init, update), clip_norm)


def change_rates(state: Any, change: Callable[[Rate], Rate]) -> Any:
    """Apply `change` to the rate of every `optimizer` inside an optimizer's state."""
    return jax.tree.map(lambda x: change(x) if isinstance(x, Rate) else x, state, is_leaf=lambda x: isinstance(x, Rate))


def _clipped(inner: optax.GradientTransformation, norm: float | None) -> optax.GradientTransformation:
    """Unlike a chain, this leaves the state's layout as it is, so clipping can be turned on for a warm start."""
    if norm is None:
        return inner

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return inner.update(optax.clip_by_global_norm(norm).update(gradients, optax.EmptyState())[0], state, params)

    return optax.GradientTransformation(inner.init, update)
