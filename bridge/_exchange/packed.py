"""The form in which rows go through a shuffle: a few fixed-size fields, and an optional string of bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class PackedRows:
    """Rows together with the buckets to which the next shuffle sends them.

    `rows` is a structured array `(n,)` of the fixed-size fields, and `buckets` is int32 `(n,)`. `payloads` is a large
    binary array with each row's variable-length bytes, if there are any.
    """

    rows: np.ndarray
    buckets: np.ndarray
    payloads: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + (0 if self.payloads is None else self.payloads.nbytes)

    def take(self, indices: np.ndarray) -> PackedRows:
        payloads = None if self.payloads is None else self.payloads.take(indices)
        return PackedRows(self.rows.take(indices), self.buckets.take(indices), payloads)

    def slice(self, start: int, stop: int) -> PackedRows:
        payloads = None if self.payloads is None else self.payloads[start:stop]
        return PackedRows(self.rows[start:stop], self.buckets[start:stop], payloads)

    def with_buckets(self, buckets: np.ndarray) -> PackedRows:
        return replace(self, buckets=buckets.astype(np.int32))

    def sorted_by_bucket(self) -> PackedRows:
        """Sort the rows by bucket, keeping their order within a bucket."""
        if (self.buckets[1:] >= self.buckets[:-1]).all():
            return self
        # NumPy uses a radix sort for integers of up to 16 bits.
        narrow = self.buckets.astype(np.min_scalar_type(self.buckets.max()))
        return self.take(np.argsort(narrow, kind="stable"))


def records(dtype: np.dtype, count: int, /, **fields: object) -> np.ndarray:
    """Return a structured array `(count,)` with the given fields set, and all others zero."""
    rows = np.zeros(count, dtype)
    for name, values in fields.items():
        rows[name] = values
    return rows


def concat_packed(parts: Sequence[PackedRows]) -> PackedRows:
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].rows.dtype
    # Concatenating as bytes keeps NumPy from copying field by field.
    rows = np.concatenate([part.rows.view(np.uint8) for part in parts]).view(dtype)
    payloads = None if parts[0].payloads is None else pa.concat_arrays([part.payloads for part in parts])
    return PackedRows(rows, np.concatenate([part.buckets for part in parts]), payloads)


def split_by_bucket(parts: Iterable[PackedRows]) -> Iterator[tuple[int, PackedRows]]:
    """Yield each bucket's number and rows. No bucket may be split between two parts."""
    for part in parts:
        part = part.sorted_by_bucket()
        for start, stop in pairwise(bucket_edges(part)):
            yield int(part.buckets[start]), part.slice(start, stop)


def bucket_edges(part: PackedRows) -> list[int]:
    """Return the row at which each bucket of a sorted part starts, and then the number of rows."""
    changes = np.flatnonzero(part.buckets[1:] != part.buckets[:-1]) + 1
    return [0, *changes.tolist(), len(part)]


def range_partition(keys: np.ndarray, buckets: int | np.ndarray) -> np.ndarray:
    """Map uniformly distributed uint64 keys to int32 buckets. A larger key never gets an earlier bucket."""
    return ((keys >> np.uint64(32)) * np.asarray(buckets, np.uint64) >> np.uint64(32)).astype(np.int32)


def pair_keys(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Combine each uint64 key with another integer into one uint64 hash."""
    return keys + others.astype(np.uint64) * GOLDEN_RATIO


def group_pairs(keys: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order in which equal `(key, other)` pairs are adjacent, and where each group starts in that order."""
    hashes = pair_keys(keys, others)
    order = np.argsort(hashes)
    is_new = _differs(hashes.take(order))
    if (_differs(others.take(order)) & ~is_new).any():  # Two different pairs have the same hash.
        order = np.lexsort((others, keys))
        is_new = _differs(keys[order]) | _differs(others[order])
    return order, np.flatnonzero(is_new)


def argsort_with_ties(values: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Return the order of `values`, and of `ties` where those are equal. It is fast if no two values are."""
    order = np.argsort(values)
    return order if _differs(values.take(order)).all() else np.lexsort((ties, values))


def _differs(values: np.ndarray) -> np.ndarray:
    """Return whether each value differs from the one before it. The first one always does."""
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return differs
