"""Build optimizers by name, and give groups of parameters their own optimizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from .._nn.names import first_matches, mask_leaves
from .._nn.types import PyTree, Tree
from .rules import RULES


class Rate(NamedTuple):
    """The state of the learning rate: the schedule's step, and the factor by which plateaus have reduced the rate."""

    steps: ArrayLike
    scale: ArrayLike


class State(NamedTuple):
    rate: Rate
    rule: PyTree


def optimizer(
    name: str,
    learning_rate: float | optax.Schedule,
    *,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
    **options: object,
) -> optax.GradientTransformation:
    """Build an optimizer by name.

    These are the update rules, for a weight `w` with the gradient `g`, at the learning rate `r` and in step `t`, which
    counts from 1. Other single letters are state, which starts at 0, and longer names are `options`.

    ```text
    sgd         w -= r g
    momentum    m = momentum m + g
                w -= r m                      or, with nesterov, w -= r (momentum m + g)
    adagrad     n += g^2                      n starts at initial_accumulator_value
                w -= r g / sqrt(n + eps)
    adadelta    v = rho v + (1 - rho) g^2
                d = g sqrt(u + eps) / sqrt(v + eps)
                u = rho u + (1 - rho) d^2
                w -= r d
    rmsprop     v = decay v + (1 - decay) g^2
                w -= r g / sqrt(v + eps)
    adam        m = b1 m + (1 - b1) g
                v = b2 v + (1 - b2) g^2
                w -= r (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
    nadam       as adam, with b1 m / (1 - b1^(t+1)) + (1 - b1) g / (1 - b1^t) in place of m / (1 - b1^t)
    adamax      m = b1 m + (1 - b1) g
                u = max(b2 u, |g| + eps)
                w -= r (m / (1 - b1^t)) / u
    adagrad_da  s += g
                n += g^2                      n starts at initial_accumulator_value
                w = -r shrink(s, l1 t) / (l2 t r + sqrt(n))
    ftrl        z += g + 2 l2_shrinkage w - ((n + g^2)^p - n^p) w / r        with p = -learning_rate_power
                n += g^2                      n starts at initial_accumulator_value
                w = -shrink(z, l1) / ((n^p + beta) / r + 2 l2)
    ```

    `shrink(x, a)` moves `x` towards 0 by `a`, and stops at 0.

    Args:
        name: One of sgd, momentum, adagrad, adagrad_da, adadelta, adam, adamax, nadam, rmsprop and ftrl.
        learning_rate: A number, or a function of the step.
        weight_decay: Decoupled weight decay. Each step subtracts `rate * weight_decay * w` from each weight `w`.
        clip_norm: If given, the gradients are first clipped to this global norm.
        **options: The options of the update rule, such as Adam's `b1`. docs/training.md lists them.

    Returns:
        An optax transformation.

    Raises:
        ValueError: If the name or an option is unknown, if an option's value is invalid, or if ftrl or adagrad_da is
            given a `weight_decay`.

    Examples:
        >>> sgd = models.optimizer("sgd", 0.25, clip_norm=2)
        >>> updates, _ = sgd.update(np.float32([10]), sgd.init(np.float32([0])))
        >>> updates.tolist()
        [-0.5]
    """
    if name not in RULES:
        raise ValueError(f"there is no optimizer {name!r}. Choose from: {', '.join(RULES)}.")
    rule = RULES[name]
    for key, value in options.items():
        _check_option(name, key, value)
    if weight_decay and rule.recomputes_weights:
        raise ValueError(
            f"{name} recomputes each weight from its state, which would undo weight_decay. Use its option l2."
        )
    init_rule = rule.make(1.0, **options).init

    def init(params: PyTree) -> State:
        return State(Rate(jnp.int32(0), jnp.float32(1)), init_rule(params))

    def update(gradients: PyTree, state: State, params: PyTree = None) -> tuple[PyTree, State]:
        steps, scale = state.rate
        rate = (learning_rate(steps) if callable(learning_rate) else learning_rate) * scale
        updates, rule_state = rule.make(rate, **options).update(gradients, state.rule, params)
        if weight_decay:
            updates = jax.tree.map(lambda u, w: u - rate * weight_decay * w, updates, params)
        return updates, State(Rate(optax.safe_increment(steps), scale), rule_state)

    return clipped(optax.GradientTransformation(init, update), clip_norm)


