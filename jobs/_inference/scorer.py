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
from tensorspan.models.internal import Batch, Body, Predictor, views_of, with_arrays

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays
from .._assembly.model import build_model
from .._assembly.targets.retrieval import item_tower, user_tower
from .._assembly.targets.target import concatenate_rows, take_rows
from .._tasks.registry import stored_target
from .towers import VECTOR, Tower, columns_read, stored_for_tower

ONE_TOWER = {"user": user_tower, "item": item_tower}
BATCH_SIZES = (1, 32, 512, 4096)  # Batches are padded to one of these sizes, so that few programs are compiled.
TOWER_ROWS = 512
MIN_BAG_WIDTH = 8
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
        self._on_file = with_arrays(shapes, views_of(run.weights()))
        self._predictor = Predictor(self._on_file, device, tables_on_host=True)

    @functools.cached_property
    def model(self) -> Body:
        """The complete model, with its embedding tables copied into JAX arrays."""
        return jax.tree.map(jnp.array, self._on_file)

    def results(
        self,
        source: LocalRows,
        tower: Tower | None,
        start: RowLocation = FIRST_ROW,
        coverage: CoverageCounter | None = None,
    ) -> dict[str, pa.Array]:
        """Compute the columns that `predict` adds or, with a `tower`, that tower's vectors."""
        if tower is None:
            batch = self.target.inputs.batch(self.stored(source, start, coverage))
            return self.target.results(self.forward(batch))
        vectors = self._vectors(source, columns_read(self.run, tower), tower, start)
        return {VECTOR: pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])}

    def stored(
        self, source: LocalRows, start: RowLocation = FIRST_ROW, coverage: CoverageCounter | None = None
    ) -> Arrays:
        """Encode the rows' features in the form of prepared data."""
        return self.target.inputs.pack(self.run.transform._applied(source, start, coverage))

    def observe(self, stored: Arrays) -> Arrays:
        """Run the model on labelled rows, and return the per-row arrays that the target's metrics need."""
        return concatenate_rows([self.target.observe(self.forward, part) for part in _in_parts(stored)])

    def forward(self, batch: Arrays, function: Function | None = None, /) -> Any:
        """Compute `function(model, batch)`, by default the model's outputs, for any number of rows."""
        return self._in_batches(batch, function, BATCH_SIZES)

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
            outputs.append(self._predictor(padded, function))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(batch["ids"])], *outputs)


def _in_parts(rows: Arrays, size: int = BATCH_SIZES[-1]) -> list[Arrays]:
    """Split the rows into batches of `size`. The last may be shorter, and there is always at least one."""
    starts = range(0, max(len(next(iter(rows.values()))), 1), size)
    return [take_rows(rows, slice(start, start + size)) for start in starts]


def _padded(key: str, array: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Pad the rows with zeros up to the next of `sizes`, and a bag's width up to a power of two."""
    rows, width = array.shape
    padded_rows = next(size for size in sizes if size >= rows)
    padded_width = width
    if key not in ("ids", "numbers"):  # The other keys are bags and their weights.
        padded_width = 1 << (max(width, MIN_BAG_WIDTH) - 1).bit_length()
    if (padded_rows, padded_width) == array.shape:
        return array
    padded = np.zeros((padded_rows, padded_width), array.dtype)
    padded[:rows, :width] = array
    return padded
