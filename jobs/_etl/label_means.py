"""Fit the features of the kind `LabelMean`, and encode each training row without its own label.

The training rows are cut into `FOLDS` ordered folds. A training row gets the statistics of the folds before its own,
and any other row gets those of all folds. The folds mirror the split: they follow its time, or its groups, or else the
rows' hashes. So partitioning can't change them.

A warm start adds its new rows to the parent's statistics. Rows that an ancestor has counted already get folds of their
own, which begin from nothing, since the parent's statistics hold their labels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge._base.hashing import mix
from tensorspan.bridge._exchange.packed import PackedRows, range_partition, records
from tensorspan.bridge.features import LabelMean, Transform
from tensorspan.bridge.internal import LABEL_UNITS, ArrowEncoder, LabelSums, category_codes, no_label_sums

from .._base.errors import JobError
from .folds import FOLDS, Folds, folds_of
from .sample import merge_samples, sample_piece
from .sets import DataSplits, PieceRows
from .split import TRAIN

SAMPLE_ROWS = 1 << 16
MAX_DEVIATIONS = 1 << 14  # A label is clipped here, so that the sum over `MAX_ROWS` rows fits int64.
MAX_ROWS = 1 << 25
MAX_CLASSES = 100
MAX_CELLS = 1 << 26  # The driver holds this many sums at most, of 8 bytes each.
STAGES = 2 * FOLDS  # A row's stage is its fold, plus `FOLDS` unless an ancestor has counted it.


class EarlierTotals(NamedTuple):
    """Holds, for one feature, the label sums of the stages before each training row's own.

    `keys` has `STAGES * position + stage` for each stage in which a category has rows, in ascending order. `position`
    is the category's index in `codes`. `totals` has the `LabelSums.totals` that the rows of that key may see.
    """

    codes: np.ndarray
    keys: np.ndarray
    totals: np.ndarray


@dataclass(frozen=True)
class Stages:
    """Assigns training rows to stages. `counted` has the sorted ranks of the rows that an ancestor has counted."""

    folds: Folds
    counted: np.ndarray

    def of(self, rows: PieceRows) -> np.ndarray:
        is_new = np.ones(rows.piece.rows, bool)
        if len(self.counted):
            ranks = rows.ranks
            is_new = self.counted.take(self.counted.searchsorted(ranks), mode="clip") != ranks
        return self.folds.of(rows) + FOLDS * is_new


@dataclass(frozen=True)
class TrainingMeans:
    """Encodes the training rows. The tasks that store the sets get this."""

    features: Mapping[str, LabelMean]
    earlier: Mapping[str, EarlierTotals]
    stages: Stages

    def replaced(
        self, encoded: Mapping[str, pa.Array], is_training: np.ndarray, stages: np.ndarray
    ) -> dict[str, pa.Array]:
        """Return the label means in `encoded`, with each training row's computed from the stages before its own."""
        replaced = {}
        for name, feature in self.features.items():
            earlier = self.earlier[name]
            codes = category_codes([encoded[other].to_numpy()[is_training] for other in feature.columns])
            keys = STAGES * earlier.codes.searchsorted(codes) + stages[is_training]
            values = encoded[name].flatten().to_numpy().reshape(len(is_training), -1).copy()
            values[is_training] = feature._outputs(earlier.totals[earlier.keys.searchsorted(keys)])
            replaced[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        return replaced


class FittedMeans(NamedTuple):
    """The transform with its label means, and the sorted ranks of all rows whose labels it has counted."""

    transform: Transform
    training: TrainingMeans
    counted: np.ndarray


def fit_label_means(transform: Transform, sets: DataSplits, training_rows: int, counted: np.ndarray) -> FittedMeans:
    """Add the training rows to the transform's label means. Rows whose ranks are in `counted` aren't added again."""
    sets = sets.first
    features = transform._label_means
    before = {name: transform._fitted[name] for name in features}
    scale = next(iter(before.values()))
    if not len(scale.centers):  # A warm start keeps its parent's.
        scale = _label_scale(sets, training_rows)
        before = dict.fromkeys(features, scale)
    _check_size(transform, before, training_rows, len(counted))

    stages = Stages(folds_of(sets, training_rows), counted)
    categories = list(dict.fromkeys(other for feature in features.values() for other in feature.columns))
    counter = _Counter(features, transform._arrow_encoder(only=categories), stages, scale.centers, scale.deviations)
    pipeline = sets.pipeline(functools.partial(counter.count, sets.engine.buckets))
    parts = pipeline.shuffled(counter.dtype, _merge_parts).collect_rows(counter.dtype)
    entries = _merged(np.concatenate([part.rows for part in parts]))

    starts = entries["feature"].searchsorted(np.arange(len(features) + 1))
    after = {}
    earlier = {}
    for name, start, stop in zip(features, starts, starts[1:], strict=False):
        after[name] = _with_new_rows(before[name], entries[start:stop])
        earlier[name] = _earlier_totals(before[name], entries[start:stop])
        # If training has only zeros, as for the column that is split by, a model must never get other values.
        if not earlier[name].totals.any() and not before[name].totals.any():
            after[name].totals[:] = 0
    counted = np.unique(np.concatenate([counted, *sets.map(_training_ranks)]))
    return FittedMeans(transform._with_fitted(after), TrainingMeans(features, earlier, stages), counted)


def _label_scale(sets: DataSplits, training_rows: int) -> LabelSums:
    """Return sums without rows, whose centers and deviations are those of a sample of the training labels."""
    sample = merge_samples(sets.map(functools.partial(_sample_labels, SAMPLE_ROWS / training_rows)))
    (label,) = sets.tables[0].targets.labels
    if len(label.classes) > MAX_CLASSES:
        raise JobError(
            f"the label has {len(label.classes):,} classes, and a label mean takes at most {MAX_CLASSES}. "
            "Leave that feature out."
        )
    labels = sample["labels"][:, 0]
    columns = (labels == index for index in range(len(label.classes))) if label.want == "category" else [labels]
    centers = []
    deviations = []
    for column in columns:
        centers.append(math.fsum(column / len(column)))
        deviations.append(math.hypot(*(column - centers[-1])) / math.sqrt(len(column)) or 1.0)
    return no_label_sums(centers, deviations)


def _sample_labels(probability: float, rows: PieceRows) -> np.ndarray:
    return sample_piece(rows, [], probability * (rows.sets == TRAIN))


def _training_ranks(rows: PieceRows) -> np.ndarray:
    return rows.ranks[rows.sets == TRAIN]


def _check_size(transform: Transform, before: Mapping[str, LabelSums], rows: int, counted_rows: int) -> None:
    cells = 0
    for name, sums in before.items():
        categories = math.prod(transform.sizes[other] for other in transform._label_means[name].columns)
        cells += sums.totals.size + min(rows, categories * STAGES) * sums.totals.shape[1]
    if rows + counted_rows > MAX_ROWS or cells > MAX_CELLS:
        raise JobError(
            f"the label means would count {rows + counted_rows:,} rows into up to {cells:,} sums, and the limits are "
            f"{MAX_ROWS:,} and {MAX_CELLS:,}. Name fewer under [features] or, if they are an earlier run's, train "
            "without --init-from."
        )


@dataclass(frozen=True)
class _Counter:
    """Sums the labels of a piece's training rows by feature, category and stage. `encoder` gives the ids."""

    features: Mapping[str, LabelMean]
    encoder: ArrowEncoder
    stages: Stages
    centers: np.ndarray
    deviations: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([("code", "i8"), ("feature", "i4"), ("stage", "i4"), ("totals", "i8", len(self.centers) + 1)])

    def count(self, buckets: int, rows: PieceRows) -> Iterator[PackedRows]:
        names = [output.name for output in self.encoder.outputs]
        stages = self.stages.of(rows)
        for part, arrays in self.encoder.encode(rows.columns, rows.piece.start):
            is_training = rows.sets[part] == TRAIN
            if not is_training.any():
                continue
            ids = {name: array.to_numpy()[is_training] for name, array in zip(names, arrays, strict=True)}
            totals = self._totals(rows.targets["label"][part][is_training])
            entries = records(self.dtype, len(totals), stage=stages[part][is_training], totals=totals)
            for index, feature in enumerate(self.features.values()):
                entries["feature"] = index
                entries["code"] = category_codes([ids[other] for other in feature.columns])
                merged = _merged(entries)
                yield PackedRows(merged, range_partition(mix(merged["code"].astype(np.uint64)), buckets))

    def _totals(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's own `LabelSums.totals`."""
        values = labels[:, None]
        if len(self.centers) > 1:
            values = values == np.arange(len(self.centers))
        standardized = ((values - self.centers) / self.deviations).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return np.column_stack([np.rint(standardized * LABEL_UNITS), np.ones(len(labels))]).astype(np.int64)


def _merge_parts(parts: Iterable[PackedRows]) -> Iterator[PackedRows]:
    for part in parts:
        merged = _merged(part.rows)
        yield PackedRows(merged, np.zeros(len(merged), np.int32))


def _merged(entries: np.ndarray) -> np.ndarray:
    """Sort entries by feature, code and stage, and sum the totals of those in which all three are equal."""
    entries = entries[np.lexsort((entries["stage"], entries["code"], entries["feature"]))]
    is_first = np.arange(len(entries)) == 0
    for field in ("feature", "code", "stage"):
        is_first[1:] |= entries[field][1:] != entries[field][:-1]
    merged = entries[is_first]
    merged["totals"] = np.add.reduceat(entries["totals"], np.flatnonzero(is_first))
    return merged


def _with_new_rows(before: LabelSums, entries: np.ndarray) -> LabelSums:
    new = entries[entries["stage"] >= FOLDS]
    codes = np.union1d(before.codes, new["code"])
    totals = before.totals_of(codes)
    np.add.at(totals, codes.searchsorted(new["code"]), new["totals"])
    return before._replace(codes=codes, totals=totals)


def _earlier_totals(before: LabelSums, entries: np.ndarray) -> EarlierTotals:
    """For each of one feature's sorted entries, sum the totals of its category's earlier stages."""
    codes, positions = np.unique(entries["code"], return_inverse=True)
    keys = STAGES * positions + entries["stage"]
    is_new = entries["stage"] >= FOLDS

    # This is an exclusive cumulative sum, which starts again at each category, and at its first stage of new rows.
    # The sum over all categories may wrap around, which leaves its differences exact.
    preceding = np.cumsum(entries["totals"], axis=0) - entries["totals"]
    first_entries = keys.searchsorted(STAGES * positions + FOLDS * is_new)
    totals = preceding - preceding[first_entries]
    totals[is_new] += before.totals_of(entries["code"][is_new])
    return EarlierTotals(codes, keys, totals)
