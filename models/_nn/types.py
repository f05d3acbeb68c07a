"""The type aliases that all of `models` shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

PyTree: TypeAlias = Any  # arrays in nested containers and modules, which JAX can flatten
Model: TypeAlias = PyTree  # a PyTree that the user's loss can call
Tree = TypeVar("Tree")  # a PyTree that comes back with the same structure

Array = jax.Array | np.ndarray
Batch = Mapping[str, Array]
Loss = Callable[[Model, Mapping[str, jax.Array], jax.Array | None], jax.Array]  # (model, batch, key) -> (n,)
