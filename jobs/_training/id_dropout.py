"""Train the rows for unseen and missing values, by hiding a few of the values that training has.

Otherwise those rows may never be used. They then stay where they began while all others drift away together, and a
new user gets a prediction far from any known user's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorspan.bridge.features import Crossed, Identity, Vocabulary
from tensorspan.bridge.internal import MISSING, UNSEEN, mix

from .._artifacts.records import FeatureCoverage
from .._assembly.inputs import Arrays, Inputs

LEAST_SHARE = 1e-6


class DropoutRule(NamedTuple):
    """Every `period`th row of that column of `batch[key]` gets one of the `ids`."""

    key: str
    column: int
    period: int
    ids: range


class IdDropout:
    """It tops each feature's `gaps` up to `share`. What is hidden depends on the seed, the step and a row's place."""

    def __init__(self, inputs: Inputs, gaps: Mapping[str, FeatureCoverage], share: float, seed: int, rank: int) -> None:
        self._veils = [veil for name in inputs.owners for veil in _dropout_rules(inputs, name, gaps.get(name), share)]
        self._salts = mix(np.arange(len(self._veils), dtype=np.uint64) + np.uint64(seed << 32))
        self._rank = rank

    def hidden(self, batch: Arrays, step: int) -> Arrays:
        batch = batch | {key: batch[key].copy() for key in {veil.key for veil in self._veils}}
        first_row = self._rank * len(batch["ids"])
        for veil, lot in zip(self._veils, mix(self._salts + np.uint64(step)).tolist(), strict=True):
            turn, place = divmod(lot, veil.period)
            cells = batch[veil.key][(place - first_row) % veil.period :: veil.period, veil.column : veil.column + 1]
            if veil.key == "ids":
                cells[:] = veil.ids[turn % len(veil.ids)]
            else:  # padding stays
                cells[cells != 0] = veil.ids[turn % len(veil.ids)]
        return batch


def _dropout_rules(inputs: Inputs, name: str, gaps: FeatureCoverage | None, share: float) -> Iterator[DropoutRule]:
    owner = inputs.features[inputs.owners[name]]
    gaps = gaps or FeatureCoverage(0, 0)
    start = inputs.starts.get(inputs.owners[name], 0)
    key, column = (
        (f"bag{list(inputs.bags).index(name)}", 0) if name in inputs.bags else ("ids", inputs.fields.index(name))
    )

    wanted = []
    if isinstance(owner, Vocabulary) and owner.oov_buckets:
        wanted.append((gaps.unseen, UNSEEN + 1, owner.oov_buckets))
    elif isinstance(owner, Vocabulary) or (isinstance(owner, Identity) and not owner.part):
        wanted.append((gaps.unseen, UNSEEN, 1))
    if name not in inputs.transform.multi and not isinstance(owner, Crossed):
        wanted.append((gaps.missing, MISSING, 1))
    for natural, first, count in wanted:
        if share - natural >= LEAST_SHARE:
            yield DropoutRule(key, column, round(1 / (share - natural)), range(start + first, start + first + count))
