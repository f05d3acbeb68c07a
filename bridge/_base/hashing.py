"""Vectorized xxHash64, which gives the same hashes as Spark's `xxhash64`.

It is written in NumPy because executors may not have the `xxhash` package.
"""

from __future__ import annotations

import contextlib
from itertools import pairwise

import numpy as np

SEED = 42  # the seed that Spark uses
PRIME_1 = np.uint64(0x9E3779B185EBCA87)
PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
PRIME_3 = np.uint64(0x165667B19E3779F9)
PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
PRIME_5 = np.uint64(0x27D4EB2F165667C5)
STRIPE = 32  # bytes
FEW_STRINGS = 200


def seeds(count: int) -> np.ndarray:
    return np.full(count, SEED, np.uint64)


def hash_longs(values: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the uint64 hashes of 8-byte values. Spark hashes several columns by using each hash as the next seed."""
    return _avalanche(_absorb_long(seeds + (PRIME_5 + np.uint64(8)), values.view(np.uint64)))


def hash_ints(values: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    return _avalanche(_absorb_int(seeds + (PRIME_5 + np.uint64(4)), values.astype(np.uint32)))


def hash_lists(offsets: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Hash each list of 8-byte values. List `i` is `items[offsets[i] : offsets[i + 1]]`."""
    lengths = np.diff(offsets)
    hashes = seeds(len(lengths))
    rows = np.flatnonzero(lengths)
    for position in range(int(lengths.max(initial=0))):
        hashes[rows] = hash_longs(items[offsets[rows] + position], hashes[rows])
        rows = rows[lengths[rows] > position + 1]
    return hashes


def hash_word(word: bytes, seeds: np.ndarray) -> np.ndarray:
    """Hash one string of fewer than 32 bytes with each of the seeds."""
    hashes = seeds + (PRIME_5 + np.uint64(len(word)))
    for size, absorb in ((8, _absorb_long), (4, _absorb_int), (1, _absorb_byte)):
        while len(word) >= size:
            hashes = absorb(hashes, np.frombuffer(word, f"<u{size}", 1))
            word = word[size:]
    return _avalanche(hashes)


def hash_texts(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Hash each byte string. String `i` is `data[offsets[i] : offsets[i + 1]]`."""
    lengths = np.diff(offsets)
    # NumPy needs a pass for each stripe of the longest string, and `xxhash` needs a call for each string. So `xxhash`
    # is faster when the strings are few or long.
    if len(lengths) < FEW_STRINGS + lengths.max(initial=0):
        with contextlib.suppress(ImportError):
            from xxhash import xxh64_intdigest

            edges = offsets.tolist()
            view = data.data
            return np.array([xxh64_intdigest(view[a:b], SEED) for a, b in pairwise(edges)], "u8")
    hashes = seeds(len(lengths)) + PRIME_5
    if len(long := np.flatnonzero(lengths >= STRIPE)):
        hashes[long] = _hash_stripes(_at_every_byte(data, 8), offsets[long], lengths[long] // STRIPE)
    hashes += lengths.view(np.uint64)
    remaining = lengths % STRIPE
    for size, absorb in ((8, _absorb_long), (4, _absorb_int), (1, _absorb_byte)):
        words = _at_every_byte(data, size)
        while (enough := remaining >= size).any():
            rows = slice(None) if enough.all() else np.flatnonzero(enough)
            hashes[rows] = absorb(hashes[rows], words[offsets[1:][rows] - remaining[rows]])
            remaining[rows] -= size
    return _avalanche(hashes)


def mix(x: np.ndarray) -> np.ndarray:
    """Scramble uint64 values with the finalizer of SplitMix64."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _at_every_byte(data: np.ndarray, size: int) -> np.ndarray:
    """Return an overlapping view whose element `i` is the unsigned integer of `size` bytes that starts at byte `i`."""
    return np.ndarray(max(len(data) - size + 1, 0), f"<u{size}", data, strides=(1,))


def _hash_stripes(words: np.ndarray, starts: np.ndarray, stripes: np.ndarray) -> np.ndarray:
    """Run xxHash64's four accumulators over the whole 32-byte stripes of each string, and merge them."""
    initial = [int(PRIME_1) + int(PRIME_2), int(PRIME_2), 0, -int(PRIME_1)]
    accumulators = np.tile(np.array([(SEED + value) % 2**64 for value in initial], np.uint64), (len(starts), 1))
    rows = np.arange(len(starts))
    for stripe in range(int(stripes.max())):
        positions = starts[rows, None] + np.arange(stripe * STRIPE, (stripe + 1) * STRIPE, 8)
        accumulators[rows] = _rotate_left(accumulators[rows] + words[positions] * PRIME_2, 31) * PRIME_1
        rows = rows[stripes[rows] > stripe + 1]
    hashes = np.zeros(len(starts), np.uint64)
    for accumulator, bits in zip(accumulators.T, (1, 7, 12, 18), strict=True):
        hashes += _rotate_left(accumulator.copy(), bits)
    for accumulator in accumulators.T:
        hashes = (hashes ^ _rotate_left(accumulator * PRIME_2, 31) * PRIME_1) * PRIME_1 + PRIME_4
    return hashes


# The functions below update `hashes` in place, which is twice as fast.


def _absorb_long(hashes: np.ndarray, words: np.ndarray) -> np.ndarray:
    mixed = _rotate_left(words * PRIME_2, 31)
    mixed *= PRIME_1
    hashes ^= mixed
    _rotate_left(hashes, 27)
    hashes *= PRIME_1
    hashes += PRIME_4
    return hashes


def _absorb_int(hashes: np.ndarray, words: np.ndarray) -> np.ndarray:
    hashes ^= words.astype(np.uint64) * PRIME_1
    _rotate_left(hashes, 23)
    hashes *= PRIME_2
    hashes += PRIME_3
    return hashes


def _absorb_byte(hashes: np.ndarray, words: np.ndarray) -> np.ndarray:
    hashes ^= words.astype(np.uint64) * PRIME_5
    _rotate_left(hashes, 11)
    hashes *= PRIME_1
    return hashes


def _avalanche(hashes: np.ndarray) -> np.ndarray:
    hashes ^= hashes >> np.uint64(33)
    hashes *= PRIME_2
    hashes ^= hashes >> np.uint64(29)
    hashes *= PRIME_3
    hashes ^= hashes >> np.uint64(32)
    return hashes


def _rotate_left(hashes: np.ndarray, bits: int) -> np.ndarray:
    high_bits = hashes >> np.uint64(64 - bits)
    hashes <<= np.uint64(bits)
    hashes |= high_bits
    return hashes
