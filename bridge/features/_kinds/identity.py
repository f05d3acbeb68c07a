"""A small whole number as its own category."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from .base import numbers_of
from .categorical import FIRST_ID, MISSING, UNSEEN, Categorical
from .options import require, require_count


@dataclass(frozen=True, kw_only=True)
class Identity(Categorical):
    """The whole numbers from 0 to `buckets - 1` as their own categories. Any other number is unseen."""

    buckets: int

    _crossed_by_id: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("buckets", self.buckets)
        require(self.delimiter is None, "delimiter", self.delimiter, "left out: use a vocabulary for text")

    def _own_ids(self, fitted: None) -> int:
        return self.buckets

    def _ids(self, fitted: None, array: pa.Array) -> np.ndarray:
        numbers = numbers_of(array)
        known = (numbers >= 0) & (numbers < self.buckets) & (numbers == np.trunc(numbers))
        ids = np.where(known, numbers + FIRST_ID, UNSEEN)
        return np.where(np.isnan(numbers), MISSING, ids).astype(np.int32)
