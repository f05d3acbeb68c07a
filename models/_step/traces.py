"""Hash what a loss and an optimizer compute, from the jaxprs that JAX traces from them.

A jaxpr has every operation and every constant that a function uses, wherever they come from. The hash covers no names
or line numbers, so equal code has the same hash in another process, given the same versions of the libraries.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.extend import core

from .._nn.types import Batch, Loss, Model, PyTree
from .._state.parameters import ParameterPartition
from .lookups import checked_batch
from .step import Step


class Traces:
    """Hashes the parts of a training setup. It takes `Trainer`'s arguments, and only traces, so it needs no device."""

    def __init__(
        self,
        model: Model,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        frozen: Sequence[str],
        shared: Mapping[str, str] | None,
    ) -> None:
        self._partition = ParameterPartition(model, frozen, shared or {})
        self._step = Step(self._partition, loss, optimizer, seed=0, precision="float32")
        self._shapes = jax.eval_shape(self._step.init, self._partition.params(model))

    def loss_sha256(self, rows: Mapping[str, np.ndarray]) -> str:
        """Hash the loss and its gradients, which also reflect the model's static, frozen and shared parts."""

        def gradients(params: PyTree, batch: dict[str, jax.Array]) -> PyTree:
            def total(trained: PyTree) -> jax.Array:
                model = self._partition.model(eqx.combine(trained, params))
                return self._step.losses(model, batch, jax.random.key(0)).sum()

            return jax.value_and_grad(total)(self._partition.trained(params))

        return _sha256(gradients, self._shapes.params, checked_batch(rows, lanes=1))

    def optimizer_sha256(self) -> str:
        """Hash the optimizer's `init` and its `update`, which includes its schedule."""
        optimizer = self._step.optimizer

        def first_and_next(params: PyTree, state: PyTree) -> PyTree:
            return optimizer.init(params), optimizer.update(params, state, params)

        return _sha256(first_and_next, self._partition.trained(self._shapes.params), self._shapes.optimizer)

    def validation_loss_sha256(self, rows: Mapping[str, np.ndarray]) -> str:
        """Hash the loss as validation computes it, without a random key."""
        return self.outputs_sha256(rows, self._step.losses)

    def outputs_sha256(self, rows: Mapping[str, np.ndarray], function: Callable[[Any, Any], PyTree] | None) -> str:
        """Hash `function(model, rows)`, by default `model(rows)`."""

        def outputs(params: PyTree, batch: Batch) -> PyTree:
            model = self._partition.model(params)
            return function(model, batch) if function else model(batch)

        return _sha256(outputs, self._shapes.params, checked_batch(rows, lanes=1))


def _sha256(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    digest = hashlib.sha256()
    for piece in _describe(jax.make_jaxpr(function)(*arguments)):
        digest.update(f"{piece}\n".encode())
    return digest.hexdigest()


def _describe(value: Any) -> Iterator[object]:
    """Yield a description of a jaxpr or of an equation's parameter. JAX's own text omits the values of constants."""
    if isinstance(value, core.ClosedJaxpr):
        yield from _describe_jaxpr(value.jaxpr)
        yield from map(_describe_array, value.consts)
    elif isinstance(value, core.Jaxpr):
        yield from _describe_jaxpr(value)
    elif isinstance(value, tuple | list):
        yield len(value)
        for item in value:
            yield from _describe(item)
    elif not callable(value):
        yield re.sub(r"\b0x[0-9a-f]+", "", repr(value))


def _describe_jaxpr(program: core.Jaxpr) -> Iterator[object]:
    numbers: dict[core.Var, int] = {}

    def named(variable: core.Var | core.Literal) -> object:
        if isinstance(variable, core.Literal):
            return _describe_array(variable.val)
        return numbers.setdefault(variable, len(numbers)), variable.aval.str_short()

    yield [named(variable) for variable in (*program.constvars, *program.invars)]
    for equation in program.eqns:
        yield equation.primitive.name, [named(variable) for variable in (*equation.invars, *equation.outvars)]
        for name in sorted(equation.params.keys() - {"name"}):
            yield name
            yield from _describe(equation.params[name])
    yield [named(variable) for variable in program.outvars]


def _describe_array(value: Any) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
