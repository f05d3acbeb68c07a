"""Train the embeddings of unseen and missing values, by replacing a few ids in each batch with theirs.

Otherwise those embeddings may never be used. They would keep their initial values while all others drift away together,
and a new user would get a prediction far from any known user's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorspan.bridge._base.hashing import mix
from tensorspan.bridge.features import Crossed, Identity, Vocabulary
from tensorspan.bridge.internal import MISSING, UNSEEN

from .._artifacts.records import FeatureCoverage
from .._assembly.inputs import Arrays, Inputs

MIN_SHARE = 1e-6


class DropoutRule(NamedTuple):
    """In one `column` of `batch[key]`, every `period`th row is replaced with one of `ids`."""

    key: str
    column: int
    period: int
    ids: range


class IdDropout:
    """Replace ids until each feature's shares of missing and of unseen values reach `share`. Those in `kept` stay.

    Which ids are replaced depends only on the seed, the step and the row's position in the global batch.
    """

    def __init__(
        self,
        inputs: Inputs,
        coverage: Mapping[str, FeatureCoverage],
        share: float,
        seed: int,
        rank: int,
        kept: Collection[str] = (),
    ) -> None:
        names = [name for name in inputs.owners if name not in kept]
        self._rules = [rule for name in names for rule in _dropout_rules(inputs, name, coverage.get(name), share)]
        self._salts = mix(np.arange(len(self._rules), dtype=np.uint64) + np.uint64(seed << 32))
        self._rank = rank

    def apply(self, batch: Arrays, step: int) -> Arrays:
        """Return this worker's batch with the ids of this step replaced. The input is left unchanged."""
        batch = batch | {key: batch[key].copy() for key in {rule.key for rule in self._rules}}
        first_row = self._rank * len(batch["ids"])
        for rule, random_bits in zip(self._rules, mix(self._salts + np.uint64(step)).tolist(), strict=True):
            choice, phase = divmod(random_bits, rule.period)
            rows = slice((phase - first_row) % rule.period, None, rule.period)
            cells = batch[rule.key][rows, rule.column : rule.column + 1]
            if rule.key == "ids":
                cells[:] = rule.ids[choice % len(rule.ids)]
            else:  # A bag's padding stays 0.
                cells[cells != 0] = rule.ids[choice % len(rule.ids)]
        return batch


def _dropout_rules(inputs: Inputs, name: str, coverage: FeatureCoverage | None, share: float) -> Iterator[DropoutRule]:
    """Yield a feature's rules for unseen and for missing values, where training has less than `share` of them."""
    owner = inputs.features[inputs.owners[name]]
    coverage = coverage or FeatureCoverage(0, 0)
    start = inputs.starts.get(inputs.owners[name], 0)
    if name in inputs.bags:
        key, column = f"bag{list(inputs.bags).index(name)}", 0
    else:
        key, column = "ids", inputs.fields.index(name)

    replacements = []
    if isinstance(owner, Vocabulary) and owner.oov_buckets:
        replacements.append((coverage.unseen, UNSEEN + 1, owner.oov_buckets))
    elif isinstance(owner, Vocabulary) or (isinstance(owner, Identity) and not owner.part):
        replacements.append((coverage.unseen, UNSEEN, 1))
    if name not in inputs.transform.multi and not isinstance(owner, Crossed):
        replacements.append((coverage.missing, MISSING, 1))
    for share_in_data, first, count in replacements:
        shortfall = share - share_in_data
        if shortfall >= MIN_SHARE:
            ids = range(start + first, start + first + count)
            yield DropoutRule(key, column, round(1 / shortfall), ids)
