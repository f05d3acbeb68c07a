"""Runs that any release stored still predict, and those that it broke off still resume."""

import json
import shutil
from pathlib import Path

import pytest

from tensorspan import jobs
from tensorspan.jobs._artifacts.verify import verify_run

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:portable = false comes too late", "ignore:the run began with")


def test_a_run_that_the_first_release_broke_off_in_mid_epoch_ends_as_its_unbroken_one(tmp_path, capsys):
    """That release's bits depended on the processor, so the losses are compared and not the hashes."""
    unbroken = json.loads((FIXTURES / "broken-off-1" / "unbroken.json").read_text())
    out = shutil.copytree(FIXTURES / "broken-off-1" / "run", tmp_path / "run")
    metrics = jobs.train(FIXTURES / "run-1" / "data", out, unbroken["config"], resume=True, progress=True).metrics
    assert "resuming after step 15" in capsys.readouterr().out and metrics["steps"] == unbroken["steps"]
    assert metrics["history"][0] == unbroken["history"][0]
    assert metrics["history"][1]["train_loss"] == pytest.approx(unbroken["history"][1]["train_loss"], rel=1e-5)
    assert metrics["history"][1]["valid"] == pytest.approx(unbroken["history"][1]["valid"], rel=1e-4)


def test_a_run_that_the_first_release_began_on_a_dataframe_keeps_the_features_that_it_inferred(spark, tmp_path):
    """Today's inference would add a feature, and cut this column's quantiles elsewhere."""
    stored = FIXTURES / "inferred-1"
    frame = spark.sql("SELECT IF(id % 3 = 0, id, 0) AS gain, id % 4 = 0 AS y FROM range(200)")
    config = {"data": {"label": "y"}, "model": {"name": "lr"}, "train": {"epochs": 1}}
    run = jobs.train(frame, shutil.copytree(stored, tmp_path / "run"), config, resume=True)
    assert list(run.transform.features) == ["gain", "gain.bucket"]
    assert run.metrics["weights_sha256"] == json.loads((stored / "metrics.json").read_text())["weights_sha256"]
    with pytest.raises(jobs.JobError, match="the number of rows was 200, and is now 150"):
        jobs.train(frame.limit(150), tmp_path / "run", config, resume=True)


def test_a_stored_mmoe_with_vectors_pieces_and_three_labels_predicts_and_resumes(tmp_path):
    stored = FIXTURES / "labels-1"
    run = jobs.load(stored)
    found = run.predict({"look": [[1.0, 2.0]], "age": [12.5], "tf": [[2.0 * (place == 185) for place in range(256)]]})
    assert found["prediction_click"] == pytest.approx([0.54636778], rel=1e-5)
    assert found["probability_size"][0] == pytest.approx([0.7037597, 0.1700806, 0.1261597], rel=1e-5)
    assert found["prediction_spend"] == pytest.approx([30.6825453], rel=1e-5)
    shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("run.json"))
    resumed = jobs.train(stored / "data", tmp_path / "run", resume=True)
    assert resumed.metrics["weights_sha256"] == run.metrics["weights_sha256"]


def test_a_stored_run_on_events_recommends_what_it_did_but_for_the_items_that_a_user_has_had():
    found = jobs.load(FIXTURES / "events-1").recommend({"user": [3, 99]}, k=2)
    assert found["item"].to_pylist() == [0, 2, 5, 6]
    assert found["score"].to_pylist() == pytest.approx([0.012291, -0.020248, 0.028623, 0.010309], rel=1e-4)


def test_a_stored_run_of_version_2_predicts_and_resumes(tmp_path):
    stored = FIXTURES / "run-2"
    run = jobs.load(stored)
    found = run.predict({"country": ["NA"], "dose": [0.3]})
    assert found["probability"][0] == pytest.approx([0.36945059, 0.26787363, 0.36267578], rel=1e-5)
    assert run.config["split"] == {"time": "day", "valid": "2024-01-09", "test": "2024-01-10", "negatives": 1}
    shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("run.json"))
    resumed = jobs.train(stored / "data", tmp_path / "run", run.config, resume=True)
    assert resumed.metrics["weights_sha256"] == run.metrics["weights_sha256"]


def test_a_stored_run_on_events_of_version_2_recommends_what_it_did():
    found = jobs.load(FIXTURES / "events-2").recommend({"user": [3, 99]}, k=2)
    assert found["item"].to_pylist() == [2, 8, 5, 8]
    assert found["score"].to_pylist() == pytest.approx([0.0168835, 0.0122353, 0.0106435, -0.0060721], rel=1e-4)


def test_a_stored_run_with_side_tables_and_averaged_weights_recommends_what_it_did():
    run = jobs.load(FIXTURES / "shop-2")
    found = run.recommend({"user": [3, 12]}, {"item": [10, 11]}, k=2)  # User 12 and both items have no events.
    assert found["item"].to_pylist() == [11, 10, 11, 10]
    assert found["score"].to_pylist() == pytest.approx([-0.049694, -0.0773744, 0.00503179, -0.0545289], rel=1e-4)


@pytest.mark.parametrize("name", ["events-1", "events-2", "shop-2"])
def test_a_stored_run_on_events_that_was_broken_off_resumes(tmp_path, name):
    stored = FIXTURES / name
    shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("run.json"))
    resumed = jobs.train(stored / "data", tmp_path / "run", jobs.load(stored).config, resume=True)
    assert resumed.recommend({"user": [3]}, k=2)["item"] == jobs.load(stored).recommend({"user": [3]}, k=2)["item"]
    verify_run(resumed._stored)


def test_a_stored_tabm_with_label_means_predicts_what_it_did_and_is_a_parent(spark, tmp_path):
    run = jobs.load(FIXTURES / "means-2")
    assert run.predict({"shop_id": [3, 99], "kind": ["1", "0"]}) == pytest.approx([20.459006, 22.875898], rel=1e-5)
    frame = spark.sql("SELECT id % 40 AS shop_id, string(id % 3) AS kind, id % 40 + id % 7 AS y FROM range(600)")
    verify_run(jobs.train(frame, tmp_path, init_from=run)._stored)
