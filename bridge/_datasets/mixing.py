"""Mix datasets by weight."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

from .._convert.layout import check_count
from .dataset import Dataset
from .views.mixture import Mixture


def mix(datasets: Sequence[Dataset], weights: Sequence[float] | None = None, rows: int | None = None) -> Dataset:
    """Return a view that takes a fixed share of each epoch's rows from each dataset.

    Every epoch draws its rows anew, by its `seed` and its number. Within an epoch, no row of a dataset comes twice
    before all of them have come once.

    Args:
        datasets: Datasets or views with the same keys. Padded lists of stored datasets get the largest width.
        weights: A number for each dataset. Its share is its weight over their sum. By default it is its size.
        rows: The number of rows in an epoch. By default it is that of all datasets together.

    Returns:
        A dataset of `rows` rows, which copies none.

    Raises:
        ValueError: If a weight or `rows` is out of range, or a dataset that has a weight would give no rows.
        DatasetError: If the datasets' keys don't match.
        TypeError: If `datasets` is not a list of datasets.

    Examples:
        >>> common = bridge.materialize(pa.table({"label": [0] * 90}), "common")
        >>> rare = bridge.materialize(pa.table({"label": [1] * 10}), "rare")
        >>> int(bridge.mix([common, rare], weights=[3, 1])[:]["label"].sum())
        25
    """
    if not isinstance(datasets, Sequence) or not datasets or not all(isinstance(each, Dataset) for each in datasets):
        raise TypeError(f"mix needs a list of datasets, from materialize or open, and got {datasets!r:.100}.")
    if rows is not None:
        check_count("rows", rows)
        rows = int(rows)
    if weights is not None:
        weights = list(weights)
        are_numbers = all(isinstance(weight, numbers.Real) and 0 <= weight < math.inf for weight in weights)
        if len(weights) != len(datasets) or not are_numbers or not any(weights):
            raise ValueError(
                f"weights={weights} must have a finite number for each of the {len(datasets)} datasets. "
                "None may be negative, and one must be above 0."
            )
        weights = [float(weight) for weight in weights]
    return Dataset(Mixture([dataset._view for dataset in datasets], weights, rows))
