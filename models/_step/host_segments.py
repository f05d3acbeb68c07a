"""`Segments` for a CPU, found with NumPy. A CPU adds in the items' own order, so it needs only each item's run."""

from __future__ import annotations

import numpy as np

from .segments import Segments

MARKED_ROWS_PER_ITEM = 100  # up to here, marking all rows that occur is quicker than a sort


def segments_by_key(keys: np.ndarray, end: int, size: int) -> Segments:
    """As `find_runs`."""
    keys = np.minimum(keys, np.uint32(end))
    ranks = _ranks_by_marking(keys, end) if end <= MARKED_ROWS_PER_ITEM * len(keys) else _ranks_by_sorting(keys)
    is_nothing = keys == end
    found = int(ranks.max()) + 1 - is_nothing.any()
    ranks[is_nothing] = size
    distinct = np.arange(end, end + size + 1, dtype=np.uint32)
    distinct[ranks] = keys
    return Segments(None, ranks.astype(np.uint32), distinct[:size], np.array([found], np.uint32))


def pair_representatives(by_key: Segments, lanes: int) -> np.ndarray:
    """For each item, the position of one that stands for all with its key in its lane."""
    runs = np.reshape(by_key.run, (lanes, -1))
    leaders = np.arange(runs.size, dtype=np.uint32).reshape(runs.shape)
    last_written = np.empty(len(by_key.keys) + 1, np.uint32)
    for own_runs, positions in zip(runs.astype(np.intp), leaders, strict=True):
        last_written[own_runs] = positions
        positions[:] = last_written.take(own_runs)
    return leaders.ravel()


def pairs_by_owner(keys: np.ndarray, end: int, each: int, lanes: int) -> Segments:
    """As `find_runs` with `lanes`, but the runs are sorted only by `key // each`, and then by lane."""
    leaders = pair_representatives(segments_by_key(keys, end, len(keys)), lanes)
    keys = np.where(leaders == np.arange(len(keys)), keys, np.uint32(end))
    order = np.argsort((keys // np.uint32(each)).astype(np.uint16), kind="stable")
    numbers = np.empty(len(keys), np.uint32)
    numbers[order] = np.arange(len(keys), dtype=np.uint32)
    return Segments(None, numbers.take(leaders), keys.take(order), np.array([np.count_nonzero(keys < end)], np.uint32))


def _ranks_by_marking(keys: np.ndarray, end: int) -> np.ndarray:
    """How many distinct keys are below each: the bits that are set before its own."""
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
