"""The shuffle of an epoch, as a pure mapping from position to row.

It uses only integer arithmetic and SHA-256, so no library's version can change it. A test pins the order.
"""

from __future__ import annotations

import hashlib

import numpy as np

ROUNDS = 8
MULTIPLIERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)


def permuted(positions: np.ndarray, size: int, *key: object) -> np.ndarray:
    """Evaluate at `positions` the permutation of `range(size)` that `key` selects.

    A Feistel network permutes the next power of two. A result outside the range goes through the network again, which
    is known as cycle walking.
    """
    bits = max(6, (size - 1).bit_length())
    keys = key_words(*key)
    rows = _feistel(positions, bits, keys)
    outside = np.flatnonzero(rows >= size)
    while len(outside):
        rows[outside] = again = _feistel(rows[outside], bits, keys)
        outside = outside[again >= size]
    return rows


def rows_at(positions: np.ndarray, size: int, seed: int, epoch: int, block_size: int | None, blocks: int) -> np.ndarray:
    """Return the rows at the ascending `positions` of an epoch.

    With `block_size`, the rows are split, from a random start, into `blocks` stripes, and each stripe is walked in a
    random direction. A window holds the next block of every stripe, shuffled. Since each stripe advances steadily, a
    file that straddles two blocks is needed by two consecutive windows, and is still cached for the second.
    """
    if block_size is None or block_size * blocks >= size:
        return permuted(positions, size, seed, epoch)
    window = block_size * blocks
    places = np.empty_like(positions)
    for number in range(int(positions[0]) // window, int(positions[-1]) // window + 1):
        start = number * window
        part = slice(*np.searchsorted(positions, [start, start + window]))
        places[part] = start + permuted(positions[part] - start, min(window, size - start), seed, epoch, number)
    step, stripe = np.divmod(places, blocks)
    lengths = size // blocks + (np.arange(blocks) < size % blocks)
    backwards = np.array([key_words(seed, epoch, "direction", i)[0] & 1 for i in range(blocks)], bool)
    high, low = map(int, key_words(seed, epoch, "start")[:2])
    within = np.where(backwards[stripe], lengths[stripe] - 1 - step, step)
    return ((np.cumsum(lengths) - lengths)[stripe] + within + (high << 32 | low) % size) % size


def key_words(*key: object) -> np.ndarray:
    """Derive a uint32 for each Feistel round from `key`."""
    return np.frombuffer(hashlib.sha256(" ".join(map(str, key)).encode()).digest(), "<u4", ROUNDS)


def _feistel(values: np.ndarray, bits: int, keys: np.ndarray) -> np.ndarray:
    """Permute integers of `bits` bits by a Feistel network, with one round for each key.

    A round adds a hash of the right half to the left half, and swaps the two. That can be undone whatever the hash is,
    so no two values collide.
    """
    left_bits = bits // 2
    right_bits = bits - bits // 2
    left = (values >> right_bits).astype(np.uint32)
    right = (values & (1 << right_bits) - 1).astype(np.uint32)
    for key in keys:
        mixed = (right ^ key) * MULTIPLIERS[0]
        mixed ^= mixed >> np.uint32(15)
        mixed *= MULTIPLIERS[1]
        mixed >>= np.uint32(32 - left_bits)
        # Addition, unlike xor, can also give odd permutations.
        mixed += left
        mixed &= np.uint32((1 << left_bits) - 1)
        left, right, left_bits, right_bits = right, mixed, right_bits, left_bits
    return left.astype(np.int64) << right_bits | right
