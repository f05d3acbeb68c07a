"""Encode new labelled rows in the form of prepared data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensorspan.bridge import ConversionError
from tensorspan.bridge._arrow.categories import value_keys
from tensorspan.bridge._arrow.dictionary import DictionaryColumn, dictionary_encoded
from tensorspan.bridge._arrow.lists import decoded, is_string
from tensorspan.bridge._arrow.numbers import as_doubles
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import CoverageCounter, LocalRows, column_batches

from .._artifacts.run import StoredRun
from .._assembly.inputs import Arrays
from .._etl.ingest import stored_column_sql
from .._etl.labels import UNKNOWN, LabelColumn, TargetColumns, columns_for, known_classes, target_columns, with_classes
from .._inference.predict import feature_columns
from .._io.finite import LARGEST, is_number
from .._io.table import Table

if TYPE_CHECKING:
    from .._inference.scorer import Scorer

SHOWN_CLASSES = 10
NO_ROWS = "there are no rows to evaluate the run on. Give some."


def targets_of(run: StoredRun) -> TargetColumns:
    return with_classes(columns_for(run.config), known_classes(run.record.data, run.config))


def labelled_columns(run: StoredRun, table: Table) -> dict[str, str]:
    """Return a SQL expression for each column that the features or the target read."""
    targets = target_columns(table, run.config)
    return {name: stored_column_sql(table, name, targets) for name in targets.names} | feature_columns(run, table)


def labelled_batches(
    run: StoredRun, source: LocalRows, others: list[str]
) -> Iterator[tuple[dict[str, pa.Array], RowLocation]]:
    """Yield each non-empty batch of the feature, target and `others` columns, with the position of its first row."""
    names = list(dict.fromkeys([*targets_of(run).names, *run.transform.columns, *others]))
    rows = 0
    for arrays in column_batches(source, names, run.transform._multi_columns):
        if len(arrays[0]):
            yield dict(zip(names, arrays, strict=True)), RowLocation(rows)
        rows += len(arrays[0])


def encode_labelled(
    targets: TargetColumns,
    scorer: Scorer,
    columns: Mapping[str, pa.Array],
    start: RowLocation,
    coverage: CoverageCounter | None,
) -> Arrays:
    """Encode the features, labels, weights and groups of one batch, whose first row is at `start`.

    Raises `ConversionError`, which names the row, for an invalid label or weight.
    """
    stored = scorer.stored(columns, start, coverage)
    encoded = {name: dictionary_encoded(decoded(columns[name])) for name in targets.names}
    rows = len(next(iter(stored.values())))
    is_counted = np.ones(rows, bool)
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
    values = targets.values(encoded, rows)
    labels = values["label"].astype(np.float64)
    # A row whose weight is 0 may have any label, or none. Only one of several labels can stay missing.
    stays_missing = np.isnan(labels[~is_counted]) & targets.several
    labels[~is_counted] = np.where(stays_missing, np.nan, 0)
    return stored | values | {"label": labels}


def _check_label(
    label: LabelColumn, column: DictionaryColumn, may_be_missing: bool, is_counted: np.ndarray, start: RowLocation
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
    _refuse(is_wrong & is_counted, "label", label.name, column, start, expected)


def _numbers(role: str, name: str, column: DictionaryColumn) -> np.ndarray:
    type = column.values.type
    if not is_number(type) and not pa.types.is_null(type):
        found = "text" if is_string(type) else type
        raise ConversionError(f"the {role} {name!r} must be a number, and is {found}. Cast it.")
    return column.by_row(as_doubles(column.values))


def _refuse(
    is_wrong: np.ndarray, role: str, name: str, column: DictionaryColumn, start: RowLocation, expected: str
) -> None:
    """Raise `ConversionError` for the first row where `is_wrong` is true, if there is one."""
    if not is_wrong.any():
        return
    row = int(is_wrong.argmax())
    value = column.rows()[row].as_py()
    found = "missing" if value is None else repr(value)
    raise ConversionError(
        f"the {role} {name!r} is {found} at {start._replace(row=start.row + row)}, and must be {expected}. "
        "Correct such rows, or filter them out."
    )
