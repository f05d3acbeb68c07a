"""Turn Shapley values into columns, in this process or on the executors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import LocalRows

from .._artifacts.background import read_background
from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays, Inputs
from .._assembly.targets.target import Target, linear
from .._base.errors import JobError
from .._tasks.registry import stored_target, task_of
from .shapley import MODEL_ROWS, Explainer

if TYPE_CHECKING:
    from .scorer import Scorer

MAX_ORDERS = 1024


@dataclass(frozen=True)
class Contributions:
    """A request for contributions. It holds the background, so that executors needn't read it."""

    background: Arrays
    orders: int
    seed: int

    @classmethod
    def of(cls, run: StoredRun, orders: int = 1, seed: int = 0) -> Contributions:
        if task_of(run.config).row_kind == "event":
            raise JobError("a run on events reads only each user's earlier items, so it has no columns to explain by.")
        for name, value, low, high in (("orders", orders, 1, MAX_ORDERS), ("seed", seed, 0, 2**63 - 1)):
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
                raise JobError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
        return cls(read_background(run, Inputs(run.transform).spec()), orders, seed)

    def schema(self, run: StoredRun) -> pa.Schema:
        target = stored_target(run)
        outputs = target.outputs or 1
        return _as_table(target, np.zeros(outputs), np.zeros((0, len(run.transform.columns), outputs))).schema

    def table(self, scorer: Scorer, source: LocalRows, start: RowLocation) -> pa.Table:
        model = functools.partial(_outputs_before_link, scorer)
        explainer = Explainer(scorer.target.inputs, model, self.background, self.orders, self.seed)
        return _as_table(scorer.target, explainer.base, explainer.values(scorer.stored(source, start)))


def _outputs_before_link(scorer: Scorer, stored: Arrays) -> np.ndarray:
    """Return logits, or numbers in their label's units, as float64 `(n, outputs)`."""
    target = scorer.target
    outputs = scorer.in_batches(target.inputs.batch(stored), None, (MODEL_ROWS,)).astype(np.float64)
    return np.column_stack([linear(part.link, own) for _, part, own in target.split_outputs(outputs)])


def _as_table(target: Target, base: np.ndarray, values: np.ndarray) -> pa.Table:
    columns = {"base": np.tile(base, (len(values), 1))}
    for index, name in enumerate(target.inputs.transform.columns):
        columns[f"contribution_{name}"] = values[:, index]
    names, arrays = zip(*(pair for name, own in columns.items() for pair in _by_label(target, name, own)), strict=True)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise JobError(f"two contributions would be called {repeated!r}. Rename a column or a label, and train again.")
    return pa.table(list(arrays), names=names)


def _by_label(target: Target, name: str, values: np.ndarray) -> Iterator[tuple[str, pa.Array]]:
    """Split values `(n, outputs)` into a column for each label. A label with classes has a list in each row."""
    for label, part, own in target.split_outputs(values):
        array = pa.array(own.ravel())
        if part.outputs is not None:
            array = pa.FixedSizeListArray.from_arrays(array, part.outputs)
        yield f"{name}_{label}" if label else name, array
