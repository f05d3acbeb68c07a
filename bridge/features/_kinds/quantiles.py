"""Split a weighted sample into equally full parts."""

from __future__ import annotations

import numpy as np

from .base import Sample


def quantile_cuts(sample: Sample, parts: int) -> np.ndarray:
    """Return the lowest value of each part but the first. There are fewer parts if distinct values run out.

    A value that would fill several parts gets one, and the other values share the remaining parts.
    """
    values, first = np.unique(sample.values, return_index=True)
    if len(values) <= parts:
        return values[1:]
    cumulative = np.cumsum(np.append(0.0, sample.weights))[np.append(first, len(sample.values))]
    weights = np.diff(cumulative)
    if weights.max() * parts > cumulative[-1]:
        cumulative = np.cumsum(np.append(0.0, np.minimum(weights, _fair_weight(weights, parts))))
    targets = cumulative[-1] * np.arange(1, parts) / parts
    cuts = np.searchsorted(cumulative[:-1], targets)
    # Rounding may put two cuts at one value, or the last one past the end.
    steps = np.arange(1, parts)
    return values[np.minimum(np.maximum.accumulate(cuts - steps), len(values) - parts) + steps]


def _fair_weight(weights: np.ndarray, parts: int) -> float:
    """Return the weight of one part, after each value heavier than that has been given a part of its own."""
    descending = np.sort(weights)[::-1]
    rest = np.cumsum(descending[::-1])[::-1]
    fair = rest[:parts] / np.arange(parts, 0, -1)
    return float(fair[np.argmax(descending[:parts] <= fair)])
