"""Each epoch's figures, for functions, MLflow and TensorBoard; and a run's config."""

import json
from pathlib import Path

import pytest

from tensorspan import jobs
from tensorspan.jobs.callbacks import MLflow, TensorBoard

FIXTURES = Path(__file__).parents[1] / "fixtures"
DATA = FIXTURES / "labels-1" / "data"
CONFIG = {"train": {"epochs": 3, "patience": 0}}


def test_callbacks_get_each_epoch_and_one_stops_the_run(tmp_path):
    seen = []
    callbacks = [lambda epoch: epoch.pop("epoch") == 2, seen.append]
    metrics = jobs.train(DATA, tmp_path / "run", CONFIG, callbacks=callbacks).metrics
    assert [{key: epoch[key] for key in ("epoch", "train_loss", "valid")} for epoch in seen] == metrics["history"]
    assert len(seen) == 2 and seen[1]["steps"] == metrics["steps"]
    assert seen[0]["best"] and seen[1]["best"] == (metrics["best_epoch"] == 2)


def test_a_callbacks_error_loses_no_epoch_and_a_resumed_run_asks_again(tmp_path):
    def stop(epoch):
        return epoch["epoch"] == 2

    with pytest.raises(ZeroDivisionError):
        jobs.train(DATA, tmp_path / "run", CONFIG, callbacks=[lambda epoch: stop(epoch) and 1 / 0])
    seen = []
    resumed = jobs.train(DATA, tmp_path / "run", CONFIG, resume=True, callbacks=[seen.append, stop])
    unbroken = jobs.train(DATA, tmp_path / "unbroken", CONFIG, callbacks=[stop])
    assert [epoch["epoch"] for epoch in seen] == [2]
    assert resumed.metrics["weights_sha256"] == unbroken.metrics["weights_sha256"]


def test_mlflow_and_tensorboard_hold_the_history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow's default store lies in the working directory
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    with mlflow.start_run() as active:
        run = jobs.train(DATA, tmp_path / "run", CONFIG, callbacks=[MLflow(), TensorBoard(tmp_path / "board")])
    expected = [(epoch["epoch"], epoch["valid"]["click"]["auc"]) for epoch in run.metrics["history"]]
    client = mlflow.MlflowClient()
    logged = client.get_metric_history(active.info.run_id, "valid_auc_click")
    assert [(metric.step, metric.value) for metric in logged] == expected and len(expected) == 3
    events = EventAccumulator(str(tmp_path / "board"), {"tensors": 0}).Reload().Tensors("valid/auc_click")
    assert [(event.step, pytest.approx(make_ndarray(event.tensor_proto).item())) for event in events] == expected

    MLflow(active.info.run_id, prefix="b_")({"epoch": 1, "train_loss": 1.0, "valid": {"recall@10": 0.5, "€?": 2}})
    names = client.get_run(active.info.run_id).data.metrics
    assert {name: value for name, value in names.items() if name.startswith("b_")} == {
        "b_train_loss": 1,
        "b_valid_recall_at_10": 0.5,
        "b_valid__20ac__3f_": 2,
    }


def test_a_class_is_no_callback(tmp_path):
    with pytest.raises(jobs.JobError, match=r"Make one first: MLflow\(...\)"):
        jobs.train(DATA, tmp_path / "run", callbacks=[MLflow])


@pytest.mark.parametrize(
    ("fixture", "file"), [("trained", "clicks.csv"), ("several", "run/data"), ("on_events", "run/data")]
)
def test_a_runs_config_trains_it_again(request, fixture, file, tmp_path):
    folder = request.getfixturevalue(fixture)
    run = jobs.load(folder / "run")
    run.config["train"].clear()
    config = json.loads(json.dumps(run.config))
    assert config["train"]["lanes"] == 8 and config["optimizer"]["learning_rate"] > 0
    again = jobs.train(folder / file, tmp_path / "run", config)
    assert again.metrics["weights_sha256"] == run.metrics["weights_sha256"] and again.config == config


@pytest.mark.filterwarnings("ignore:this run is no better")
def test_init_from_takes_a_run(spark, tmp_path):
    frame = spark.sql("SELECT id % 7 AS shop, id % 3 = 0 AS y FROM range(300)")
    frame.write.parquet(str(tmp_path / "rows"))
    config = {"data": {"label": "y", "valid": tmp_path / "rows"}, "model": {"name": "lr"}, "train": {"epochs": 1}}
    first = jobs.train(frame, tmp_path / "first", config)
    again = jobs.train(frame, tmp_path / "again", first.config)
    assert again.metrics["weights_sha256"] == first.metrics["weights_sha256"]
    jobs.prepare(frame, tmp_path / "data", init_from=first)
    child = jobs.train(tmp_path / "data", tmp_path / "child", init_from=first)
    assert child.metrics["parent"]["rows"] == child.metrics["test"]["rows"]
