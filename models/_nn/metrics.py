"""Exact metrics over all rows, computed in float64 on the host. A row of weight w counts as w rows."""

from __future__ import annotations

import math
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
    return ScoreCounts(labels, scores, weights).mean_auc()[0]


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
    return ScoreCounts(labels, scores, weights, groups).mean_auc()[0]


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
    precision, positives = ScoreCounts(labels, scores, weights).total_precision()
    return precision / positives if positives else math.nan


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
    loss = total_log_loss(labels, logits, weights)
    weight = _weights(weights, np.size(labels)).sum()
    return float(loss / weight) if weight else math.nan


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
        return [math.nan] * len(ks)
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


def total_log_loss(labels: ArrayLike, logits: ArrayLike, weights: ArrayLike | None) -> float:
    is_positive, values, weights = _checked(labels, logits, weights)
    with np.errstate(invalid="ignore"):
        losses = np.logaddexp(0, np.where(is_positive, -values, values))
        return float((losses * weights).sum())


class ScoreCounts:
    """The weight of the positive and of the negative rows at each distinct (group, score), in ascending order.

    Its methods return sums, which can be merged with those of other rows. If a score is NaN, so are those sums.
    """

    def __init__(
        self, labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None, groups: ArrayLike | None = None
    ) -> None:
        is_positive, values, weights = _checked(labels, scores, weights)
        groups = np.zeros(len(values), np.int8) if groups is None else np.asarray(groups)
        if groups.shape != values.shape:
            raise ValueError(f"groups must have the labels' shape {values.shape}, not {groups.shape}.")
        order = np.lexsort((values, groups))
        starts_group = _differs_from_previous(groups[order])
        starts = np.flatnonzero(starts_group | _differs_from_previous(values[order]))
        self._positives = np.add.reduceat((weights * is_positive)[order], starts)
        self._negatives = np.add.reduceat((weights * ~is_positive)[order], starts)
        self._group_starts = np.flatnonzero(starts_group[starts])
        self._has_nan = np.isnan(values).any()

    def ordered_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count each group's pairs of a positive above a negative, its positives and its negatives. A tie is half."""
        starts = self._group_starts
        negatives_below = np.cumsum(self._negatives) - self._negatives
        negatives_below -= np.repeat(negatives_below[starts], np.diff(starts, append=len(negatives_below)))
        pairs = np.add.reduceat(self._positives * (negatives_below + self._negatives / 2), starts)
        if self._has_nan:
            pairs[:] = math.nan
        return pairs, np.add.reduceat(self._positives, starts), np.add.reduceat(self._negatives, starts)

    def mean_auc(self) -> tuple[float, float]:
        """Return the weighted mean AUC of the groups that have both classes, and the total weight of those groups."""
        if self._has_nan:
            return math.nan, math.nan
        pairs, positives, negatives = self.ordered_pairs()
        has_both = (positives > 0) & (negatives > 0)
        if not has_both.any():
            return math.nan, 0.0
        aucs = pairs[has_both] / (positives * negatives)[has_both]
        sizes = (positives + negatives)[has_both]
        return float((aucs * (sizes / sizes.sum())).sum()), float(sizes.sum())

    def total_precision(self, negatives_above: float = 0, positives_above: float = 0) -> tuple[float, float]:
        """Return the sum of the precision at each positive row's score, and the weight of the positives.

        The arguments are the weights of other rows, which score higher than all of these.
        """
        if self._has_nan:
            return math.nan, math.nan
        positives = self._positives[::-1]
        hits = positives_above + np.cumsum(positives)
        retrieved = positives_above + negatives_above + np.cumsum(positives + self._negatives[::-1])
        has_positives = positives > 0
        precisions = hits[has_positives] / retrieved[has_positives]
        return float((precisions * positives[has_positives]).sum()), float(positives[has_positives].sum())


def _differs_from_previous(values: np.ndarray) -> np.ndarray:
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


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
