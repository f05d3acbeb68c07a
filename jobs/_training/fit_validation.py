"""Compute the validation loss and the metrics of a user's own model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from tensorspan import bridge, models
from tensorspan.models.internal import Batch, PyTree

from .._assembly.inputs import Arrays
from .._assembly.metrics.metric import Scores
from .._base.console import Console
from .._base.errors import JobError
from .process_group import ProcessGroup
from .sharded_map import EVALUATION_ROWS, for_each_row

LARGE_ROW_BYTES = 4 << 10  # Images and long windows are validated in the training's batch size, which fits in memory.


@dataclass(frozen=True)
class Validation:
    """The validation set of `fit`. Each metric gets the key `label` and the outputs of `forward`, for all `rows`."""

    rows: bridge.Dataset
    metrics: Mapping[str, Callable[[Any, Any], float]]
    label: str
    forward: Callable[[Any, Batch], Any] | None
    training_batch_size: int

    def scores(self, trainer: models.Trainer, params: PyTree, console: Console) -> Scores:
        structure = None

        def observe(batch: Arrays) -> Arrays:
            nonlocal structure
            observed = {"loss": trainer.losses(params, batch)}
            if self.metrics:
                outputs, structure = jax.tree.flatten(trainer.predict(params, batch, self.forward))
                observed["label"] = batch[self.label]
                observed |= {str(index): array for index, array in enumerate(outputs)}
            return observed

        has_large_rows = self.rows._view.row_bytes() > LARGE_ROW_BYTES
        batch_size = self.training_batch_size if has_large_rows else EVALUATION_ROWS
        rows = for_each_row(observe, self.rows, 1, ProcessGroup(), console, batch_size)
        scores = {"loss": float(rows.pop("loss").mean(dtype="float64"))}
        if structure is None or not math.isfinite(scores["loss"]):
            return scores
        labels = rows.pop("label")
        outputs = jax.tree.unflatten(structure, rows.values())
        return scores | {name: _number(name, metric(labels, outputs)) for name, metric in self.metrics.items()}


def _number(name: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise JobError(f"the metric {name!r} gave {value!r:.100} on the validation rows. It must give one finite number.")
