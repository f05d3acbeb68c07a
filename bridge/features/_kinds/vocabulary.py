"""The feature that maps a value to its index in a list of known values. `_vocabulary.py` builds those lists."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from ..._arrow.ragged import offsets_of
from .base import Encoder
from .categorical import FIRST_ID, UNSEEN, Categorical, size_of
from .keys import bucket_ids, with_missing
from .number_texts import fractions_in
from .options import as_tuple, require, require_count

MAX_STACKED_VALUES = 1 << 17  # Stacking copies an index, which is not worth the memory for a larger one.


class KeyIndex:
    """Looks up hash keys in a vocabulary. The keys are uniform, so their top bits nearly give their sorted position."""

    def __init__(self, keys: np.ndarray) -> None:
        keys = keys.view(np.uint64)
        order = np.argsort(keys, kind="stable")
        self._keys = np.append(keys[order], np.uint64(2**64 - 1))
        self._indices = np.append(order, -1).astype(np.int32)
        bits = len(keys).bit_length() + 1
        self._shift = np.array(64 - bits, np.uint64)
        counts = np.bincount((keys >> self._shift).view(np.int64), minlength=1 << bits)
        self._first = offsets_of(counts).astype(np.int32)
        self._first_slot = np.zeros((), np.int64)

    @staticmethod
    def stacked(indexes: Sequence[KeyIndex]) -> KeyIndex:
        """Join indexes into one that looks up each column of keys `(n, len(indexes))` in its own vocabulary."""
        stack = copy.copy(indexes[0])
        key_starts = offsets_of(np.array([len(index._keys) for index in indexes]))
        stack._keys = np.concatenate([index._keys for index in indexes])
        stack._indices = np.concatenate([index._indices for index in indexes])
        stack._shift = np.array([index._shift for index in indexes])
        stack._first = np.concatenate([index._first + start for index, start in zip(indexes, key_starts, strict=False)])
        stack._first_slot = offsets_of(np.array([len(index._first) for index in indexes]))[:-1]
        return stack

    def __len__(self) -> int:
        return len(self._keys) - 1

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's index in the vocabulary, or -1 if it isn't there."""
        shape = keys.shape
        positions = self._first.take((keys >> self._shift).view(np.int64) + self._first_slot).ravel()
        keys = keys.ravel()
        (behind,) = (self._keys.take(positions) < keys).nonzero()
        while len(behind):
            positions[behind] += 1
            behind = behind[self._keys[positions[behind]] < keys[behind]]
        return np.where(self._keys.take(positions) == keys, self._indices.take(positions), -1).reshape(shape)


@dataclass(frozen=True, kw_only=True)
class Vocabulary(Categorical):
    """Maps each known value to an int32 id, from 3 up. A missing value gets id 1, and an unseen one id 2.

    The known values are counted in the data, unless `values` or `file` gives them.

    Args:
        values: The known values, in the order of their ids.
        file: A text file with one known value on each line.
        min_count: The number of occurrences that a counted value needs.
        max_size: The most values to keep: the most frequent counted ones, or the first given ones.
        oov_buckets: If above 0, unseen values are hashed into this many ids, which precede those of known values.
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
        >>> frame = spark.sql("VALUES ('a|b'), ('b') AS rows(tags)")
        >>> transform = features.fit(frame, {"tags": features.Vocabulary(delimiter="|")})
        >>> transform.apply({"tags": ["a|b|new", "b"]})["tags"].tolist()
        [[4, 3, 2], [3, 0, 0]]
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
        require_count("oov_buckets", self.oov_buckets, minimum=0)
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
        """Whether the values are counted in the data, and not given by `values` or `file`."""
        return self.values is None and self.file is None

    def _known_numbers(self, fitted: pa.Table) -> np.ndarray:
        return fractions_in(fitted)

    def _learns_known_numbers(self) -> bool:
        return self.counted

    def _own_ids(self, fitted: KeyIndex) -> int:
        return self.oov_buckets + len(fitted)

    def _mapped(self, fitted: KeyIndex, values: np.ndarray) -> np.ndarray:
        indices = fitted.find(values)
        unseen = bucket_ids(values, self.oov_buckets) if self.oov_buckets else np.int32(UNSEEN)
        return with_missing(np.where(indices < 0, unseen, indices + np.int32(FIRST_ID + self.oov_buckets)), values)

    def _stack_key(self, fitted: KeyIndex) -> Hashable | None:
        return self.oov_buckets if len(fitted) <= MAX_STACKED_VALUES else None

    def _stacked(self, states: Sequence[KeyIndex]) -> KeyIndex:
        return KeyIndex.stacked(states)

    def _describe(self, name: str, encoder: Encoder) -> str:
        several = ", several a row" if name in encoder.multi else ""
        return f"categorical ({size_of(name, encoder) - FIRST_ID:,} values{several})"
