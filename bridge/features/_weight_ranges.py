"""Find the range of each feature's weights in the training rows. A model gets no weight far outside that range."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import unnested
from .._arrow.ragged import offsets_of
from .._arrow.schema import ml_kind
from .._base.errors import ElementError
from .._exchange.packed import PackedRows
from ._counting import KeepRule, entries
from ._inputs import read_input
from ._kinds.base import Encoder, Input, numbers_of
from ._kinds.vector import MIN_SPARSE_SIZE
from ._kinds.vector_rows import cells_of, dense_values, vector_sizes

SIGNS = (-1, 1)
# A magnitude's key is its negated bits, so the largest magnitude has the lowest key.
KEEPS = (KeepRule(most=1, merit="key"),) * len(SIGNS)


class Weights(NamedTuple):
    """A column of weights, or a column of vectors, whose values act as weights if the vectors stay sparse."""

    input: Input
    are_summed: bool  # True for an indicator, which adds up a row's weights.


def weights_by_feature(encoder: Encoder) -> dict[str, Weights]:
    inputs = {name: encoder.inputs_of(name)[-1] for name in encoder.features}
    return {
        name: Weights(input, getattr(encoder.features[name], "indicator", False))
        for name, input in inputs.items()
        if input.want in ("weight", "vector")
    }


def weight_entries(slot: int, weights: Weights, column: DictionaryColumn, buckets: int) -> list[PackedRows]:
    """Return a chunk's largest magnitude of a negative weight for `slot`, and of a positive one for the next slot."""
    try:
        lengths, values = _values(weights.input, read_input(weights.input, column).values)
    # The error is raised when the feature is applied, where it can name the row.
    except (pa.ArrowInvalid, ElementError):
        return []
    is_used = column.counts() > 0
    if not is_used.all():
        values = values[np.repeat(is_used, lengths)]
        lengths = lengths[is_used]
    parts = []
    for index, sign in enumerate(SIGNS):
        magnitudes = np.where(np.isfinite(values), sign * values, 0).clip(0)
        if weights.are_summed and len(magnitudes):
            magnitudes = np.add.reduceat(magnitudes, offsets_of(lengths[lengths > 0])[:-1])
        key = -np.array([magnitudes.max(initial=0) + 0.0], np.float64).view(np.int64)
        parts.append(
            entries(slot + index, key.view(np.uint64), np.ones(1), pa.array([b""], pa.large_binary()), buckets)
        )
    return parts


def weight_range(negative: PackedRows, positive: PackedRows) -> tuple[float, float]:
    """Decode the lowest and the highest weight from the two slots. Each is 0 if no weight has that sign."""
    low, high = ((-kept.rows["key"].astype(np.int64)).view(np.float64).sum() for kept in (negative, positive))
    return 0.0 - float(low), float(high)


def _values(input: Input, array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of weights in each row, and all weights end to end."""
    if input.want == "vector":
        sizes = vector_sizes(array)
        if sizes.max(initial=0) < MIN_SPARSE_SIZE:
            return np.zeros_like(sizes), np.zeros(0)
        if not ml_kind(array.type):
            return sizes, dense_values(array)
        counts, _, values = cells_of(array)
        return counts, values
    lengths, items = unnested(array) if input.multi else (np.ones(len(array), np.int64), array)
    return lengths, np.nan_to_num(numbers_of(items.cast(pa.float64())), nan=1.0)  # A missing weight is 1.
