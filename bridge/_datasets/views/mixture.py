"""Rows that each epoch draws anew from several views, in fixed shares.

The draw is a pure function of a row's number, so it takes no memory. It keeps each view's rows in their order, from a
random start, so that a shuffle in blocks still reads only a few files at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from ..._base.hashing import mix
from ..shuffle import key_words
from .chain import chained
from .view import Reindexed, View, digest_of


class Mixture(Reindexed):
    """`rows` rows, or as many as all `parents` have, of which each parent gives its share of the `weights`."""

    def __init__(
        self, parents: Sequence[View], weights: Sequence[float] | None, rows: int | None, is_fixed: bool = False
    ) -> None:
        self.parents = parents
        self._is_fixed = is_fixed
        self.shown = f"a mix of {parents[0].shown} and {len(parents) - 1} more"
        self.size = sum(parent.size for parent in parents) if rows is None else rows
        self._arguments = weights, rows
        if weights is None:
            weights = [parent.size for parent in parents]
        for parent, weight in zip(parents, weights, strict=True):
            if not parent.size and (weight or not any(weights)):
                raise ValueError(f"{parent.shown} has no rows to mix. Leave it out, or give it a weight of 0.")
        self._counts = _apportion(self.size, weights)
        for parent, weight, count in zip(parents, weights, self._counts, strict=True):
            if weight and not count:
                raise ValueError(
                    f"the weight of {parent.shown} gives it none of an epoch's {self.size:,} rows. Raise it, or rows."
                )
        roots = list(dict.fromkeys(parent.root for parent in parents))
        self._root = chained(roots)
        self._starts = [sum(root.size for root in roots[: roots.index(parent.root)]) for parent in parents]

    @property
    def root(self) -> View:
        return self._root

    def derive(self, make: Callable[[View], View]) -> View:
        return Mixture([parent.derive(make) for parent in self.parents], *self._arguments)

    def fixed(self) -> View:
        return Mixture([parent.fixed() for parent in self.parents], *self._arguments, is_fixed=True)

    @functools.cached_property
    def digest(self) -> str:
        return digest_of("mix", [parent.digest for parent in self.parents], self._counts)

    def rows_in_root(self, rows: np.ndarray, seed: int | None, epoch: int) -> np.ndarray:
        """Each parent in turn takes evenly spaced rows among those that the earlier ones have left."""
        if self._is_fixed:
            seed, epoch = None, 0
        result = np.empty_like(rows)
        places = np.arange(len(rows))
        rows_left = self.size
        for number, (parent, count) in enumerate(zip(self.parents, self._counts, strict=True)):
            if not count:
                continue
            if count == rows_left:
                own_places, draws = places, rows
            else:
                taken_before = _scaled(rows, count, rows_left)
                is_own = _scaled(rows + 1, count, rows_left) > taken_before
                own, others = np.flatnonzero(is_own), np.flatnonzero(~is_own)
                own_places, draws = places.take(own), taken_before.take(own)
                places, rows = places.take(others), (rows - taken_before).take(others)
            drawn = _drawn_rows(draws, count, parent.size, key_words("mix", seed, epoch, number, self._counts))
            result[own_places] = self._starts[number] + parent.rows_in_root(drawn, seed, epoch)
            rows_left -= count
        return result


def _drawn_rows(draws: np.ndarray, count: int, size: int, key: np.ndarray) -> np.ndarray:
    """Return the rows that these of `count` draws take from `size` rows. No row is drawn twice more than another.

    The rows are cut, from a random start, into `count` equal ranges, and each draw takes a random row of its range.
    """
    start, salt = key.view("<u8")[:2]
    rows = _scaled(draws, size, count)
    if count < size:
        widths = (_scaled(draws + 1, size, count) - rows).astype(np.uint64)
        fractions = mix(draws.astype(np.uint64) + salt) >> np.uint64(32)
        rows += (fractions * widths >> np.uint64(32)).astype(np.int64)
    rows += int(start) % size
    return rows - size * (rows >= size)


def _scaled(numbers: np.ndarray, numerator: int, denominator: int) -> np.ndarray:
    """Return `numbers * numerator // denominator` exactly, for numbers up to `denominator`."""
    if numerator * denominator < 1 << 63:
        return numbers * numerator // denominator
    # The product overflows, but the remainder of a close estimate doesn't.
    estimate = (numbers * (numerator / denominator)).astype(np.int64)
    return estimate + (numbers * numerator - estimate * denominator) // denominator


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` in proportion to the weights. The largest remainders are rounded up."""
    whole = sum(map(Fraction, weights))
    quotas = [total * Fraction(weight) / whole for weight in weights]
    counts = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(counts)), key=lambda index: counts[index] - quotas[index])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts
