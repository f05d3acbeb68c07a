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
