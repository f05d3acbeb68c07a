"""Score rows in this process."""

from __future__ import annotations

import bisect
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
BATCH_SIZES = (1, 8, 32, 128, 512, 4096)  # Batches are padded to one of these sizes, so that few programs are compiled.
# A tower always gets the same number of rows, so that a row's bits don't depend on the row count. On a CPU, few users
# at a time are no slower, and a single one waits less.
TOWER_ROWS = 512
USER_ROWS_ON_CPU = 8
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
        self.model_on_file = with_arrays(shapes, views_of(run.weights()))
        self._predictor = Predictor(self.model_on_file, device, tables_on_host=True)
        self._min_width = MIN_BAG_WIDTH

    @functools.cached_property
    def model(self) -> Body:
        """The complete model, with its embedding tables copied into JAX arrays."""
        return jax.tree.map(jnp.array, self.model_on_file)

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
        vectors = self.vectors(source, tower, start)
        return {VECTOR: pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])}

    def predict(self, source: LocalRows) -> Arrays:
        """Compute the results of `predict` as NumPy arrays."""
        return self.target.result_arrays(self.forward(self.target.inputs.batch(self.stored(source))))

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
        return self.in_batches(batch, function, BATCH_SIZES)

    def tower(self, batch: Arrays, tower: Tower) -> np.ndarray:
        """Compute a tower's vectors in batches of one size."""
        rows = USER_ROWS_ON_CPU if tower == "user" and self.device.platform == "cpu" else TOWER_ROWS
        return np.asarray(self.in_batches(batch, ONE_TOWER[tower], (rows,)))

    def vectors(self, source: LocalRows, tower: Tower, start: RowLocation = FIRST_ROW) -> np.ndarray:
        parts = stored_for_tower(self.target.inputs, source, columns_read(self.run, tower), start)
        return np.concatenate([self.forward(self.target.inputs.batch(part), ONE_TOWER[tower]) for part in parts])

    def in_batches(self, batch: Arrays, function: Function | None, sizes: Sequence[int]) -> Any:
        """Do as `forward` does, in batches that are padded to one of these sizes."""
        rows = len(batch["ids"])
        outputs = [self._predictor(self._padded(part, sizes), function) for part in _in_parts(batch, sizes[-1])]
        if len(outputs) == 1 and isinstance(outputs[0], np.ndarray):
            return outputs[0][:rows]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *outputs)

    def warm_up(self, longest_list: int) -> None:
        """Compile the model for every batch size. Shorter lists are padded to `longest_list` from now on."""
        self._min_width = max(self._min_width, longest_list)
        row = self.target.inputs.batch(self.stored([dict.fromkeys(self.run.transform.columns)]))
        for size in BATCH_SIZES:
            self.in_batches(row, None, (size,))

    def _padded(self, batch: Arrays, sizes: Sequence[int]) -> Arrays:
        """Pad the rows with zeros up to the next of `sizes`, and lists of no fixed length up to a power of two."""
        rows = len(batch["ids"])
        padded_rows = sizes[bisect.bisect_left(sizes, rows)]
        padded = dict(batch)
        for key, array in batch.items():
            width = array.shape[1]
            if key in self.target.inputs.variable_keys:
                width = 1 << (max(width, self._min_width) - 1).bit_length()
            if (padded_rows, width) != array.shape:
                padded[key] = np.zeros((padded_rows, width), array.dtype)
                padded[key][:rows, : array.shape[1]] = array
        return padded


def _in_parts(rows: Arrays, size: int = BATCH_SIZES[-1]) -> list[Arrays]:
    """Split the rows into batches of `size`. The last may be shorter, and there is always at least one."""
    count = len(next(iter(rows.values())))
    if count <= size:
        return [rows]
    return [take_rows(rows, slice(start, start + size)) for start in range(0, count, size)]
