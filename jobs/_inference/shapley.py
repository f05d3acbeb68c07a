"""Estimate Shapley values: how much each input column adds to a row's output, compared with background rows.

A walk starts at a background row and takes the explained row's columns one by one, in a random order. A column's
Shapley value is the mean change in the output at its step. Every order is also walked backwards, which makes the mean
exact for terms of one or two columns, and so for `lr` and `fm`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorspan.bridge.internal import columns_of

from .._assembly.inputs import Arrays, Inputs
from .._assembly.targets.target import take_rows

MODEL_ROWS = 512  # The model always gets this many rows, so that no row's bits depend on the other rows.
STEPS_AT_ONCE = 1 << 16  # Rows are explained in groups with about this many steps in all.


class Explainer:
    """Shapley values for `model`, a function from rows of prepared data to outputs `(n, outputs)`.

    `base` is the mean output of the background rows. Each of those gets `orders` pairs of walks, drawn from `seed`.
    """

    def __init__(
        self, inputs: Inputs, model: Callable[[Arrays], np.ndarray], background: Arrays, orders: int, seed: int
    ) -> None:
        self._model = model
        self._background = _as_matrices(background)
        self._background_outputs = model(background)
        self.base = self._background_outputs.mean(axis=0)

        columns = {name: index for index, name in enumerate(inputs.transform.columns)}
        in_order = np.tile(np.arange(len(columns), dtype=np.int32), (orders * len(self._background_outputs), 1))
        steps = np.random.default_rng(seed).permuted(in_order, axis=1)
        self._steps = np.concatenate([steps, len(columns) - 1 - steps])  # when each walk takes each column
        self._starts = np.arange(len(self._steps)) % len(self._background_outputs)  # each walk's background row

        # A feature of several columns changes when a walk has taken the last of them.
        steps_by_feature = {
            name: self._steps[:, [columns[column] for column in columns_of(inputs.features, [name])]].max(axis=1)
            for name in inputs.features
        }
        self._cell_steps = {
            key: np.column_stack([steps_by_feature[name] for name in names])
            for key, names in inputs.features_by_cell().items()
        }

    def values(self, stored: Arrays) -> np.ndarray:
        """Return each row's Shapley values, `(n, columns, outputs)`."""
        rows = _as_matrices({key: stored[key] for key in self._background})
        outputs = self._model(rows)
        values = np.empty((len(outputs), self._steps.shape[1], len(self.base)))
        size = max(STEPS_AT_ONCE // self._steps.size, 1)
        for start in range(0, len(outputs), size):
            group = slice(start, start + size)
            values[group] = self._of_group(take_rows(rows, group), outputs[group])
        return values

    def _of_group(self, rows: Arrays, outputs: np.ndarray) -> np.ndarray:
        width = {key: max(array.shape[1], self._background[key].shape[1]) for key, array in rows.items()}
        rows, background = (_padded(arrays, width) for arrays in (rows, self._background))

        # The model only runs after a step that changes a value, and not after the last, which reaches the row itself.
        is_change = self._changes(rows, background)
        changes = np.nonzero(is_change)  # rows, walks and steps, in this order
        is_first = (np.cumsum(is_change, axis=2) == 1)[is_change]
        is_last = np.roll(is_first, -1)
        after = outputs[changes[0]]
        between = np.flatnonzero(~is_last)
        for start in range(0, len(between), MODEL_ROWS):
            points = between[start : start + MODEL_ROWS]
            after[points] = self._model(self._mixed(rows, background, *(indices[points] for indices in changes)))
        before = np.where(is_first[:, None], self._background_outputs[self._starts[changes[1]]], np.roll(after, 1, 0))

        by_step = np.zeros((*is_change.shape, outputs.shape[1]))
        by_step[is_change] = after - before
        return np.take_along_axis(by_step, self._steps[None, :, :, None], axis=2).mean(axis=1)

    def _changes(self, rows: Arrays, background: Arrays) -> np.ndarray:
        """Return whether each step changes a value, as booleans `(n, walks, columns)`."""
        is_change = np.zeros((len(next(iter(rows.values()))), *self._steps.shape), bool)
        for key, steps in self._cell_steps.items():
            differs = rows[key][:, None] != background[key]
            if steps.shape[1] == 1:
                differs = differs.any(axis=2, keepdims=True)
            row, walk, cell = np.nonzero(differs[:, self._starts])
            is_change[row, walk, steps[walk, cell]] = True
        return is_change

    def _mixed(self, rows: Arrays, background: Arrays, row: np.ndarray, walk: np.ndarray, step: np.ndarray) -> Arrays:
        """Build the rows that these walks have reached after these steps."""
        return {
            key: np.where(steps[walk] <= step[:, None], rows[key][row], background[key][self._starts[walk]])
            for key, steps in self._cell_steps.items()
        }


def _as_matrices(rows: Arrays) -> Arrays:
    return {key: array if array.ndim == 2 else array[:, None] for key, array in rows.items()}


def _padded(rows: Arrays, width: dict[str, int]) -> Arrays:
    return {key: np.pad(array, [(0, 0), (0, width[key] - array.shape[1])]) for key, array in rows.items()}
