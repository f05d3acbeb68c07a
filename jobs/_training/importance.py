"""Compute permutation importance: how much worse a model does when one column is shuffled among the rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorspan.bridge._base.hashing import mix
from tensorspan.bridge.internal import columns_of

from .._assembly.inputs import Arrays
from .._assembly.targets.target import Target
from .._base.errors import JobError

MIN_IMPORTANCE_ROWS = 10


def importances(target: Target, stored: Arrays, observe: Callable[[Arrays], Arrays]) -> dict[str, float]:
    """Return each column's importance on rows of prepared data, with the greatest first.

    All features that read a column are shuffled together.
    """
    count = len(stored["label"])
    if count < MIN_IMPORTANCE_ROWS:
        raise JobError(
            f"importance shuffles each column among the rows, and {count} are too few for that. Pass at least "
            f"{MIN_IMPORTANCE_ROWS} labelled rows. To explain single rows, use contributions."
        )
    features = target.inputs.features
    features_by_column: dict[str, list[str]] = {}
    for name in features:
        for column in columns_of(features, [name]):
            features_by_column.setdefault(column, []).append(name)
    order = np.argsort(mix(np.arange(1, count + 1, dtype=np.uint64)))
    shuffled = {key: array[order] for key, array in stored.items()}

    def cost(rows: Arrays) -> float:
        return target.main_metric.cost(target.score(target.with_ranks(observe(rows))))

    baseline = cost(stored)
    increases = {
        column: cost(target.inputs.mixed(stored, shuffled, names)) - baseline
        for column, names in features_by_column.items()
    }
    return dict(sorted(increases.items(), key=lambda item: -item[1]))
