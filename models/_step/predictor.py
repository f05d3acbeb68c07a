"""Run a trained model on one device, without a `Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._nn.embedding import HostTable, declared_tables, with_vectors, without_tables
from .._nn.types import Batch, Model, PyTree
from .lookups import check_batch_ids, checked_batch
from .runtime import compiler_options
from .step import PRECISIONS

Forward = Callable[[Model, Batch], PyTree]  # It must be hashable, since each has its own compiled program.


class Predictor:
    """A jitted model for inference, whose matrix products have float32 precision.

    With `tables_on_host`, the declared tables stay NumPy arrays, which may be memory-mapped, and only the rows that a
    batch looks up go to the device. Otherwise the whole model goes there, and each batch is checked as in training.
    """

    def __init__(self, model: Model, device: jax.Device, *, tables_on_host: bool) -> None:
        self._model = model
        self._tables_on_host = tables_on_host
        self._tables = [HostTable(table.weight, table.inputs, table.padding_id) for table in declared_tables(model)]
        arrays, static = eqx.partition(without_tables(model) if tables_on_host else model, eqx.is_array)
        # A mapped file's memory must not become JAX's own.
        arrays = jax.device_put(arrays, device, may_alias=not tables_on_host)
        self._leaves, structure = jax.tree.flatten(arrays)  # Flattening modules at each call would take long.
        self._program = jax.jit(
            functools.partial(_forward, static, structure), static_argnums=3, compiler_options=compiler_options(device)
        )

    def __call__(self, batch: Mapping[str, np.ndarray], function: Forward | None = None) -> PyTree:
        """Compute `function(model, batch)`, by default `model(batch)`, as NumPy arrays."""
        if self._tables_on_host:
            vectors = [table.gather(batch) for table in self._tables]
        else:
            check_batch_ids(self._model, checked_batch(batch, lanes=1))
            vectors = None
        outputs = self._program(self._leaves, batch, vectors, function)
        return np.asarray(outputs) if isinstance(outputs, jax.Array) else jax.device_get(outputs)


def _forward(
    static: PyTree,
    structure: Any,
    leaves: list[jax.Array],
    batch: Batch,
    vectors: list[dict[str, jax.Array]] | None,
    function: Forward | None,
) -> PyTree:
    model = eqx.combine(jax.tree.unflatten(structure, leaves), static)
    if vectors is not None:
        model = with_vectors(model, batch, vectors)
    with jax.default_matmul_precision(PRECISIONS["float32"]):
        return model(batch) if function is None else function(model, batch)
