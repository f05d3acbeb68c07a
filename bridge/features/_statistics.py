"""Compute in one pass all that features learn: vocabularies, samples of numbers and vectors, and ranges of weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._exchange.packed import PackedRows, concat_packed
from .._exchange.pipeline import ShufflePipeline
from . import _sample, _weight_ranges
from ._counting import KeepRule, count_and_select, entries
from ._kinds.base import Encoder, Input, Sample, VectorSample
from ._kinds.vocabulary import Vocabulary
from ._vector_sample import KEEPS, vector_entries, vector_sample
from ._vocabulary import counted_vocabulary, value_counts
from ._weight_ranges import Weights, weight_entries, weight_range

ChunkStep = Callable[[Mapping[str, DictionaryColumn]], Iterator[PackedRows]]


class Chunks(Protocol):
    """A source of rows that is processed in chunks. `buckets` is enough buckets for a shuffle of all its values."""

    @property
    def buckets(self) -> int: ...

    def fields(self, columns: Sequence[str]) -> dict[str, pa.Field]:
        """Return the columns' Arrow fields. Raises `FeatureError` if a name is missing or ambiguous."""

    def pipeline(self, columns: Sequence[str], step: ChunkStep) -> ShufflePipeline:
        """Start a pipeline whose first step is `step`, run on each chunk of `columns`."""


class Statistics(NamedTuple):
    """Statistics by feature name. A vocabulary or a sample covers the values of all features with that owner."""

    vocabularies: dict[str, pa.Table]
    samples: dict[str, Sample | VectorSample]
    weight_ranges: dict[str, tuple[float, float]]


def statistics_of(
    chunks: Chunks,
    encoder: Encoder,
    counted: Mapping[str, Vocabulary],
    sampled: Sequence[str],
    weighted: Mapping[str, Weights],
) -> Statistics:
    """Count the vocabularies `counted`, sample the features `sampled`, and find the weight ranges of `weighted`.

    Each statistic gets one or two slots of a single `count_and_select`, so the rows are read only once.
    """
    if not counted and not sampled and not weighted:
        return Statistics({}, {}, {})
    inputs_by_owner: dict[str, list[Input]] = {}
    for name in encoder.features:
        inputs_by_owner.setdefault(encoder.owner(name), []).append(encoder.inputs_of(name)[0])
    values = [(slot, input) for slot, owner in enumerate(counted) for input in inputs_by_owner[owner]]
    of_vectors = {owner: inputs_by_owner[owner][0] for owner in sampled if inputs_by_owner[owner][0].want == "vector"}
    groups = {owner: inputs_by_owner[owner] for owner in sampled if owner not in of_vectors}
    numbers = sorted({input for group in groups.values() for input in group}, key=repr)
    keeps = [KeepRule(feature.min_count, feature.max_size) for feature in counted.values()]
    vectors = [(len(keeps) + len(KEEPS) * index, input) for index, input in enumerate(of_vectors.values())]
    keeps += KEEPS * len(vectors)
    weights = [
        (len(keeps) + len(_weight_ranges.KEEPS) * index, source) for index, source in enumerate(weighted.values())
    ]
    keeps += _weight_ranges.KEEPS * len(weights)
    if numbers:
        keeps.append(KeepRule(most=_sample.SAMPLE_ROWS + 1, merit="priority"))

    inputs = [*(input for _, input in (*values, *vectors)), *(source.input for source in weighted.values()), *numbers]
    conforming = Encoder({}, frozenset(), {}, encoder.rules)  # Tasks don't need the vocabularies.
    step = functools.partial(_entries, conforming, values, vectors, weights, numbers, len(keeps) - 1, chunks.buckets)
    kept = count_and_select(chunks.pipeline(list(dict.fromkeys(input.column for input in inputs)), step), keeps)
    vocabularies = {owner: counted_vocabulary(kept[slot]) for slot, owner in enumerate(counted)}
    samples: dict[str, Sample | VectorSample] = {}
    for owner, (slot, input) in zip(of_vectors, vectors, strict=True):
        samples[owner] = vector_sample(input, kept[slot], kept[slot + 1])
    if numbers:
        samples.update(zip(groups, _sample.samples_of(kept[-1], numbers, list(groups.values())), strict=True))
    weight_ranges = {
        name: weight_range(*kept[slot : slot + 2]) for name, (slot, _) in zip(weighted, weights, strict=True)
    }
    return Statistics(vocabularies, samples, weight_ranges)


def _entries(
    encoder: Encoder,
    values: Sequence[tuple[int, Input]],
    vectors: Sequence[tuple[int, Input]],
    weights: Sequence[tuple[int, Weights]],
    numbers: Sequence[Input],
    sample_slot: int,
    buckets: int,
    columns: Mapping[str, DictionaryColumn],
) -> Iterator[PackedRows]:
    columns = encoder.conformed(columns)
    parts = [entries(slot, *value_counts(input, columns[input.column]), buckets) for slot, input in values]
    for slot, input in vectors:
        parts += vector_entries(slot, input, columns[input.column], buckets)
    for slot, source in weights:
        parts += weight_entries(slot, source, columns[source.input.column], buckets)
    if numbers:
        parts.append(entries(sample_slot, *_sample.row_counts(numbers, columns), buckets))
    if parts:
        yield concat_packed(parts)
