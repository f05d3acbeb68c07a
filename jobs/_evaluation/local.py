"""Evaluate a run on rows in this process."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge.internal import CoverageCounter, LocalRows, column_batches, decoded, dictionary_encoded

from .._artifacts.run import StoredRun, flat_scores
from .._assembly.drift import warn_of_counted_drift
from .._assembly.inputs import Arrays
from .._assembly.targets.target import Scores
from .._base.console import Console
from .._base.errors import JobError
from .labelled import NO_ROWS, labelled_rows, targets_of

if TYPE_CHECKING:
    from .._inference.scorer import Scorer


def evaluate_rows(
    run: StoredRun, scorer: Scorer, source: LocalRows, by: str | None, console: Console
) -> Scores | pa.Table:
    targets = targets_of(run)
    gaps = CoverageCounter(run.transform._encoder)
    parts = []
    slices = []
    for columns, start in named_batches(run, source, [] if by is None else [by]):
        parts.append(scorer.observe(labelled_rows(targets, scorer, columns, start, gaps)))
        slices.append(columns.get(by or ""))
    if not parts:
        raise JobError(NO_ROWS)
    warn_of_counted_drift(run, gaps.counts, console)
    observed = scorer.target.compared({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})
    if by is None:
        return scorer.target.details(observed)
    values, groups = groups_of(by, pa.concat_arrays(slices))
    rows = [flat_scores(scorer.target.score(_taken(observed, group))) for group in groups]
    return pa.Table.from_pylist(rows).add_column(0, by, values)


def named_batches(
    run: StoredRun, source: LocalRows, others: list[str]
) -> Iterator[tuple[dict[str, pa.Array], RowLocation]]:
    """Yield each non-empty batch of the feature, target and `others` columns, with the position of its first row."""
    names = list(dict.fromkeys([*targets_of(run).names, *run.transform.columns, *others]))
    rows = 0
    for arrays in column_batches(source, names, run.transform._multi_columns):
        if len(arrays[0]):
            yield dict(zip(names, arrays, strict=True)), RowLocation(rows)
        rows += len(arrays[0])


def groups_of(name: str, column: pa.Array) -> tuple[pa.Array, list[np.ndarray]]:
    """Return a column's distinct values, sorted, and the indices of the rows that have each."""
    plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else decoded(column)
    if pa.types.is_nested(plain.type):
        raise JobError(f"by needs a column of single values, and {name!r} is {plain.type}. Derive one from it.")
    distinct = dictionary_encoded(plain)
    if distinct.codes is None:
        return pa.nulls(1), [np.arange(len(column))]
    groups = np.split(np.argsort(distinct.codes, kind="stable"), np.cumsum(distinct.counts())[:-1])
    order = pc.sort_indices(distinct.values).to_numpy()
    return distinct.values.take(order), [groups[index] for index in order]


def _taken(rows: Arrays, places: np.ndarray) -> Arrays:
    return {key: array[places] for key, array in rows.items()}
