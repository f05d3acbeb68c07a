"""Any value as one of a fixed number of buckets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa

from .categorical import Categorical
from .keys import bucket_ids, keys_of, with_missing
from .options import require_count


@dataclass(frozen=True, kw_only=True)
class Hashed(Categorical):
    """Any values, hashed into `buckets`."""

    buckets: int

    _reads: ClassVar[Literal["key", "number"]] = "key"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("buckets", self.buckets)

    def _own_ids(self, fitted: None) -> int:
        return self.buckets

    def _ids(self, fitted: None, array: pa.Array) -> np.ndarray:
        return with_missing(bucket_ids(keys_of(array), self.buckets), array)
