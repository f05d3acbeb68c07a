"""The names of the types that all of `models` shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

PyTree: TypeAlias = Any  # arrays in any nest of containers and modules, as JAX flattens them
Model: TypeAlias = PyTree  # one that the user's loss can call
Tree = TypeVar("Tree")  # a PyTree that comes back with the same structure

Array = jax.Array | np.ndarray
Batch = Mapping[str, Array]
Loss = Callable[[Model, Mapping[str, jax.Array], jax.Array | None], jax.Array]  # model, batch and key to `(n,)`
