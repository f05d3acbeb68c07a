"""Run a trained model on one device, without a `Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import numpy as np

from .._nn.embedding import declared_tables, gather_on_host, with_vectors, without_tables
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
        self._tables = declared_tables(model)
        arrays, static = eqx.partition(without_tables(model) if tables_on_host else model, eqx.is_array)
        # A mapped file's memory must not become JAX's own.
        self._arrays = jax.device_put(arrays, device, may_alias=not tables_on_host)
        self._program = jax.jit(
            functools.partial(_forward, static), static_argnums=3, compiler_options=compiler_options(device)
        )

    def __call__(self, batch: Mapping[str, np.ndarray], function: Forward | None = None) -> PyTree:
        """Compute `function(model, batch)`, by default `model(batch)`, as NumPy arrays."""
        if self._tables_on_host:
            vectors = [gather_on_host(table, batch) for table in self._tables]
        else:
            check_batch_ids(self._model, checked_batch(batch, lanes=1))
            vectors = None
        return jax.device_get(self._program(self._arrays, batch, vectors, function))


def _forward(
    static: PyTree, arrays: PyTree, batch: Batch, vectors: list[dict[str, jax.Array]] | None, function: Forward | None
) -> PyTree:
    model = eqx.combine(arrays, static)
    if vectors is not None:
        model = with_vectors(model, batch, vectors)
    with jax.default_matmul_precision(PRECISIONS["float32"]):
        return model(batch) if function is None else function(model, batch)
