"""A bounded sample of numbers that doesn't depend on partitioning. It is exact up to 100,000 distinct rows.

Equal rows have equal hashes, so the rows with the smallest hashes could all be the same. Instead, distinct rows are
counted and then drawn by their priority, count / hash. This is Duffield, Lund and Thorup's priority sampling.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import unnested
from .._arrow.ragged import Ragged, offsets_of
from .._base.hashing import hash_longs, hash_texts, seeds
from .._exchange.packed import PackedRows, group_pairs
from .._exchange.rows import pack_rows, unpack_rows
from ._counting import priorities
from ._inputs import read_input
from ._kinds.base import Input, Sample, numbers_of

SAMPLE_ROWS = 100_000


def row_counts(
    inputs: Sequence[Input], columns: Mapping[str, DictionaryColumn]
) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """Return the hash keys, the counts and the packed bytes of the distinct rows of numbers in a chunk."""
    numbers = [_finite(input, columns[input.column]) for input in inputs]
    keys = seeds(numbers[0].rows)
    for values, offsets in numbers:
        keys = hash_longs(hash_texts(8 * offsets[0], values.view(np.uint8)) if offsets else values, keys)
    order, starts = group_pairs(keys, np.zeros(len(keys), np.int8))
    firsts = order.take(starts)
    return keys.take(firsts), np.diff(starts, append=len(keys)), pack_rows(numbers).take(firsts)


def samples_of(kept: PackedRows, inputs: Sequence[Input], groups: Sequence[Sequence[Input]]) -> list[Sample]:
    """Build a sample for each group of inputs. If not all distinct rows fit, `kept` has one extra row.

    That row's priority is the threshold, which is the least weight that a sampled row gets.
    """
    weights = kept.rows["count"].astype(np.float64)
    if len(weights) > SAMPLE_ROWS:
        weights = np.append(np.maximum(weights[:-1], priorities(kept.rows)[-1]), 0)
    templates = [Ragged(np.zeros(0), (np.zeros(1),) if input.multi else ()) for input in inputs]
    columns = dict(zip(inputs, unpack_rows(kept.tails, templates), strict=True))
    samples = []
    for group in groups:
        values = np.concatenate([columns[input].values for input in group])
        repeats = [np.diff(columns[input].offsets[0]) if input.multi else 1 for input in group]
        value_weights = np.concatenate([np.repeat(weights, count) for count in repeats])
        used = np.flatnonzero(~np.isnan(values) & (value_weights > 0))
        order = used[np.argsort(values[used], kind="stable")]
        samples.append(Sample(values[order], value_weights[order]))
    return samples


def _finite(input: Input, column: DictionaryColumn) -> Ragged:
    """Read an input's numbers, with NaN for everything that isn't finite, and with 0.0 for -0.0."""
    numbers = read_input(input, column)
    array = numbers.values
    offsets: tuple[np.ndarray, ...] = ()
    if input.multi:
        lengths, array = unnested(array)
        offsets = (offsets_of(lengths),)
    values = numbers_of(array)
    finite = Ragged(np.where(np.isfinite(values), values + 0.0, np.nan), offsets)
    return finite if numbers.codes is None else finite.take(numbers.codes)
