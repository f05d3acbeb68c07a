"""The feature that describes a category, or a pair of categories, by the labels of its training rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._arrow.ragged import Ragged
from ..._base.errors import FeatureError, RowLocation, suggestion
from ..._convert.layout import Column
from .base import Encoder, Feature, Input, columns_of
from .categorical import Categorical, ids_of
from .numeric import signed_log
from .options import as_tuple, is_finite, require

ID_BITS = 31
LABEL_UNITS = 1 << 16  # Labels are summed as integers, so that any order gives one sum. This is one deviation.
COUNT_SCALE = 0.3  # It brings the logarithm of a count to the size of a standardized number.


class LabelSums(NamedTuple):
    """Holds the label sum and the row count of each category, or pair of categories, that training has seen.

    Attributes:
        centers: The value `(labels,)` that is subtracted from each label. A class counts as a label of 0 or 1.
        deviations: The value `(labels,)` by which each label is then divided.
        codes: The categories' `category_codes`, int64 `(m,)`, in ascending order.
        totals: For each category, the sums of its standardized labels in `LABEL_UNITS`, and last its number of rows.
            They are int64 `(m, labels + 1)`.
    """

    centers: np.ndarray
    deviations: np.ndarray
    codes: np.ndarray
    totals: np.ndarray

    def positions_of(self, codes: np.ndarray) -> np.ndarray:
        """Return each code's index in `self.codes`, which must not be empty, or -1 if it isn't there."""
        positions = self.codes.searchsorted(codes)
        positions[self.codes.take(positions, mode="clip") != codes] = -1
        return positions

    def totals_of(self, codes: np.ndarray) -> np.ndarray:
        """Look up the `totals` of some codes. Those of an unknown code are 0."""
        if not len(self.codes):
            return np.zeros((len(codes), self.totals.shape[1]), np.int64)
        positions = self.positions_of(codes)
        return self.totals.take(positions, axis=0) * (positions >= 0)[:, None]

    def to_table(self) -> pa.Table:
        totals = pa.FixedSizeListArray.from_arrays(self.totals.ravel(), self.totals.shape[1])
        return pa.table({"code": self.codes, "totals": totals})

    def with_table(self, table: pa.Table) -> LabelSums:
        totals = table["totals"].combine_chunks().flatten().to_numpy()
        return self._replace(codes=table["code"].to_numpy(), totals=totals.reshape(-1, self.totals.shape[1]))


def no_label_sums(centers: Sequence[float], deviations: Sequence[float]) -> LabelSums:
    totals = np.zeros((0, len(centers) + 1), np.int64)
    return LabelSums(np.array(centers, np.float64), np.array(deviations, np.float64), np.zeros(0, np.int64), totals)


def category_codes(ids: Sequence[np.ndarray]) -> np.ndarray:
    """Join the ids `(n,)` of one or two features into one int64 for each row."""
    codes = ids[0].astype(np.int64)
    return codes if len(ids) == 1 else (codes << ID_BITS) + ids[1]


@dataclass(frozen=True, kw_only=True)
class LabelMean(Feature):
    """Maps a category, or a pair of categories, to its mean label and its count. This is also called target encoding.

    The result is float32 `(n, 2)`: the mean of the standardized label, and `0.3 * log(1 + count)`. A multiclass label
    has a mean for each class. A category without training rows gives zeros.

    Only a job can fit this feature, because it must encode each training row without that row's own label.

    Args:
        columns: The names of one or two categorical features. A job makes a vocabulary for a column that has none.
        prior: The number of average rows that are added to each category, which pulls a rare one's mean towards 0.
        column: Not supported.
        part: Not supported.

    Raises:
        FeatureError: If an option is invalid.

    Examples:
        >>> frame = spark.sql("SELECT id % 50 AS shop, id % 50 < 10 + id % 17 AS clicked FROM range(2000)")
        >>> config = {"data": {"label": "clicked"}, "features": {"rate": features.LabelMean(columns=["shop"])}}
        >>> jobs.prepare(frame, "shops", config)
        >>> (features.load("shops/features").apply({"shop": [3, 30]})["rate"][:, 0] > 0).tolist()
        [True, False]
    """

    columns: Sequence[str]
    prior: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", as_tuple("columns", self.columns))
        are_names = all(isinstance(name, str) for name in self.columns)
        is_valid = are_names and len(self.columns) in (1, 2) and len(set(self.columns)) == len(self.columns)
        require(is_valid, "columns", self.columns, "one name, or two different ones")
        require(is_finite(self.prior) and self.prior > 0, "prior", self.prior, "a number above 0")
        for name in ("column", "part"):
            require(getattr(self, name) is None, name, getattr(self, name), "left out. Name it in columns")

    def _source_columns(self, name: str, features: Mapping[str, Feature], indirect: bool) -> list[str]:
        columns = []
        for other in self.columns:
            if not isinstance(features.get(other), Categorical):
                columns.append(other)
            elif indirect:  # Otherwise the other feature lists its column itself.
                columns += columns_of(features, [other])
        return columns

    def _check_references(self, name: str, features: Mapping[str, Feature]) -> None:
        if name in self.columns:
            raise FeatureError(
                f"feature {name!r} takes the label's mean by itself. Give it another name than its column."
            )
        suitable = [other for other, feature in features.items() if isinstance(feature, Categorical)]
        for other in self.columns:
            if other not in suitable:
                raise FeatureError(
                    f"feature {name!r} takes the label's mean by {other!r}, which must be another feature, of the kind "
                    f"vocabulary, hashed, identity or bucketized. {suggestion(other, suitable)}"
                )

    def _inputs(self, name: str, encoder: Encoder) -> list[Input]:
        inputs = []
        for other in self.columns:
            feature = encoder.features.get(other)
            if not isinstance(feature, Categorical):  # A job has yet to make this column's vocabulary.
                inputs.append(Input(other, "key"))
            elif feature._is_elementwise(other, encoder):
                inputs += encoder.inputs_of(other)
            else:
                raise FeatureError(
                    f"feature {name!r} takes the label's mean by {other!r}, which is a cross, or has several values, "
                    "weights or an indicator. Name features with one id in each row."
                )
        return inputs

    def _fit(self, statistic: None) -> LabelSums:
        """Return the state without any rows. The job counts them once the other features give ids."""
        return no_label_sums([], [])

    def _to_json(self, fitted: LabelSums) -> dict[str, object]:
        return {"centers": fitted.centers.tolist(), "deviations": fitted.deviations.tolist()}

    def _from_json(self, entry: Mapping[str, Any]) -> LabelSums:
        return no_label_sums(entry["centers"], entry["deviations"])

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        return [Column(name, "float32", encoder.fitted[name].totals.shape[1:])]

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        ids = [ids_of(other, encoder, array) for other, array in zip(self.columns, arrays, strict=True)]
        return {name: Ragged(self._outputs(encoder.fitted[name].totals_of(category_codes(ids))))}

    def _outputs(self, totals: np.ndarray) -> np.ndarray:
        """Convert rows of `LabelSums.totals` to the feature's values."""
        sums = totals[:, :-1]
        counts = totals[:, -1:].astype(np.float64)
        means = sums / ((counts + self.prior) * LABEL_UNITS)
        return np.concatenate([means, COUNT_SCALE * signed_log(counts)], axis=1).astype(np.float32)

    def _table(self, sums: LabelSums) -> np.ndarray:
        """Return the feature's values for each of `sums.codes`, and last for an unknown category."""
        return self._outputs(np.pad(sums.totals, [(0, 1), (0, 0)]))

    def _describe(self, name: str, encoder: Encoder) -> str:
        return "label mean"
