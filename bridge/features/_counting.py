"""Count items exactly across all tasks, and select the top ones. Only those reach the driver.

An item is, for example, a value of a vocabulary or a row of a sample. Its slot is the index of the statistic that it
belongs to, and its bytes are the tail of its packed row.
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
from .._exchange.packed import PackedRows, concat_packed, group_pairs, pair_keys, range_partition, records
from .._exchange.pipeline import ShufflePipeline

ENTRY = np.dtype([("key", "u8"), ("count", "i8"), ("slot", "i4")])
HELD_BYTES = 32 << 20


class KeepRule(NamedTuple):
    """Which items of a slot to keep, among those counted at least `min_count` times.

    `merit` ranks them by highest count, highest priority or lowest key. At most `most` are kept, and only as many as
    have `most_bytes` in their tails.
    """

    min_count: int = 1
    most: int | None = None
    merit: Literal["count", "priority", "key"] = "count"
    most_bytes: int | None = None

    def cuts(self, part: PackedRows) -> bool:
        """Return whether `part` exceeds a limit."""
        return len(part) > (self.most or np.inf) or part.nbytes > (self.most_bytes or np.inf)


def entries(slot: int, keys: np.ndarray, counts: np.ndarray, tails: pa.Array, buckets: int) -> PackedRows:
    """Pack items of one slot for the shuffle, so that equal keys go to the same bucket."""
    rows = records(ENTRY, len(keys), key=keys, count=counts, slot=slot)
    return PackedRows(rows, range_partition(pair_keys(keys, np.array([slot])), buckets), tails)


def count_and_select(pipeline: ShufflePipeline, keeps: Sequence[KeepRule]) -> list[PackedRows]:
    """Sum the counts in a pipeline of `entries`, and return each slot's kept items, best first."""
    pipeline = pipeline.shuffled(ENTRY, functools.partial(_count, keeps))
    if any(keep.most or keep.most_bytes for keep in keeps):
        pipeline = pipeline.shuffled(ENTRY, functools.partial(_select_top, keeps), whole_buckets=False)
    nothing = PackedRows(records(ENTRY, 0), np.zeros(0, np.int32), pa.array([], pa.large_binary()))
    kept = concat_packed([nothing, *pipeline.collect_rows(ENTRY)])
    return [_ranked(part, keep) for part, keep in zip(_by_slot(kept, len(keeps)), keeps, strict=True)]


def priorities(rows: np.ndarray) -> np.ndarray:
    """Return each item's sampling priority: its count divided by its key, read as a number in (0, 1]."""
    return rows["count"] / ((rows["key"] >> np.uint64(11)) + np.uint64(1)) * 2.0**53


def _count(keeps: Sequence[KeepRule], parts: Iterator[PackedRows]) -> Iterator[PackedRows]:
    min_counts = np.array([keep.min_count for keep in keeps])
    return _select_top(keeps, (_merged(run, min_counts) for run in parts))


def _merged(run: PackedRows, min_counts: np.ndarray) -> PackedRows:
    """Sum the counts of equal items, and drop the items below their slot's minimum count."""
    slots = np.ascontiguousarray(run.rows["slot"])
    order, starts = group_pairs(run.rows["key"], slots)
    counts = np.add.reduceat(np.ascontiguousarray(run.rows["count"]).take(order), starts)
    firsts = order.take(starts)
    frequent = counts >= min_counts.take(slots.take(firsts))
    merged = run.take(firsts[frequent])
    merged.rows["count"] = counts[frequent]
    return merged


def _select_top(keeps: Sequence[KeepRule], parts: Iterable[PackedRows]) -> Iterator[PackedRows]:
    """Select each slot's top items, and send each slot to its own bucket.

    Items are pruned whenever they outgrow both `HELD_BYTES` and twice what was last kept, which bounds the memory.
    """
    held: list[PackedRows] = []
    size = 0
    limit = HELD_BYTES
    for part in parts:
        held.append(part)
        size += part.nbytes
        if size > limit:
            held = _cut(concat_packed(held), keeps)
            size = sum(part.nbytes for part in held)
            limit = max(limit, 2 * size)
    if held:
        yield concat_packed(_cut(concat_packed(held), keeps))


def _cut(part: PackedRows, keeps: Sequence[KeepRule]) -> list[PackedRows]:
    slots = zip(_by_slot(part, len(keeps)), keeps, strict=True)
    return [_ranked(items, keep) if keep.cuts(items) else items for items, keep in slots]


def _by_slot(part: PackedRows, slots: int) -> list[PackedRows]:
    part = part.sent_to(part.rows["slot"]).by_bucket()
    edges = offsets_of(np.bincount(part.buckets, minlength=slots)).tolist()
    return [part.slice(edges[slot], edges[slot + 1]) for slot in range(slots)]


def _ranked(part: PackedRows, keep: KeepRule) -> PackedRows:
    """Sort the items best first, and apply the limits. Ties are broken by content, never by order of arrival."""
    merit = part.rows["count"] if keep.merit == "count" else priorities(part.rows)
    table = pa.table(
        {"merit": np.ascontiguousarray(merit), "bytes": part.tails, "key": part.rows["key"].view(np.int64)}
    )
    by_merit = [] if keep.merit == "key" else [("merit", "descending"), ("bytes", "ascending")]
    order = pc.sort_indices(table, [*by_merit, ("key", "ascending")]).to_numpy()[: keep.most].view(np.int64)
    if keep.most_bytes:
        order = order[np.cumsum(np.diff(bytes_of(part.tails)[0])[order]) <= keep.most_bytes]
    return part.take(order)
