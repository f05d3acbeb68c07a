"""Encode new labelled rows in the form of prepared data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge import ConversionError
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import (
    CoverageCounter,
    DictionaryColumn,
    as_doubles,
    decoded,
    dictionary_encoded,
    is_string,
    value_keys,
)

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays
from .._etl.labels import UNKNOWN, LabelColumn, TargetColumns, columns_for, known_classes, with_classes
from .._io.finite import LARGEST, is_number

if TYPE_CHECKING:
    from .._inference.scorer import Scorer

SHOWN_CLASSES = 10
NO_ROWS = "there are no rows to judge the run by. Give some."


def targets_of(run: StoredRun) -> TargetColumns:
    return with_classes(columns_for(run.config), known_classes(run.record.data, run.config))


def labelled_rows(
    targets: TargetColumns,
    scorer: Scorer,
    columns: Mapping[str, pa.Array],
    start: RowLocation,
    gaps: CoverageCounter | None,
) -> Arrays:
    """Encode the features, labels, weights and groups of one batch, whose first row is at `start`.

    Raises `ConversionError`, which names the row, for an invalid label or weight.
    """
    stored = scorer.stored(columns, start, gaps)
    encoded = {name: dictionary_encoded(decoded(columns[name])) for name in targets.names}
    is_counted: np.ndarray | bool = True
    if targets.weight is not None:
        weights = _numbers("weight", targets.weight, encoded[targets.weight])
        is_counted = weights > 0
        is_wrong = ~((weights >= 0) & (weights <= LARGEST))
        _refuse(is_wrong, "weight", targets.weight, encoded[targets.weight], start, "a finite number, at least 0")
    for label in targets.labels:
        _check_label(label, encoded[label.name], targets.several, is_counted, start)
    if targets.group is not None:
        group = encoded[targets.group]
        encoded[targets.group] = DictionaryColumn(group.values, group.codes, value_keys(group.values))
    values = targets.values(encoded, len(next(iter(stored.values()))))
    labels = values["label"].astype(np.float64)
    # A row whose weight is 0 may have any label, or none.
    weightless = np.flatnonzero(~np.broadcast_to(is_counted, len(labels)))
    labels[weightless] = np.where(np.isnan(labels[weightless]) & targets.several, np.nan, 0)
    return stored | values | {"label": labels}


def _check_label(
    label: LabelColumn, column: DictionaryColumn, may_be_missing: bool, counts: np.ndarray | bool, start: RowLocation
) -> None:
    if label.want == "number":
        codes = _numbers("label", label.name, column)
        is_wrong = np.abs(codes) > LARGEST
        expected = "a finite number"
    else:
        codes = label.codes(column)
        # A multiclass label may have a new class, which counts as a miss.
        is_wrong = (codes == UNKNOWN) & (label.want == "text")
        more = ", ..." if len(label.classes) > SHOWN_CLASSES else ""
        expected = f"one of training's classes, {', '.join(map(repr, label.classes[:SHOWN_CLASSES]))}{more}"
    if not may_be_missing:
        is_wrong |= np.isnan(codes)
    _refuse(is_wrong & counts, "label", label.name, column, start, expected)


def _numbers(role: str, name: str, column: DictionaryColumn) -> np.ndarray:
    type = column.values.type
    if not is_number(type) and not pa.types.is_null(type):
        raise ConversionError(
            f"the {role} {name!r} must be a number, and is {'text' if is_string(type) else type}. Cast it."
        )
    return column.by_row(as_doubles(column.values))


def _refuse(
    is_wrong: np.ndarray, role: str, name: str, column: DictionaryColumn, start: RowLocation, expected: str
) -> None:
    """Raise `ConversionError` for the first row where `is_wrong` is true, if there is one."""
    if is_wrong.any():
        row = int(is_wrong.argmax())
        value = column.rows()[row].as_py()
        raise ConversionError(
            f"the {role} {name!r} is {'missing' if value is None else repr(value)} at "
            f"{start._replace(row=start.row + row)}, and must be {expected}. Correct such rows, or filter them out."
        )
