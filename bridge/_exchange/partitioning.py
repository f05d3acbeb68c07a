"""Spread buckets evenly over Spark's partitions. Hashing the buckets' numbers would leave some tasks with far more."""

from __future__ import annotations

import numpy as np

SEED = np.uint32(42)  # the seed of Spark's hash partitioning


def round_robin_sql(column: str, partitions: int) -> str:
    """Return SQL for a key by which `repartition(partitions, key)` sends the value `v` to partition `v % partitions`.

    A platform that hashes differently still keeps equal values together.
    """
    keys = ", ".join(map(str, _key_for_each_partition(partitions)))
    return f"get(array({keys}), pmod({column}, {partitions}))"


def _key_for_each_partition(partitions: int) -> list[int]:
    candidates = partitions
    while True:
        candidates *= 4
        targets = _murmur3(np.arange(candidates, dtype=np.uint32)).view(np.int32) % partitions
        reached, keys = np.unique(targets, return_index=True)
        if len(reached) == partitions:
            return keys.tolist()


def _murmur3(values: np.ndarray) -> np.ndarray:
    """Hash 32-bit integers as Spark's `hash` does."""
    mixed = _rotate_left(values * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    hashes = _rotate_left(SEED ^ mixed, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    hashes ^= np.uint32(values.itemsize)
    hashes = (hashes ^ (hashes >> 16)) * np.uint32(0x85EBCA6B)
    hashes = (hashes ^ (hashes >> 13)) * np.uint32(0xC2B2AE35)
    return hashes ^ (hashes >> 16)


def _rotate_left(values: np.ndarray, bits: int) -> np.ndarray:
    return (values << bits) | (values >> (32 - bits))
