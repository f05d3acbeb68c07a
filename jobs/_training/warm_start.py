"""Carry an earlier run's state over to a model whose vocabularies and classes have grown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from tensorspan import models
from tensorspan.models.internal import LazyArray, PyTree, named_arrays, with_arrays

from .._artifacts.run import StoredRun
from .._assembly.inputs import Inputs
from .._assembly.targets.target import Target
from .._base.errors import JobError
from .checkpoints import Checkpoints

AnyArray = np.ndarray | jax.Array | LazyArray

TABLES = ("embedding", "linear")


class RowMapping(NamedTuple):
    """Where a feature's `rows` old table rows go. `added` has, for each new id, the id that its value had before."""

    old_start: int
    new_start: int
    rows: int
    added: np.ndarray


def warm_start_state(
    parent: StoredRun,
    parent_target: Target,
    checkpoints: Checkpoints,
    steps: int,
    trainer: models.Trainer,
    model: PyTree,
    target: Target,
    new_id_rate: float,
) -> models.TrainState:
    """Load the earlier run's state, and grow it to the shapes of `model`.

    Known ids keep their rows and their optimizer state. A new id starts from the row that its value used while it was
    unseen, so the model begins with the earlier one's predictions. `checkpoints` are the earlier run's, and `steps`
    names the one to load. If the optimizer has `row_rates`, those of new ids become `new_id_rate`, and all others 1.
    """
    inputs = target.inputs
    saved = checkpoints.open(steps)
    layout = trainer.shapes.layout()
    parameter_of = {part.name: part.parameter for part in layout}
    row_rates = {part.name for part in layout if part.slot == "row_rates"}

    def mapping(owner: str, old_start: int, new_start: int) -> RowMapping:
        added = inputs.transform._earlier_ids(owner, parent.transform)
        return RowMapping(old_start, new_start, parent.transform.sizes[owner], added)

    # When a feature's range of the main tables grows, the ranges after it move.
    main_table_mappings = [
        mapping(owner, start, inputs.starts[owner]) for owner, start in Inputs(parent.transform).starts.items()
    ]
    mappings = dict.fromkeys((f"fields.{table}.weight" for table in TABLES), main_table_mappings)
    for owner in set(inputs.owners.values()) - inputs.starts.keys():
        mappings |= {f"fields.tables.{owner}.{table}.weight": [mapping(owner, 0, 0)] for table in TABLES}

    outputs = _output_indices(parent_target, target)

    def carry_over(name: str, new: AnyArray) -> AnyArray:
        if name not in saved.arrays:
            raise JobError(
                f"{parent.folder.shown} has no state for {name!r}, so it had another optimizer, other groups or "
                "more frozen layers. Leave [optimizer] as it was, apart from its numbers."
            )
        if name in row_rates:
            return _row_rates(new, mappings.get(parameter_of[name] or "", []), new_id_rate)
        saved_array: AnyArray = saved.arrays[name]
        if parameter_of[name] in mappings and len(saved_array) != len(new):
            saved_array = _grown(saved_array, (len(new), *saved_array.shape[1:]), mappings[parameter_of[name] or ""])
        if saved_array.shape != new.shape:
            saved_array = _with_new_classes(saved_array, new, outputs, is_weight=name.startswith("params."))
        return saved_array

    fresh = trainer._unplaced(model)
    state = with_arrays(fresh, {name: carry_over(name, array) for name, array in named_arrays(fresh).items()})
    return checkpoints.place_loaded(trainer, state, saved)


def _grown(old: AnyArray, shape: tuple[int, ...], mappings: Sequence[RowMapping]) -> LazyArray:
    """Return a lazy table of the new `shape`, whose rows are copied from the old table `old` as `mappings` say."""

    def read(start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, *shape[1:]), old.dtype)
        for mapping in mappings:
            first_id = max(start - mapping.new_start, 0)
            stop_id = min(stop - mapping.new_start, mapping.rows + len(mapping.added))
            ids = np.arange(first_id, stop_id)
            kept = ids[ids < mapping.rows]
            added = ids[ids >= mapping.rows]
            for new_ids, old_ids in ((kept, kept), (added, mapping.added[added - mapping.rows])):
                if len(new_ids):
                    rows[mapping.new_start - start + new_ids] = _take_rows(
                        old, mapping.old_start + old_ids.astype(np.int64)
                    )
        return rows

    return LazyArray(shape, np.dtype(old.dtype), read)


def _row_rates(like: AnyArray, mappings: Sequence[RowMapping], new_id_rate: float) -> np.ndarray:
    rates = np.ones(like.shape, like.dtype)
    for mapping in mappings:
        first_new = mapping.new_start + mapping.rows
        rates[first_new : first_new + len(mapping.added)] = new_id_rate
    return rates


def _take_rows(table: AnyArray, rows: np.ndarray) -> np.ndarray:
    """Return `table[rows]`. A lazy table can only be sliced, so this reads the whole range that the rows span."""
    first = int(rows.min())
    return np.asarray(table[first : int(rows.max()) + 1])[rows - first]


def _output_indices(parent: Target, target: Target) -> np.ndarray:
    """Return the index of each of the parent's outputs among the target's. A label's new classes come last."""
    starts = np.cumsum([0, *(part.outputs or 1 for part in target.parts)])
    return np.concatenate(
        [start + np.arange(part.outputs or 1) for start, part in zip(starts, parent.parts, strict=False)]
    )


def _with_new_classes(old: AnyArray, new: AnyArray, outputs: np.ndarray, is_weight: bool) -> AnyArray:
    """Widen an array along the axis of the model's outputs, to make room for new classes.

    A new class starts with weights of 0 and a fresh optimizer state. The array may also belong to one label alone, as
    in a tower of `mmoe`.
    """
    (axis,) = (axis for axis, size in enumerate(old.shape) if size != new.shape[axis])
    indices = outputs if old.shape[axis] == len(outputs) else np.arange(old.shape[axis])

    def widened(rows: slice) -> np.ndarray:
        result = np.array(new[rows]) * (0 if is_weight else 1)
        result[(slice(None),) * axis + (indices,)] = old[rows]
        return result

    if axis == 0:
        return widened(slice(None))
    return LazyArray(new.shape, np.dtype(new.dtype), lambda start, stop: widened(slice(start, stop)))
