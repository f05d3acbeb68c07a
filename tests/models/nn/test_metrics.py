import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from tensorspan import models


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_metrics_match_scikit_learn_with_and_without_ties(decimals):
    rng = np.random.default_rng(0)
    labels = rng.random(5000) < 0.2
    logits = (rng.standard_normal(5000) + labels).round(decimals)
    assert models.auc(labels, logits) == pytest.approx(metrics.roc_auc_score(labels, logits), abs=1e-12)
    assert models.pr_auc(labels, logits) == pytest.approx(metrics.average_precision_score(labels, logits))
    assert models.log_loss(labels, logits) == pytest.approx(metrics.log_loss(labels, expit(logits)), abs=1e-12)


def test_a_confident_mistake_is_not_clipped():
    assert models.log_loss([1, 0], [-1000.0, -1000.0]) == 500


def test_auc_is_nan_where_it_is_undefined():
    assert np.isnan(models.auc([1, 1], [0.1, 0.2]))
    assert np.isnan(models.auc([0, 1], [0.1, np.nan]))


def test_other_labels_and_shapes_are_refused():
    with pytest.raises(ValueError, match="0 or 1"):
        models.auc([-1, 1], [0.1, 0.2])
    with pytest.raises(ValueError, match="shape"):
        models.log_loss([0, 1], [[0.1], [0.2]])


def test_weights_and_groups_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels, weights, groups = rng.random(900) < 0.2, rng.integers(0, 4, 900) / 2, rng.integers(-40, 40, 900)
    scores = (rng.standard_normal(900) + labels).round(1)
    for ours, theirs in ((models.auc, metrics.roc_auc_score), (models.pr_auc, metrics.average_precision_score)):
        assert ours(labels, scores, weights) == pytest.approx(theirs(labels, scores, sample_weight=weights))
    expected = metrics.log_loss(labels, expit(scores), sample_weight=weights)
    assert models.log_loss(labels, scores, weights) == pytest.approx(expected)
    mixed = [rows for group in set(groups) if len(set(labels[(rows := groups == group) & (weights > 0)])) == 2]
    within = [metrics.roc_auc_score(labels[rows], scores[rows], sample_weight=weights[rows]) for rows in mixed]
    assert 10 < len(mixed) < 80
    expected = np.average(within, weights=[weights[rows].sum() for rows in mixed])
    assert models.group_auc(labels, scores, groups, weights) == pytest.approx(expected)


def test_recall_matches_scikit_learn_and_a_tie_is_no_hit():
    rng = np.random.default_rng(0)
    users, items, wanted = rng.normal(size=(200, 4)), rng.normal(size=(30, 4)), rng.integers(30, size=200)
    expected = [metrics.top_k_accuracy_score(wanted, users @ items.T, k=k, labels=range(30)) for k in (1, 5)]
    assert models.recall_at([1, 5], users, items, wanted) == pytest.approx(expected)
    assert models.recall_at([29, 30], users * 0, items, wanted) == [0, 1]
