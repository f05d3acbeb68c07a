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
        raise ValueError(f"{name} works each weight out anew, which would undo weight_decay. Use its option l2.")
    start = rule.make(1.0, **options).init

    def init(params: PyTree) -> State:
        return State(Rate(jnp.int32(0), jnp.float32(1)), start(params))

    def update(gradients: PyTree, state: State, params: PyTree = None) -> tuple[PyTree, State]:
        steps, scale = state.rate
        rate = (learning_rate(steps) if callable(learning_rate) else learning_rate) * scale
        updates, rule_state = rule.make(rate, **options).update(gradients, state.rule, params)
        if weight_decay:
            updates = jax.tree.map(lambda u, w: u - rate * weight_decay * w, updates, params)
        return updates, State(Rate(optax.safe_increment(steps), scale), rule_state)

    return _clipped(optax.GradientTransformation(init, update), clip_norm)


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

    def parts(tree: PyTree) -> list[PyTree]:
        owners = first_matches(tree, list(groups))
        return [mask_leaves(tree, [group == index for group in owners]) for index in range(len(rules))]

    def init(params: PyTree) -> list[PyTree]:
        return [rule.init(part) for rule, part in zip(rules, parts(params), strict=True)]

    def update(gradients: PyTree, state: list[PyTree], params: PyTree = None) -> tuple[PyTree, list[PyTree]]:
        weights = [None] * len(rules) if params is None else parts(params)
        results = [
            rule.update(*arguments) for rule, *arguments in zip(rules, parts(gradients), state, weights, strict=True)
        ]
        return eqx.combine(*(updates for updates, _ in results)), [group_state for _, group_state in results]

    return _clipped(optax.GradientTransformation(init, update), clip_norm)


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
        clipped, _ = optax.clip_by_global_norm(self.norm).update(gradients, optax.EmptyState())
        return self.inner.update(clipped, state, params)


def _clipped(inner: optax.GradientTransformation, norm: float | None) -> optax.GradientTransformation:
    """Add clipping to an optimizer. Unlike `optax.chain`, this keeps the state's layout, so a warm start can add it."""
    return inner if norm is None else optax.GradientTransformation(inner.init, Clipping(inner, norm))
