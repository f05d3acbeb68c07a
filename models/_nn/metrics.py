"""Exact metrics over all rows, computed in float64 on the host. A row of weight w counts as w rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

SCORES_AT_ONCE = 1 << 23


def auc(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Compute the area under the ROC curve. A tie between a positive and a negative counts half.

    Args:
        labels: The labels, 0 or 1, `(n,)`.
        scores: The scores, `(n,)`.
        weights: How many times each row counts, `(n,)`.

    Returns:
        The area, or NaN if a class is absent or a score is NaN.

    Raises:
        ValueError: If the shapes differ, a label isn't 0 or 1, or a weight is negative or not finite.

    Examples:
        >>> models.auc([0, 1, 0, 1], [0.1, 0.2, 0.3, 0.4])
        0.75
    """
    return group_auc(labels, scores, np.zeros(np.shape(labels), np.int8), weights)


def group_auc(labels: ArrayLike, scores: ArrayLike, groups: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Compute the AUC within each group, and average it over the groups that have both classes.

    Args:
        labels: The labels, 0 or 1, `(n,)`.
        scores: The scores, `(n,)`.
        groups: Each row's group, `(n,)`.
        weights: How many times each row counts, `(n,)`.

    Returns:
        The mean, with each group weighted by its rows. It is NaN if no group has both classes, or a score is NaN.

    Raises:
        ValueError: If the shapes differ, a label isn't 0 or 1, or a weight is negative or not finite.

    Examples:
        >>> models.group_auc([0, 1, 0, 1], [0.1, 0.2, 0.3, 0.4], groups=[7, 7, 8, 8])
        1.0
    """
    positive, values, weights = _checked(labels, scores, weights)
    if np.shape(groups) != values.shape:
        raise ValueError(f"groups must have the labels' shape {values.shape}, not {np.shape(groups)}.")
    if not len(values) or np.isnan(values).any():
        return float("nan")
    positives, negatives, starts = _by_score(positive, values, weights, np.asarray(groups))
    below = np.cumsum(negatives) - negatives
    below -= np.repeat(below[starts], np.diff(starts, append=len(below)))
    wins, positives, negatives = (
        np.add.reduceat(x, starts) for x in (positives * (below + negatives / 2), positives, negatives)
    )
    if not (has_both := (positives > 0) & (negatives > 0)).any():
        return float("nan")
    sizes = (positives + negatives)[has_both]
    return float((wins[has_both] / (positives * negatives)[has_both] * (sizes / sizes.sum())).sum())


def pr_auc(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Compute the area under the precision-recall curve, as average precision.

    Args:
        labels: The labels, 0 or 1, `(n,)`.
        scores: The scores, `(n,)`.
        weights: How many times each row counts, `(n,)`.

    Returns:
        The area, or NaN if there is no positive row or a score is NaN.

    Raises:
        ValueError: If the shapes differ, a label isn't 0 or 1, or a weight is negative or not finite.

    Examples:
        >>> models.pr_auc([1, 0], [0.1, 0.9])
        0.5
    """
    positive, values, weights = _checked(labels, scores, weights)
    if not weights[positive].any() or np.isnan(values).any():
        return float("nan")
    hits, misses, _ = _by_score(positive, -values, weights, np.zeros(len(values), np.int8))
    has_hits = hits > 0
    return float(np.average(np.cumsum(hits)[has_hits] / np.cumsum(hits + misses)[has_hits], weights=hits[has_hits]))


def log_loss(labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Compute the mean binary cross-entropy of logits, without clipping them.

    Args:
        labels: The labels, 0 or 1, `(n,)`.
        logits: The logits, `(n,)`.
        weights: How many times each row counts, `(n,)`.

    Returns:
        The weighted mean.

    Raises:
        ValueError: If the shapes differ, a label isn't 0 or 1, or a weight is negative or not finite.

    Examples:
        >>> round(models.log_loss([0, 1], logits=[0, 0]), 4)  # the log of 2
        0.6931
    """
    positive, values, weights = _checked(labels, logits, weights)
    with np.errstate(invalid="ignore"):
        return float((np.logaddexp(0, np.where(positive, -values, values)) * weights).sum() / weights.sum())


def recall_at(
    ks: Sequence[int], users: ArrayLike, items: ArrayLike, wanted: ArrayLike, weights: ArrayLike | None = None
) -> list[float]:
    """Compute the fraction of users whose wanted item is among their top k by dot product.

    An item that ties with the wanted one ranks above it.

    Args:
        ks: The values of k.
        users: The users' vectors, `(n, dim)`.
        items: The items' vectors, `(candidates, dim)`.
        wanted: The index in `items` of each user's wanted item, `(n,)`.
        weights: How many times each user counts, `(n,)`.

    Returns:
        The recall for each k. All are NaN if there are no users, or if a vector has a NaN.

    Raises:
        ValueError: If the shapes don't match, an index is outside `items`, or a weight is negative or not finite.

    Examples:
        >>> models.recall_at([1, 2], users=[[1, 0], [0, 1]], items=[[1, 0], [0, 1]], wanted=[0, 0])
        [0.5, 1.0]
    """
    users = np.asarray(users, np.float64)
    items = np.asarray(items, np.float64)
    wanted = np.asarray(wanted)
    if users.ndim != 2 or users.shape[1:] != items.shape[1:] or wanted.shape != users.shape[:1]:
        raise ValueError(
            f"recall needs users (n, dim), items (candidates, dim) and wanted (n,), "
            f"not {users.shape}, {items.shape} and {wanted.shape}."
        )
    if ((wanted < 0) | (wanted >= len(items))).any():
        raise ValueError(f"wanted must hold rows of items, 0 to {len(items) - 1}.")
    ranks = ranks_among(users, items, wanted)
    user_weights = _weights(weights, len(users))
    if not user_weights.any() or np.isnan(ranks).any():
        return [float("nan")] * len(ks)
    return [float(np.average(ranks <= k, weights=user_weights)) for k in ks]


def ranks_among(users: np.ndarray, items: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each user, count the items that score at least as high as `items[wanted]`. Any NaN makes all counts NaN."""
    items = items.astype(np.float64, copy=False)
    ranks = np.full(len(users), np.nan)
    if np.isnan(users).any() or np.isnan(items).any():
        return ranks
    users_at_once = max(SCORES_AT_ONCE // max(len(items), 1), 1)
    for start in range(0, len(users), users_at_once):
        part = slice(start, start + users_at_once)
        scores = users[part] @ items.T
        ranks[part] = (scores >= np.take_along_axis(scores, wanted[part, None], axis=1)).sum(axis=1)
    return ranks


def _by_score(
    positive: np.ndarray, values: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum the weights of the positives and of the negatives at each distinct (group, score), in ascending order.

    The third result has the index at which each group starts.
    """
    order = np.lexsort((values, groups))
    positive = positive[order]
    values = values[order]
    weights = weights[order]
    groups = groups[order]
    new_group = np.concatenate([[True], groups[1:] != groups[:-1]])
    starts = np.flatnonzero(new_group | np.concatenate([[True], values[1:] != values[:-1]]))
    positives, negatives = (np.add.reduceat(weights * side, starts) for side in (positive, ~positive))
    return positives, negatives, np.flatnonzero(new_group[starts])


def _checked(
    labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels = np.asarray(labels)
    scores = np.asarray(scores, np.float64)
    if labels.ndim != 1 or labels.shape != scores.shape:
        raise ValueError(f"labels and scores must both have shape (n,), not {labels.shape} and {scores.shape}.")
    if not ((labels == 0) | (labels == 1)).all():
        raise ValueError("labels must be 0 or 1.")
    return labels == 1, scores, _weights(weights, len(scores))


def _weights(given: ArrayLike | None, rows: int) -> np.ndarray:
    weights = np.ones(rows) if given is None else np.asarray(given, np.float64)
    if weights.shape != (rows,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"weights must be {rows} finite numbers, none below 0.")
    return weights
