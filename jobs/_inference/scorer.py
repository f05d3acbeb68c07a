"""Score rows in this process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import CoverageCounter, LocalRows
from tensorspan.models.internal import (
    PRECISIONS,
    Batch,
    Body,
    check_alike,
    compiler_options,
    declared_tables,
    gather_on_host,
    map_named,
    named_arrays,
    views_of,
    with_vectors,
    without_tables,
)

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays
from .._assembly.model import build_model
from .._assembly.targets.registry import stored_target
from .._assembly.targets.retrieval import item_tower, user_tower
from .towers import VECTOR, Tower, columns_read, stored_for_tower

ONE_TOWER = {"user": user_tower, "item": item_tower}
SIZES = (1, 32, 512, 4096)  # Batches are padded to one of these sizes, so that few programs are compiled.
TOWER_ROWS = 512
LEAST_BAG = 8
FIRST_ROW = RowLocation(0)

Function = Callable[[Any, Batch], Any]  # a function of the model and a batch


class Scorer:
    """A run's model, ready to score rows.

    The embedding tables stay in the weights file, and only the rows that a batch looks up are sent to the device.
    """

    def __init__(self, run: StoredRun, device: jax.Device) -> None:
        self.run = run
        self.device = device
        self.target = stored_target(run)
        shapes = eqx.filter_eval_shape(build_model, self.target)
        views = views_of(run.weights())
        check_alike(views, named_arrays(shapes), "in the file", "in the model")
        self._on_file = map_named(lambda name, _: views[name], shapes)
        self._tables = declared_tables(self._on_file)
        self._dense = jax.device_put(without_tables(self._on_file), device, may_alias=False)
        self._forward = jax.jit(_with_vectors, static_argnums=3, compiler_options=compiler_options(device))

    @functools.cached_property
    def model(self) -> Body:
        """The complete model, with its embedding tables copied into JAX arrays."""
        return jax.tree.map(jnp.array, self._on_file)

    def results(
        self,
        source: LocalRows,
        tower: Tower | None,
        start: RowLocation = FIRST_ROW,
        gaps: CoverageCounter | None = None,
    ) -> dict[str, pa.Array]:
        """Compute the columns that `predict` adds or, with a `tower`, that tower's vectors."""
        if tower is None:
            return self.target.results(self.forward(self.target.inputs.batch(self.stored(source, start, gaps))))
        vectors = self._vectors(source, columns_read(self.run, tower), tower, start)
        return {VECTOR: pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])}

    def stored(self, source: LocalRows, start: RowLocation = FIRST_ROW, gaps: CoverageCounter | None = None) -> Arrays:
        """Encode the rows' features in the form of prepared data."""
        return self.target.inputs.pack(self.run.transform._applied(source, start, gaps))

    def observe(self, stored: Arrays) -> Arrays:
        """Run the model on labelled rows, and return the per-row arrays that the target's metrics need."""
        parts = [self.target.observe(self.forward, part) for part in _in_parts(stored)]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def forward(self, batch: Arrays, function: Function | None = None, /) -> Any:
        """Compute `function(model, batch)`, by default the model's outputs, for any number of rows."""
        return self._in_batches(batch, function, SIZES)

    def tower(self, batch: Arrays, tower: Tower) -> np.ndarray:
        """Compute a tower's vectors in batches of one size, so that a row's bits don't depend on the row count."""
        return np.asarray(self._in_batches(batch, ONE_TOWER[tower], (TOWER_ROWS,)))

    def _vectors(self, source: LocalRows, columns: Sequence[str], tower: Tower, start: RowLocation) -> np.ndarray:
        parts = stored_for_tower(self.target.inputs, source, columns, start)
        return np.concatenate([self.forward(self.target.inputs.batch(part), ONE_TOWER[tower]) for part in parts])

    def _in_batches(self, batch: Arrays, function: Function | None, sizes: Sequence[int]) -> Any:
        outputs = []
        for part in _in_parts(batch, sizes[-1]):
            padded = {key: _padded(key, array, sizes) for key, array in part.items()}
            vectors = [gather_on_host(table, padded) for table in self._tables]
            outputs.append(jax.device_get(self._forward(self._dense, padded, vectors, function)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(batch["ids"])], *outputs)


def forward(model: Body, batch: Batch, function: Function | None = None) -> Any:
    """Call `function(model, batch)`, by default `model(batch)`, with matrix products in float32 precision."""
    with jax.default_matmul_precision(PRECISIONS["float32"]):
        return model(batch) if function is None else function(model, batch)


def _with_vectors(dense: Body, batch: Batch, vectors: list[dict[str, jax.Array]], function: Function | None) -> Any:
    return forward(with_vectors(dense, batch, vectors), batch, function)


def _in_parts(rows: Arrays, size: int = SIZES[-1]) -> list[Arrays]:
    """Split the rows into batches of `size`. The last may be shorter, and there is always at least one."""
    starts = range(0, max(len(next(iter(rows.values()))), 1), size)
    return [{key: array[start : start + size] for key, array in rows.items()} for start in starts]


def _padded(key: str, array: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Pad the rows with zeros up to the next of `sizes`, and a bag's width up to a power of two."""
    rows, width = array.shape
    padded_rows = next(size for size in sizes if size >= rows)
    is_bag = key not in ("ids", "numbers")
    padded_width = 1 << (max(width, LEAST_BAG) - 1).bit_length() if is_bag else width
    if (padded_rows, padded_width) == array.shape:
        return array
    padded = np.zeros((padded_rows, padded_width), array.dtype)
    padded[:rows, :width] = array
    return padded
