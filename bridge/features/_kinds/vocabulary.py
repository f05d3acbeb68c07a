"""A value as its place in a list of known ones. `_vocabulary.py` makes those lists."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from ..._arrow.ragged import offsets_of
from .base import Encoder
from .categorical import FIRST_ID, UNSEEN, Categorical, size_of
from .keys import bucket_ids, keys_of, with_missing
from .options import as_tuple, require, require_count


class KeyIndex:
    """The place of each key in a vocabulary. Keys are evenly spread, so their top bits nearly give their rank."""

    def __init__(self, keys: np.ndarray) -> None:
        keys = keys.view(np.uint64)
        order = np.argsort(keys, kind="stable")
        self._keys = np.append(keys[order], np.uint64(2**64 - 1))
        self._places = np.append(order, -1).astype(np.int32)
        bits = len(keys).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        counts = np.bincount((keys >> self._shift).view(np.int64), minlength=1 << bits)
        self._first = offsets_of(counts).astype(np.int32)

    def __len__(self) -> int:
        return len(self._keys) - 1

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Places, and -1 for keys that aren't there."""
        at = self._first.take((keys >> self._shift).view(np.int64))
        behind = np.flatnonzero(self._keys.take(at) < keys)
        while len(behind):
            at[behind] += 1
            behind = behind[self._keys[at[behind]] < keys[behind]]
        return np.where(self._keys.take(at) == keys, self._places.take(at), -1)


@dataclass(frozen=True, kw_only=True)
class Vocabulary(Categorical):
    """An id for each of `values`, for each line of `file`, or for each value counted in the data.

    Counted values need `min_count` occurrences, and the `max_size` most frequent are kept. Others are
    unseen or, with `oov_buckets`, hashed into that many ids.
    """

    values: Sequence[Any] | None = None
    file: str | os.PathLike[str] | None = None
    min_count: int = 1
    max_size: int | None = None
    oov_buckets: int = 0

    _reads: ClassVar[Literal["key", "number"]] = "key"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("min_count", self.min_count)
        require_count("max_size", self.max_size, optional=True)
        require_count("oov_buckets", self.oov_buckets, least=0)
        if self.values is not None:
            require(self.file is None, "file", self.file, "left out when values are given")
            object.__setattr__(self, "values", as_tuple("values", self.values))
        if self.file is not None:
            require(isinstance(self.file, str | os.PathLike), "file", self.file, "a path")
            object.__setattr__(self, "file", os.fspath(self.file))
        if not self.counted:
            require(self.min_count == 1, "min_count", self.min_count, "left out for a given vocabulary")

    @property
    def counted(self) -> bool:
        return self.values is None and self.file is None

    def _own_ids(self, fitted: KeyIndex) -> int:
        return self.oov_buckets + len(fitted)

    def _ids(self, fitted: KeyIndex, array: pa.Array) -> np.ndarray:
        keys = keys_of(array)
        places = fitted.find(keys)
        unseen = bucket_ids(keys, self.oov_buckets) if self.oov_buckets else np.int32(UNSEEN)
        return with_missing(np.where(places < 0, unseen, places + np.int32(FIRST_ID + self.oov_buckets)), array)

    def _describe(self, name: str, encoder: Encoder) -> str:
        several = ", several a row" if name in encoder.multi else ""
        return f"categorical ({size_of(name, encoder) - FIRST_ID:,} values{several})"
