"""The feature that hashes any value into a fixed number of buckets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from .categorical import Categorical
from .keys import bucket_ids, with_missing
from .options import require_count


@dataclass(frozen=True, kw_only=True)
class Hashed(Categorical):
    """Hashes a value to an int32 id, from 3 up. A missing value gets id 1.

    Args:
        buckets: The number of hash buckets.
        column: The column to read, by default the one with the feature's name.
        part: The part of a time to read: `hour`, `weekday`, `day`, `month`, `year`, or `days` since 1970.
        delimiter: The text at which a string is split into several values.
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
        >>> transform = features.fit(spark.sql("SELECT 'oslo' AS city"), {"city": features.Hashed(buckets=1000)})
        >>> transform.sizes, transform.apply({"city": [None]})["city"].tolist()
        ({'city': 1003}, [1])
    """

    buckets: int

    _reads: ClassVar[Literal["key", "number"]] = "key"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("buckets", self.buckets)

    def _own_ids(self, fitted: None) -> int:
        return self.buckets

    def _mapped(self, fitted: None, values: np.ndarray) -> np.ndarray:
        return with_missing(bucket_ids(values, self.buckets), values)
