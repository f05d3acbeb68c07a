"""Downsample the negative rows of the held-out sets for a refit."""

from __future__ import annotations

import numpy as np

from tensorspan import bridge
from tensorspan.bridge._base.hashing import mix
from tensorspan.bridge.internal import Reindexed, View, digest_of

from .._assembly.targets.target import ROWS_AT_ONCE


class DownsampledRows(Reindexed):
    """A view of a dataset that keeps only `share` of the negative rows from `first_held_out` on.

    The training rows were downsampled to that share, and the run's link corrects for it, so the held-out rows must
    match. Unlike `Dataset.select`, this takes no memory for the training rows.
    """

    def __init__(self, rows: bridge.Dataset, first_held_out: int, share: float) -> None:
        self.parents = [rows._view]
        self.shown = rows._view.shown
        self._first_held_out = first_held_out
        kept = []
        for start in range(first_held_out, len(rows), ROWS_AT_ONCE):
            labels = rows[start : start + ROWS_AT_ONCE]["label"]
            indices = start + np.arange(len(labels))
            is_drawn = mix(indices.astype(np.uint64)) / 2.0**64 < share
            kept.append(indices[(labels != 0) | is_drawn])
        self._kept = np.concatenate(kept)
        self.size = first_held_out + len(self._kept)

    @property
    def root(self) -> View:
        return self.parents[0]

    @property
    def digest(self) -> str:
        return digest_of(self.root.digest, self._first_held_out, self._kept)

    def rows_in_root(self, rows: np.ndarray, seed: int | None, epoch: int) -> np.ndarray:
        indices = rows.copy()
        is_held_out = indices >= self._first_held_out
        indices[is_held_out] = self._kept[indices[is_held_out] - self._first_held_out]
        return indices
