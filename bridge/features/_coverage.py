"""Count how often features meet missing values, and values that they didn't see in fitting."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.ragged import Ragged
from .._arrow.vector_rows import vector_sizes
from ._kinds.base import Encoder, Input
from ._kinds.categorical import FIRST_ID, UNSEEN

COVERAGE_COUNTS = ("rows", "missing", "values", "unseen", "added")


class CoverageCounter:
    """Keeps `counts`, with a row for each feature and a column for each of `COVERAGE_COUNTS`.

    An id counts as added if it is at least its feature's entry in `earlier_sizes`.
    """

    def __init__(self, encoder: Encoder, earlier_sizes: Mapping[str, int] | None = None) -> None:
        self._encoder = encoder
        self._earlier_sizes = earlier_sizes or {}
        self.counts = np.zeros((len(encoder.features), len(COVERAGE_COUNTS)), np.int64)

    def add(
        self,
        given: Mapping[Input, DictionaryColumn],
        encoded: Mapping[str, Ragged],
        is_counted: np.ndarray | None = None,
    ) -> None:
        """Count the inputs and outputs of one call of `Encoder.encode`. `is_counted` is a mask of the rows to count."""
        if is_counted is None:
            is_counted = np.ones(len(next(iter(given.values()))), bool)
        rows = np.count_nonzero(is_counted)
        for counts, name in zip(self.counts, self._encoder.features, strict=True):
            input = self._encoder.inputs_of(name)[0]
            is_missing = _are_missing(input, given[input].values)
            missing = 0
            if is_missing.any():
                missing = int(np.count_nonzero(given[input].by_row(is_missing) & is_counted))
            counts += np.array([rows, missing, *self._count_ids(name, encoded[name], is_counted)])

    def _count_ids(self, name: str, ids: Ragged, is_counted: np.ndarray) -> tuple[int, int, int]:
        """Count a feature's present values, and the unseen and the added ones among them. Floats give zeros."""
        if ids.dtype != np.int32:
            return 0, 0, 0
        if ids.offsets:
            is_counted = np.repeat(is_counted, np.diff(ids.offsets[0]))
        owner = self._encoder.features[self._encoder.owner(name)]

        def count_from(first: int) -> int:
            return int(np.count_nonzero((ids.values >= first) & is_counted))

        values = count_from(UNSEEN)
        known = count_from(FIRST_ID + getattr(owner, "oov_buckets", 0))
        added = count_from(self._earlier_sizes[name]) if name in self._earlier_sizes else 0
        return values, values - known, added


def _are_missing(input: Input, values: pa.Array) -> np.ndarray:
    if input.multi:
        return vector_sizes(values) == 0
    return values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
