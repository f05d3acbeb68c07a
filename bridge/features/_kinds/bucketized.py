"""The feature that maps a number to the bucket that it falls into."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from ..._base.errors import FeatureError
from .base import Sample, nearest_float32
from .boundaries import MAX_STACKED_BOUNDARIES, boundaries_reached, stacked_boundaries
from .categorical import FIRST_ID, MISSING, Categorical
from .options import as_tuple, is_finite, require, require_count
from .quantiles import quantile_cuts


@dataclass(frozen=True, kw_only=True)
class Bucketized(Categorical):
    """Maps a number to the int32 id of its bucket, from 3 up. A missing value gets id 1.

    Args:
        boundaries: The buckets' boundaries, in ascending order. A boundary belongs to the bucket above it.
        quantiles: Instead of `boundaries`, the largest number of equally full buckets to fit.
        column: The column to read, by default the one with the feature's name.
        part: The part of a time to read: `hour`, `weekday`, `day`, `month`, `year`, or `days` since 1970.
        delimiter: Not supported. Use an array column for several values a row.
        length: A fixed width for several values a row, which give ids `(n, width)` and `<name>_lengths`.
        sequence: Whether a row's values are a sequence, of which `length` keeps the last and not the first.
        known_only: Whether to drop missing and unseen values from a row's values, before `length` applies.
        weights: A column with a weight for each value, which is returned as `<name>_weights`.
        indicator: Whether to give float32 counts `(n, size)` instead of ids.
        combiner: How a model pools a row's values: `mean`, `sum`, `sqrtn`, `attention`, or a recurrent layer
            (`rnn`, `lstm`, `gru`, `birnn`, `bilstm` or `bigru`).
        candidate: The categorical feature that `attention` compares the values with.
        dim: The width of an embedding table of the feature's own.
        shared: Another feature of the same kind, whose ids and embedding table this one uses.

    Raises:
        FeatureError: If an option is invalid.

    Examples:
        >>> transform = features.fit(spark.range(100), {"id": features.Bucketized(quantiles=4)})
        >>> transform.apply({"id": [0, 25, 99, None]})["id"].tolist()
        [3, 4, 6, 1]
    """

    boundaries: Sequence[float] | None = None
    quantiles: int | None = None

    _crossed_by_id: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.boundaries is None) == (self.quantiles is None):
            raise FeatureError("a bucketized feature needs either boundaries or quantiles.")
        require_count("quantiles", self.quantiles, optional=True, minimum=2, maximum=10_000)
        require(self.delimiter is None, "delimiter", self.delimiter, "left out: buckets need an array of numbers")
        if self.boundaries is not None:
            cuts = as_tuple("boundaries", self.boundaries)
            rising = all(map(is_finite, cuts)) and all(a < b for a, b in pairwise(cuts))
            require(rising, "boundaries", self.boundaries, "finite numbers in rising order")
            object.__setattr__(self, "boundaries", tuple(map(float, cuts)))

    def _needs_sample(self) -> bool:
        return self.quantiles is not None

    def _fit(self, statistic: Sample | None) -> np.ndarray:
        """Return the bucket boundaries."""
        if statistic is None or self.quantiles is None:
            return np.array(self.boundaries, np.float64)
        return quantile_cuts(statistic, self.quantiles)

    def _rounded_to_float32(self, fitted: np.ndarray) -> np.ndarray:
        """Round the boundaries. A float32 0.7 is below 0.7, but must still reach that bucket."""
        return nearest_float32(fitted)

    def _known_numbers(self, fitted: np.ndarray) -> np.ndarray:
        return fitted

    def _learns_known_numbers(self) -> bool:
        return self.quantiles is not None

    def _to_json(self, fitted: np.ndarray) -> dict[str, object]:
        return {"boundaries": fitted.tolist()}

    def _from_json(self, entry: Mapping[str, Any]) -> np.ndarray:
        return np.array(entry["boundaries"], np.float64)

    def _own_ids(self, fitted: np.ndarray) -> int:
        return len(fitted) + 1

    def _mapped(self, fitted: np.ndarray, values: np.ndarray) -> np.ndarray:
        ids = FIRST_ID + boundaries_reached(fitted, values)
        return np.where(np.isnan(values), MISSING, ids).astype(np.int32)

    def _stack_key(self, fitted: np.ndarray) -> Hashable | None:
        return () if len(fitted) <= MAX_STACKED_BOUNDARIES else None

    def _stacked(self, states: Sequence[np.ndarray]) -> np.ndarray:
        return stacked_boundaries(states)
