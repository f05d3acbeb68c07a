"""Compute in one pass all that features learn: vocabularies, samples of numbers and vectors, and ranges of weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._exchange.packed import PackedRows
from .._exchange.pipeline import ShufflePipeline
from ._counting import CountedItems, KeepRule, count_and_select, pack_slots
from ._kinds.base import Encoder, Input

Key = TypeVar("Key", bound=Hashable)
Chunk = Mapping[str, DictionaryColumn]
ChunkStep = Callable[[Chunk], Iterator[PackedRows]]


class Chunks(Protocol):
    """A source of rows that is processed in chunks. `buckets` is enough buckets for a shuffle of all its values."""

    @property
    def buckets(self) -> int: ...

    def fields(self, columns: Sequence[str]) -> dict[str, pa.Field]:
        """Return the columns' Arrow fields. Raises `FeatureError` if a name is missing or ambiguous."""

    def pipeline(self, columns: Sequence[str], step: ChunkStep) -> ShufflePipeline:
        """Start a pipeline whose first step is `step`, run on each chunk of `columns`."""


class Statistic(Protocol):
    """Something that follows from the top items of one or more slots, with a rule in `keep_rules` for each slot."""

    @property
    def inputs(self) -> Sequence[Input]: ...

    @property
    def keep_rules(self) -> Sequence[KeepRule]: ...

    def count(self, chunk: Chunk) -> Sequence[CountedItems]:
        """Count one chunk's items for each slot. This runs in a task."""

    def result(self, kept: Sequence[CountedItems]) -> Any:
        """Compute the statistic from the items that each slot has kept. This runs on the driver."""


def compute_statistics(chunks: Chunks, encoder: Encoder, statistics: Mapping[Key, Statistic]) -> dict[Key, Any]:
    """Return each statistic's result, from one pass over the rows as `encoder` conforms them."""
    if not statistics:
        return {}
    columns = dict.fromkeys(input.column for statistic in statistics.values() for input in statistic.inputs)
    rules_only = Encoder({}, frozenset(), {}, encoder.rules)  # Tasks don't need the vocabularies.
    step = functools.partial(_count_chunk, rules_only, list(statistics.values()), chunks.buckets)
    keep_rules = [rule for statistic in statistics.values() for rule in statistic.keep_rules]
    kept_by_slot = iter(count_and_select(chunks.pipeline(list(columns), step), keep_rules))
    results = {}
    for key, statistic in statistics.items():
        results[key] = statistic.result(list(itertools.islice(kept_by_slot, len(statistic.keep_rules))))
    return results


def _count_chunk(encoder: Encoder, statistics: Iterable[Statistic], buckets: int, chunk: Chunk) -> Iterator[PackedRows]:
    chunk = encoder.conformed(chunk)
    yield pack_slots([items for statistic in statistics for items in statistic.count(chunk)], buckets)
