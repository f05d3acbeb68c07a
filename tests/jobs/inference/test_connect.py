"""Scoring through a Spark Connect server whose executors have tensorspan."""

import numpy as np
import pytest
from clicks import click_table

from tensorspan import jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.jobs.ml import TensorspanClassifier, TensorspanClassifierModel

pytestmark = pytest.mark.slow


def test_a_run_scores(remote, trained):
    run = jobs.load(trained / "run")
    table = click_table()[:50]
    rows = run.predict(dataframe_from_arrow(remote, table), keep=["row"], column="score").collect()
    assert [row.score for row in rows] == pytest.approx(run.predict(table), rel=1e-5)


def test_a_model_of_ones_own_scores(remote):
    fitted = jobs.Fitted({"slope": np.float32([3])}, None, [])
    frame = remote.sql("SELECT float(id) AS x FROM range(4)")
    scored = fitted.predict(frame, forward=lambda model, batch: model["slope"] * batch["x"])
    assert [row.prediction for row in scored.collect()] == [0, 3, 6, 9]


def test_a_stage_is_fitted_saved_and_loaded(remote, tmp_path):
    frame = remote.sql("SELECT string(id % 4) AS shop, double(id % 4 = 1 OR id % 9 = 0) AS label FROM range(400)")
    classifier = TensorspanClassifier(featuresCol=["shop"], modelName="lr", learningRate=0.5, maxIter=3)
    classifier.fit(frame).write().session(remote).save(str(tmp_path / "model"))
    rows = TensorspanClassifierModel.read().session(remote).load(str(tmp_path / "model")).transform(frame).collect()
    assert [row.prediction for row in rows] == [row.probability.argmax() for row in rows] == [0, 1, 0, 0] * 100