def _check_option(name: str, key: str, value: object) -> None:
    defaults = RULES[name].options
    if key not in defaults:
        listed = ", ".join(dict.fromkeys([*defaults, "weight_decay", "clip_norm"]))
        raise ValueError(f"the optimizer {name} has no option {key!r}. It has: {listed}.")
    is_flag = isinstance(defaults[key], bool)
    if not isinstance(value, int | float) or isinstance(value, bool) != is_flag:
        raise ValueError(f"{name}'s option {key} must be {'true or false' if is_flag else 'a number'}, not {value!r}.")


def grouped(
    default: optax.GradientTransformation,
    groups: Mapping[str, optax.GradientTransformation],
    *,
    clip_norm: float | None = None,
) -> optax.GradientTransformation:
    """Combine optimizers, so that each updates its own group of parameters.

    Args:
        default: The optimizer for the parameters that no pattern matches.
        groups: An optimizer for each pattern of parameter names. A pattern is a glob, such as `"*linear*"`, or the
            start of a path, such as `"deep.layers.0"`. The first pattern that matches wins.
        clip_norm: If given, the gradients of all groups together are first clipped to this global norm.

    Returns:
        An optax transformation. Its `init` raises `ValueError` if a pattern gets no parameter.

    Examples:
        >>> both = models.grouped(models.optimizer("sgd", 1.0), {"bias": models.optimizer("sgd", 0.5)})
        >>> ones = {"bias": np.float32(1), "weight": np.float32(1)}
        >>> updates, _ = both.update(ones, both.init(ones))
        >>> float(updates["bias"]), float(updates["weight"])
        (-0.5, -1.0)
    """
    rules = [*groups.values(), default]

    def split_by_group(tree: PyTree) -> list[PyTree]:
        group_of_leaf = first_matches(tree, list(groups))
        return [mask_leaves(tree, [group == index for group in group_of_leaf]) for index in range(len(rules))]

    def init(params: PyTree) -> list[PyTree]:
        return [rule.init(part) for rule, part in zip(rules, split_by_group(params), strict=True)]

    def update(gradients: PyTree, state: list[PyTree], params: PyTree = None) -> tuple[PyTree, list[PyTree]]:
        gradients = split_by_group(gradients)
        weights = [None] * len(rules) if params is None else split_by_group(params)
        results = [rule.update(gradients[index], state[index], weights[index]) for index, rule in enumerate(rules)]
        updates, states = zip(*results, strict=True)
        return eqx.combine(*updates), list(states)

    return clipped(optax.GradientTransformation(init, update), clip_norm)


def change_rates(state: Tree, change: Callable[[Rate], Rate]) -> Tree:
    """Apply `change` to the rate of every `optimizer` inside an optimizer's state."""
    return jax.tree.map(lambda x: change(x) if isinstance(x, Rate) else x, state, is_leaf=lambda x: isinstance(x, Rate))


@dataclass(frozen=True)
class Clipping:
    """An optax `update` that clips the gradients to a global norm, and then runs `inner`.

    It is a class so that the step can recognize it, and compute the norm itself when rows lie on several devices.
    """

    inner: optax.GradientTransformation
    norm: float

    def __call__(self, gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        gradients, _ = optax.clip_by_global_norm(self.norm).update(gradients, optax.EmptyState())
        return self.inner.update(gradients, state, params)


def clipped(inner: optax.GradientTransformation, norm: float | None) -> optax.GradientTransformation:
    """Add clipping to an optimizer. Unlike `optax.chain`, this keeps the state's layout, so a warm start can add it."""
    return inner if norm is None else optax.GradientTransformation(inner.init, Clipping(inner, norm))
