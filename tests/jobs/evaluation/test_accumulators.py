"""A metric has the same value however its rows are split, and a new one needs only a class and a line in a table."""

import sys

import numpy as np
import pyarrow as pa
import pytest
from clicks import click_table
from scipy.special import expit
from sklearn import metrics

from tensorspan import jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs._assembly.metrics.metric import Accumulator, MeanMetric
from tensorspan.jobs._assembly.targets.binary import Binary
from tensorspan.jobs._assembly.targets.multiclass import Multiclass
from tensorspan.jobs._assembly.targets.regression import Regression
from tensorspan.jobs._assembly.targets.target import take_rows
from tensorspan.jobs._evaluation import spark_metrics

ROWS = 900
WEIGHTS = np.random.default_rng(1).choice([0, 0.3, 2], ROWS)


def merged(target, rows, **sizes):
    """The results of uneven chunks, of which some are empty and one has only rows of the weight 0."""
    chosen = {name: metric(**sizes) for name, metric in target.metric_table.items()}
    by_weight = np.argsort(rows["weight"], kind="stable")
    accumulator = Accumulator(chosen)
    for indices in np.split(by_weight, [0, 20, 500, 501, 501]):
        accumulator.add(take_rows(rows, indices))
    return accumulator.results()


def test_regression_metrics_merge_without_losing_labels_that_are_far_from_zero():
    rng = np.random.default_rng(0)
    labels = 2e9 + rng.normal(size=ROWS) + WEIGHTS
    predictions = labels + rng.normal(size=ROWS) / 2
    arguments = {"y_true": labels, "y_pred": predictions, "sample_weight": WEIGHTS}
    expected = {
        "rmse": metrics.root_mean_squared_error(**arguments),
        "mae": metrics.mean_absolute_error(**arguments),
        "r2": metrics.r2_score(**arguments),
        "rows": ROWS,
    }
    rows = {"label": labels, "prediction": predictions, "weight": WEIGHTS}
    assert merged(Regression, rows) == pytest.approx(expected, rel=1e-6)
    assert merged(Regression, rows | {"label": np.where(WEIGHTS > 0, 0.1, 7)})["r2"] == 0


def test_multiclass_metrics_merge_and_count_an_unknown_class_as_a_miss():
    rng = np.random.default_rng(0)
    labels, predictions, losses = rng.integers(-1, 3, ROWS), rng.integers(4, size=ROWS), rng.random(ROWS)
    found = merged(
        Multiclass, {"label": labels, "prediction": predictions, "loss": losses, "weight": WEIGHTS}, classes=5
    )
    arguments = {"y_true": labels, "y_pred": predictions, "sample_weight": WEIGHTS}
    np.testing.assert_allclose(found.pop("confusion"), metrics.confusion_matrix(**arguments, labels=range(5)))
    assert found == pytest.approx(
        {
            "logloss": np.average(losses, weights=WEIGHTS),
            "accuracy": metrics.accuracy_score(**arguments),
            "macro_f1": metrics.f1_score(**arguments, average="macro"),
            "rows": ROWS,
            "rows_of_unknown_classes": (labels < 0).sum(),
        }
    )


def binary_scores(rows):
    def of(function, rows, column="score"):
        return function(rows["label"], rows[column], sample_weight=rows["weight"])

    groups = [group for _, group in rows[rows["weight"] > 0].groupby("group") if group["label"].nunique() == 2]
    group_weights = [group["weight"].sum() for group in groups]
    return {
        "auc": of(metrics.roc_auc_score, rows),
        "logloss": of(metrics.log_loss, rows, "prediction"),
        "pr_auc": of(metrics.average_precision_score, rows),
        "predicted_over_observed": rows["weight"] @ rows["prediction"] / (rows["weight"] @ rows["label"]),
        "group_auc": np.average([of(metrics.roc_auc_score, group) for group in groups], weights=group_weights),
        "rows": len(rows),
    }


def test_binary_metrics_are_exact_when_ties_groups_and_slices_are_spread_over_tasks(equipped, monkeypatch):
    """The first slice spans most of the four ranges of scores. The last has a score that is NaN."""
    monkeypatch.setattr(spark_metrics, "ROWS_PER_TASK", ROWS // 4)
    rng = np.random.default_rng(0)
    labels = (rng.random(ROWS) < 0.3).astype(np.float64)
    scores = (rng.normal(size=ROWS) + labels).round(2)
    values = rng.choice(3, ROWS, p=[0.85, 0.1, 0.05])
    scores[np.flatnonzero(values == 2)[0]] = np.nan
    columns = {"label": labels, "score": scores, "prediction": expit(scores), "weight": WEIGHTS}
    table = pa.table(columns | {"group": rng.integers(20, size=ROWS), "value": values})
    frame = spark_metrics.with_slice(dataframe_from_arrow(equipped, table).repartition(3))
    slices = spark_metrics.collect_slices(frame)
    chosen = {name: metric() for name, metric in Binary.metric_table.items()}
    found = spark_metrics.metrics_by_slice(frame.drop("value"), chosen, slices)

    assert slices.tasks == 4 and slices.values.to_pylist() == [0, 1, 2]
    for value in (0, 1):
        expected = binary_scores(table.filter(values == value).to_pandas())
        assert found[slices.keys[value]] == pytest.approx(expected, rel=1e-12)
    assert np.isnan([found[slices.keys[2]][name] for name in ("auc", "pr_auc", "group_auc", "logloss")]).all()


class Brier(MeanMetric):
    best = "lowest"

    def per_row(self, rows):
        return (rows["prediction"] - rows["label"]) ** 2


def test_a_new_metric_picks_the_best_epoch_and_is_computed_locally_and_in_spark(
    trained, spark, tmp_path, monkeypatch, request
):
    from pyspark import cloudpickle

    monkeypatch.setitem(Binary.metric_table, "brier", Brier)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Executors can't import a test's file.
    request.addfinalizer(lambda: cloudpickle.unregister_pickle_by_value(sys.modules[__name__]))

    run = jobs.train(trained / "run" / "data", tmp_path, {"train": {"monitor": "brier"}})
    assert run.metrics["valid"]["brier"] == min(epoch["valid"]["brier"] for epoch in run.metrics["history"])
    assert "Validation brier" in (tmp_path / "report.html").read_text()
    table = click_table()[:400]
    expected = metrics.brier_score_loss(np.array(table["clicked"]) == "yes", run.predict(table))
    for source in (table, dataframe_from_arrow(spark, table)):
        assert run.evaluate(source)["brier"] == pytest.approx(expected, rel=1e-5)
