"""Count items exactly across all tasks, and select the top ones. Only those reach the driver.

An item is, for example, a value of a vocabulary or a row of a sample. Items are selected within their slot, of which
each statistic has one or more.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow.lists import bytes_of
from .._arrow.ragged import offsets_of
from .._exchange.packed import (
    PackedRows,
    argsort_with_ties,
    concat_packed,
    group_pairs,
    pair_keys,
    range_partition,
    records,
)
from .._exchange.pipeline import ShufflePipeline

ENTRY = np.dtype([("key", "u8"), ("count", "i8"), ("slot", "i4")])
BUFFER_BYTES = 32 << 20
MAX_MERGED_ON_DRIVER = 4  # The top items of more tasks than this are first merged by another shuffle.


class CountedItems(NamedTuple):
    """Distinct items: their uint64 keys, their counts, and their bytes as a large binary array."""

    keys: np.ndarray
    counts: np.ndarray
    values: pa.Array


class KeepRule(NamedTuple):
    """Which items of a slot to keep, among those counted at least `min_count` times.

    `rank_by` puts first the highest count, the highest priority or the lowest key. At most `max_items` are kept, and
    only as many as have `max_bytes` together.
    """

    min_count: int = 1
    max_items: int | None = None
    rank_by: Literal["count", "priority", "key"] = "count"
    max_bytes: int | None = None

    def is_exceeded_by(self, part: PackedRows) -> bool:
        return len(part) > (self.max_items or np.inf) or part.nbytes > (self.max_bytes or np.inf)


def keys_only(keys: np.ndarray, counts: np.ndarray) -> CountedItems:
    """Return items whose keys say all there is to know about them."""
    return CountedItems(keys, counts, pa.array([b""] * len(keys), pa.large_binary()))


def pack_slots(by_slot: Sequence[CountedItems], buckets: int) -> PackedRows:
    """Pack each slot's items for the shuffle, so that equal items go to the same bucket."""
    keys, counts, values = zip(*by_slot, strict=True)
    all_keys = np.concatenate(keys)
    slots = np.repeat(np.arange(len(keys)), [len(slot_keys) for slot_keys in keys])
    rows = records(ENTRY, len(all_keys), key=all_keys, count=np.concatenate(counts), slot=slots)
    return PackedRows(rows, range_partition(pair_keys(all_keys, slots), buckets), pa.concat_arrays(values))


def count_and_select(pipeline: ShufflePipeline, rules: Sequence[KeepRule]) -> list[CountedItems]:
    """Sum the counts in a pipeline that yields the rows of `pack_slots`. Return each slot's kept items, best first."""
    pipeline = pipeline.shuffled(ENTRY, functools.partial(_count, rules))
    has_few_tasks = pipeline.partitions is not None and pipeline.partitions <= MAX_MERGED_ON_DRIVER
    if not has_few_tasks and any(rule.max_items or rule.max_bytes for rule in rules):
        pipeline = pipeline.shuffled(ENTRY, functools.partial(_select_top, rules), whole_buckets=False)
    no_items = PackedRows(records(ENTRY, 0), np.zeros(0, np.int32), pa.array([], pa.large_binary()))
    collected = concat_packed([no_items, *pipeline.collect_rows(ENTRY)])
    by_slot = []
    for part, rule in zip(_by_slot(collected, len(rules)), rules, strict=True):
        top = _top_items(part, rule)
        by_slot.append(CountedItems(top.rows["key"].copy(), top.rows["count"].copy(), top.payloads))
    return by_slot


def priorities(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each item's sampling priority: its count divided by its key, read as a number in (0, 1]."""
    return counts / ((keys >> np.uint64(11)) + np.uint64(1)) * 2.0**53


def _count(rules: Sequence[KeepRule], parts: Iterator[PackedRows]) -> Iterator[PackedRows]:
    min_counts = np.array([rule.min_count for rule in rules])
    return _select_top(rules, (_merge_equal_items(part, min_counts) for part in parts))


def _merge_equal_items(part: PackedRows, min_counts: np.ndarray) -> PackedRows:
    """Sum the counts of equal items, and drop the items below their slot's minimum count."""
    slots = np.ascontiguousarray(part.rows["slot"])
    order, starts = group_pairs(part.rows["key"], slots)
    counts = np.add.reduceat(np.ascontiguousarray(part.rows["count"]).take(order), starts)
    firsts = order.take(starts)
    is_frequent = counts >= min_counts.take(slots.take(firsts))
    merged = part.take(firsts[is_frequent])
    merged.rows["count"] = counts[is_frequent]
    return merged


def _select_top(rules: Sequence[KeepRule], parts: Iterable[PackedRows]) -> Iterator[PackedRows]:
    """Select each slot's top items, and send each slot to its own bucket.

    Items are pruned whenever they outgrow both `BUFFER_BYTES` and twice what was last kept, which bounds the memory.
    """
    buffered: list[PackedRows] = []
    size = 0
    limit = BUFFER_BYTES
    for part in parts:
        buffered.append(part)
        size += part.nbytes
        if size > limit:
            buffered = _prune(concat_packed(buffered), rules)
            size = sum(part.nbytes for part in buffered)
            limit = max(limit, 2 * size)
    if buffered:
        yield concat_packed(_prune(concat_packed(buffered), rules))


def _prune(part: PackedRows, rules: Sequence[KeepRule]) -> list[PackedRows]:
    slots = zip(_by_slot(part, len(rules)), rules, strict=True)
    return [_top_items(items, rule) if rule.is_exceeded_by(items) else items for items, rule in slots]


def _by_slot(part: PackedRows, slots: int) -> list[PackedRows]:
    part = part.with_buckets(part.rows["slot"]).sorted_by_bucket()
    edges = offsets_of(np.bincount(part.buckets, minlength=slots)).tolist()
    return [part.slice(edges[slot], edges[slot + 1]) for slot in range(slots)]


def _top_items(part: PackedRows, rule: KeepRule) -> PackedRows:
    """Sort the items best first, and apply the limits. Ties are broken by content, never by order of arrival."""
    keys = part.rows["key"]
    if rule.rank_by == "count":
        table = pa.table({"count": part.rows["count"].copy(), "bytes": part.payloads, "key": keys.view(np.int64)})
        sort_keys = [("count", "descending"), ("bytes", "ascending"), ("key", "ascending")]
        order = pc.sort_indices(table, sort_keys).to_numpy().view(np.int64)
    elif rule.rank_by == "priority":
        order = argsort_with_ties(-priorities(keys, part.rows["count"]), keys)
    else:
        order = np.argsort(keys.view(np.int64))
    order = order[: rule.max_items]
    if rule.max_bytes:
        sizes = np.diff(bytes_of(part.payloads)[0])
        order = order[np.cumsum(sizes[order]) <= rule.max_bytes]
    return part.take(order)
