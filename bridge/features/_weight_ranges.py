"""Find the range of each feature's weights in the training rows. A model gets no weight far outside that range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import unnested
from .._arrow.ragged import offsets_of
from .._arrow.schema import ml_kind
from .._arrow.vector_rows import cells_of, dense_values, vector_sizes
from .._base.errors import ElementError
from ._counting import CountedItems, KeepRule, keys_only
from ._inputs import read_input
from ._kinds.base import Encoder, Input, numbers_of
from ._kinds.vector import MIN_SPARSE_SIZE

SIGNS = (-1, 1)


@dataclass(frozen=True)
class WeightRange:
    """The statistic that gives the lowest and the highest weight, each of which is 0 if no weight has that sign.

    `input` has weights, or vectors, whose values act as weights if the vectors stay sparse. Each sign has a slot. A
    magnitude's key is its negated bits, so the largest magnitude has the lowest key.
    """

    input: Input
    are_summed: bool  # True for an indicator, which adds up a row's weights.

    @property
    def inputs(self) -> list[Input]:
        return [self.input]

    @property
    def keep_rules(self) -> list[KeepRule]:
        return [KeepRule(max_items=1, rank_by="key") for _ in SIGNS]

    def count(self, chunk: Mapping[str, DictionaryColumn]) -> list[CountedItems]:
        column = chunk[self.input.column]
        try:
            lengths, values = _values(self.input, read_input(self.input, column).values)
        except (pa.ArrowInvalid, ElementError):  # Applying the feature raises this again, and can name the row.
            return [_as_item(0.0) for _ in SIGNS]
        is_used = column.counts() > 0
        if not is_used.all():
            values = values[np.repeat(is_used, lengths)]
            lengths = lengths[is_used]
        by_sign = []
        for sign in SIGNS:
            magnitudes = np.where(np.isfinite(values), sign * values, 0).clip(0)
            if self.are_summed and len(magnitudes):
                magnitudes = np.add.reduceat(magnitudes, offsets_of(lengths[lengths > 0])[:-1])
            by_sign.append(_as_item(magnitudes.max(initial=0) + 0.0))
        return by_sign

    def result(self, kept: Sequence[CountedItems]) -> tuple[float, float]:
        negative, positive = (float((-items.keys.view(np.int64)).view(np.float64).sum()) for items in kept)
        return 0.0 - negative, positive


def weight_statistics(encoder: Encoder) -> dict[str, WeightRange]:
    """Return the statistic for each feature that has weights, or may come to have them."""
    last_inputs = {name: encoder.inputs_of(name)[-1] for name in encoder.features}
    return {
        name: WeightRange(input, are_summed=getattr(encoder.features[name], "indicator", False))
        for name, input in last_inputs.items()
        if input.form in ("weight", "vector")
    }


def _as_item(magnitude: float) -> CountedItems:
    key = -np.array([magnitude], np.float64).view(np.int64)
    return keys_only(key.view(np.uint64), np.ones(1, np.int64))


def _values(input: Input, array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of weights in each row, and all weights end to end."""
    if input.form == "vector":
        sizes = vector_sizes(array)
        if sizes.max(initial=0) < MIN_SPARSE_SIZE:
            return np.zeros_like(sizes), np.zeros(0)
        if not ml_kind(array.type):
            return sizes, dense_values(array)
        counts, _, values = cells_of(array)
        return counts, values
    lengths, items = unnested(array) if input.multi else (np.ones(len(array), np.int64), array)
    return lengths, np.nan_to_num(numbers_of(items.cast(pa.float64())), nan=1.0)  # A missing weight is 1.
