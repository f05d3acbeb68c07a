"""Exact metrics over all rows, in float64 on the host."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The area under the ROC curve of `scores` `(n,)` for 0/1 `labels` `(n,)`. A tie counts half.

    NaN if one class is absent or a score is NaN.
    """
    positive, values = _checked(labels, scores)
    positives, negatives = np.sort(values[positive]), np.sort(values[~positive])
    if not len(positives) or not len(negatives) or np.isnan(values).any():
        return float("nan")
    below = int(np.searchsorted(negatives, positives, "left").sum())
    not_above = int(np.searchsorted(negatives, positives, "right").sum())
    return (below + not_above) / (2 * len(positives) * len(negatives))


def pr_auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The area under the precision-recall curve, as average precision: a sum of steps, not of trapezoids."""
    positive, values = _checked(labels, scores)
    if not positive.any() or np.isnan(values).any():
        return float("nan")
    positives = np.sort(values[positive])
    hits = len(positives) - np.searchsorted(positives, positives)
    return float((hits / (len(values) - np.searchsorted(np.sort(values), positives))).mean())


def log_loss(labels: ArrayLike, logits: ArrayLike) -> float:
    """The mean cross-entropy of `logits` `(n,)` for 0/1 `labels` `(n,)`. Nothing is clipped."""
    positive, values = _checked(labels, logits)
    with np.errstate(invalid="ignore"):
        return float(np.logaddexp(0, np.where(positive, -values, values)).mean())


def _checked(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    labels, scores = np.asarray(labels), np.asarray(scores, np.float64)
    if labels.ndim != 1 or labels.shape != scores.shape:
        raise ValueError(f"labels and scores must both have shape (n,), not {labels.shape} and {scores.shape}.")
    if not ((labels == 0) | (labels == 1)).all():
        raise ValueError("labels must be 0 or 1.")
    return labels == 1, scores
