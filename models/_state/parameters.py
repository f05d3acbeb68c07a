"""List, replace, freeze and share a model's parameters by name."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .._nn.batch_norm import is_averages
from .._nn.embedding import declared_tables, without_tables
from .._nn.lazy_array import LazyArray
from .._nn.names import first_matches, map_named, mask_leaves, named_arrays, nodes_of, replace_nodes
from .._nn.types import Model, PyTree, Tree


def parameters(model: Model) -> dict[str, jax.Array]:
    """List a model's parameters by name.

    Args:
        model: An Equinox model, or any other pytree.

    Returns:
        Its float arrays by path. A path joins attributes, indices and keys with dots, as in `deep.layers.0.weight`.

    Examples:
        >>> list(models.parameters(models.MLP(4, [8], key=jax.random.key(0))))
        ['layers.0.weight', 'layers.0.bias', 'head.weight', 'head.bias']
    """
    return named_arrays(eqx.filter(model, _is_parameter))


def with_parameters(model: Tree, values: Mapping[str, ArrayLike]) -> Tree:
    """Replace some of a model's parameters.

    Args:
        model: The model, which is left unchanged.
        values: The new values, by the names that `parameters` gives. Each is cast to its parameter's dtype.

    Returns:
        A model with the new values.

    Raises:
        ValueError: If a name is unknown, or a value has the wrong shape.

    Examples:
        >>> model = models.MLP(4, [8], key=jax.random.key(0))
        >>> models.with_parameters(model, {"head.bias": [2.0]}).head.bias.tolist()
        [2.0]
    """
    known = parameters(model)
    for name, value in values.items():
        _check_known(name, known)
        if np.shape(value) != known[name].shape:
            raise ValueError(f"{name!r} has the shape {known[name].shape}, and the new value {np.shape(value)}.")
    return map_named(lambda name, old: jnp.asarray(values[name], old.dtype) if name in values else old, model)


@dataclass(frozen=True)
class Tie:
    """A placeholder for a shared parameter, which takes the value of the parameter named `source`."""

    source: str


class ParameterPartition:
    """Splits a model into its static part and the parameters that a `TrainState` holds, and marks the trained ones.

    Frozen parameters and batch norm's running statistics are held but not trained. A shared parameter is held once.
    """

    def __init__(self, model: Model, frozen: Sequence[str], shared: Mapping[str, str]) -> None:
        self._ties = _ties(model, shared)
        self._static = eqx.filter(self._tied(model), _is_parameter, inverse=True)
        params = self.params(model)
        structure = jax.tree.structure(params)
        patterns = [frozen] if isinstance(frozen, str) else list(frozen)

        # These trees have the structure of `params`, with a bool for each array.
        is_unfrozen = jax.tree.unflatten(
            structure, [match == len(patterns) for match in first_matches(params, patterns)]
        )
        averages = nodes_of(is_unfrozen, is_averages)
        is_trained = replace_nodes(is_unfrozen, is_averages, jax.tree.map(lambda _: False, averages))

        self.frozen_averages = [not (node.mean and node.variance) for node in averages]  # for each batch norm layer
        self._trained = jax.tree.leaves(is_trained)
        self._trained_without_tables = jax.tree.leaves(without_tables(is_trained))
        self.trained_tables = [index for index, table in enumerate(declared_tables(is_trained)) if table.weight]
        if not any(self._trained):
            raise ValueError("the model has no parameter that isn't frozen, so there is nothing to train.")

    def params(self, model: Model) -> PyTree:
        return eqx.filter(self._tied(model), _is_parameter)

    def trained(self, params: PyTree) -> PyTree:
        return mask_leaves(params, self._trained)

    def trained_without_tables(self, params: PyTree) -> PyTree:
        """Select the trained leaves from a result of `without_tables(params)`."""
        return mask_leaves(params, self._trained_without_tables)

    def model(self, params: PyTree) -> PyTree:
        """Rebuild the model from its parameters, and fill in the shared ones."""
        model = eqx.combine(params, self._static)
        arrays = named_arrays(params) if self._ties else {}
        return jax.tree.map(lambda leaf: arrays[leaf.source] if isinstance(leaf, Tie) else leaf, model)

    def _tied(self, model: Model) -> PyTree:
        return map_named(lambda name, array: Tie(self._ties[name]) if name in self._ties else array, model)


def _ties(model: Model, shared: Mapping[str, str]) -> dict[str, str]:
    """Map the name of each shared parameter to its source's. A name in `shared` may be a prefix of several."""
    known = parameters(model)
    shareable = parameters(without_tables(model))
    ties: dict[str, str] = {}
    for copy, source in shared.items():
        names = [name for name in known if name == copy or name.startswith(copy + ".")] or [copy]
        ties |= {name: source + name.removeprefix(copy) for name in names}
    for copy, source in ties.items():
        for name in (copy, source):
            _check_known(name, known)
            if name not in shareable:
                raise ValueError(f"{name!r} is a table that declares inputs. To share it, name them all on one table.")
        if source in ties or known[copy].shape != known[source].shape:
            raise ValueError(
                f"{copy!r} {known[copy].shape} can't share {source!r} {known[source].shape}. "
                "The source must have the same shape, and be no copy itself."
            )
    return ties


def _check_known(name: str, known: Mapping[str, jax.Array]) -> None:
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(name, known, 5, 0))
        raise ValueError(f"the model has no parameter {name!r}. The nearest are: {nearest}.")


def _is_parameter(leaf: object) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct | LazyArray):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return eqx.is_inexact_array(leaf)
