"""The feature that uses a small integer as its own category."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .categorical import FIRST_ID, MISSING, UNSEEN, Categorical
from .options import require, require_count


@dataclass(frozen=True, kw_only=True)
class Identity(Categorical):
    """Maps each integer from 0 to `buckets - 1` to an int32 id, which is that integer plus 3.

    A missing value gets id 1. Any other number is unseen, and gets id 2.

    Args:
        buckets: The number of integers that have their own id.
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
        >>> transform = features.fit(spark.range(7), {"id": features.Identity(buckets=7)})
        >>> transform.apply({"id": [0, 6, 7, None]})["id"].tolist()
        [3, 9, 2, 1]
    """

    buckets: int

    _crossed_by_id: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("buckets", self.buckets)
        require(self.delimiter is None, "delimiter", self.delimiter, "left out: use a vocabulary for text")

    def _own_ids(self, fitted: None) -> int:
        return self.buckets

    def _mapped(self, fitted: None, values: np.ndarray) -> np.ndarray:
        known = (values >= 0) & (values < self.buckets) & (values == np.trunc(values))
        ids = np.where(known, values + FIRST_ID, UNSEEN)
        return np.where(np.isnan(values), MISSING, ids).astype(np.int32)
