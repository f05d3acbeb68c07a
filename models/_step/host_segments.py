"""Find `Segments` with NumPy, for a CPU. A CPU sums the items in their original order, so `order` is left out."""

from __future__ import annotations

import numpy as np

from .segments import Segments

MAX_BITMAP_ROWS_PER_ITEM = 100  # up to this many table rows per item, a bitmap is faster than a sort


def segments_by_key(keys: np.ndarray, end: int, size: int) -> Segments:
    """Group equal keys into at most `size` segments, as `find_segments` does. Keys from `end` on belong to none."""
    keys = np.minimum(keys, np.uint32(end))
    is_small_table = end <= MAX_BITMAP_ROWS_PER_ITEM * len(keys)
    ranks = _ranks_by_bitmap(keys, end) if is_small_table else _ranks_by_sorting(keys)
    is_padding = keys == end
    num_segments = int(ranks.max()) + 1 - is_padding.any()
    ranks[is_padding] = size
    distinct_keys = np.arange(end, end + size + 1, dtype=np.uint32)  # The last entry takes the padding's keys.
    distinct_keys[ranks] = keys
    return Segments(None, ranks.astype(np.uint32), distinct_keys[:size], np.array([num_segments], np.uint32))


def pair_representatives(by_key: Segments, lanes: int) -> np.ndarray:
    """For each item, return the position of one item that represents all those with its key in its lane."""
    segments_by_lane = np.reshape(by_key.ids, (lanes, -1))
    representatives = np.arange(segments_by_lane.size, dtype=np.uint32).reshape(segments_by_lane.shape)
    last_written = np.empty(len(by_key.keys) + 1, np.uint32)
    for lane_segments, positions in zip(segments_by_lane.astype(np.intp), representatives, strict=True):
        # Each item writes its position under its segment, and then all read the one that was written last.
        last_written[lane_segments] = positions
        positions[:] = last_written.take(lane_segments)
    return representatives.ravel()


def pairs_by_owner(keys: np.ndarray, end: int, rows_per_shard: int, lanes: int) -> Segments:
    """Group items by (lane, key). The segments are sorted only by the device that owns the key, and then by lane."""
    representatives = pair_representatives(segments_by_key(keys, end, len(keys)), lanes)
    is_representative = representatives == np.arange(len(keys))
    keys = np.where(is_representative, keys, np.uint32(end))
    owners = (keys // np.uint32(rows_per_shard)).astype(np.uint16)  # NumPy sorts 16 bits by radix, in linear time.
    order = np.argsort(owners, kind="stable")
    new_positions = np.empty(len(keys), np.uint32)
    new_positions[order] = np.arange(len(keys), dtype=np.uint32)
    num_segments = np.array([np.count_nonzero(keys < end)], np.uint32)
    return Segments(None, new_positions.take(representatives), keys.take(order), num_segments)


def _ranks_by_bitmap(keys: np.ndarray, end: int) -> np.ndarray:
    """Count the distinct keys below rows_per_shard key, as the bits that are set before its own in a bitmap."""
    is_marked = np.zeros(end // 32 * 32 + 32, bool)
    indices = keys.astype(np.intp)
    is_marked[indices] = True
    words = np.packbits(is_marked, bitorder="little").view("<u4")
    ranks_after = np.cumsum(np.bitwise_count(words), dtype=np.intp)
    indices >>= 5  # Each is now the index of a key's 32-bit word.
    from_own_bit_on = words.take(indices) >> (keys & np.uint32(31))
    return ranks_after.take(indices) - np.bitwise_count(from_own_bit_on)


def _ranks_by_sorting(keys: np.ndarray) -> np.ndarray:
    # One sort of (key, position) pairs takes a quarter of the time of `np.unique`'s argsort.
    pairs = np.sort((keys.astype(np.int64) << 31) | np.arange(len(keys)))
    sorted_keys = pairs >> 31
    positions = pairs & ((1 << 31) - 1)
    ranks = np.empty(len(keys), np.intp)
    ranks[positions] = np.cumsum(np.diff(sorted_keys, prepend=sorted_keys[0]) > 0)
    return ranks
