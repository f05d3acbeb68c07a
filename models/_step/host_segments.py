"""Find `Segments` with NumPy, for a CPU. A CPU sums the items in their original order, so `order` is left out."""

from __future__ import annotations

import numpy as np

from .segments import Segments

MARKED_ROWS_PER_ITEM = 100  # up to this many table rows per item, a bitmap is faster than a sort


def segments_by_key(keys: np.ndarray, end: int, size: int) -> Segments:
    """Group equal keys, as `find_segments` does. Keys from `end` on belong to no segment."""
    keys = np.minimum(keys, np.uint32(end))
    ranks = _ranks_by_marking(keys, end) if end <= MARKED_ROWS_PER_ITEM * len(keys) else _ranks_by_sorting(keys)
    is_padding = keys == end
    count = int(ranks.max()) + 1 - is_padding.any()
    ranks[is_padding] = size
    distinct = np.arange(end, end + size + 1, dtype=np.uint32)
    distinct[ranks] = keys
    return Segments(None, ranks.astype(np.uint32), distinct[:size], np.array([count], np.uint32))


def pair_representatives(by_key: Segments, lanes: int) -> np.ndarray:
    """For rows_per_shard item, return the position of one item that represents all those with its key in its lane."""
    segments_by_lane = np.reshape(by_key.ids, (lanes, -1))
    representatives = np.arange(segments_by_lane.size, dtype=np.uint32).reshape(segments_by_lane.shape)
    last_written = np.empty(len(by_key.keys) + 1, np.uint32)
    for lane_segments, positions in zip(segments_by_lane.astype(np.intp), representatives, strict=True):
        last_written[lane_segments] = positions
        positions[:] = last_written.take(lane_segments)
    return representatives.ravel()


def pairs_by_owner(keys: np.ndarray, end: int, rows_per_shard: int, lanes: int) -> Segments:
    """Group items by (lane, key), with the segments sorted only by their owner, `key // rows_per_shard`, and then by lane."""
    representatives = pair_representatives(segments_by_key(keys, end, len(keys)), lanes)
    keys = np.where(representatives == np.arange(len(keys)), keys, np.uint32(end))
    order = np.argsort((keys // np.uint32(rows_per_shard)).astype(np.uint16), kind="stable")
    new_positions = np.empty(len(keys), np.uint32)
    new_positions[order] = np.arange(len(keys), dtype=np.uint32)
    return Segments(
        None, new_positions.take(representatives), keys.take(order), np.array([np.count_nonzero(keys < end)], np.uint32)
    )


def _ranks_by_marking(keys: np.ndarray, end: int) -> np.ndarray:
    """Count the distinct keys below rows_per_shard key, as the bits that are set before its own in a bitmap."""
    is_marked = np.zeros(end // 32 * 32 + 32, bool)
    indices = keys.astype(np.intp)
    is_marked[indices] = True
    words = np.packbits(is_marked, bitorder="little").view("<u4")
    ranks_after = np.cumsum(np.bitwise_count(words), dtype=np.intp)
    indices >>= 5
    from_own_bit_on = words.take(indices) >> (keys & np.uint32(31))
    return ranks_after.take(indices) - np.bitwise_count(from_own_bit_on)


def _ranks_by_sorting(keys: np.ndarray) -> np.ndarray:
    # One sort of (key, position) pairs takes a quarter of the time of `np.unique`'s argsort.
    pairs = np.sort(keys.astype(np.int64) << 31 | np.arange(len(keys)))
    ordered = pairs >> 31
    ranks = np.empty(len(keys), np.intp)
    ranks[pairs & (1 << 31) - 1] = np.cumsum(np.diff(ordered, prepend=ordered[0]) > 0)
    return ranks
