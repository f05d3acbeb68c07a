import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import safetensors.numpy
from clicks import CONFIG, click_table
from sklearn import metrics
from support import TESTS, collected

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.run import open_run
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._inference.predict_files import predict_files
from tensorspan.jobs._training import loop as _loop


def test_metrics(trained):
    found = json.loads((trained / "run" / "metrics.json").read_text())
    assert set(found["test"]) == {"auc", "logloss", "pr_auc", "predicted_over_observed", "rows"}
    assert found["test"]["auc"] > 0.7 and found["test"]["rows"] == len(bridge.open(trained / "run" / "data" / "test"))
    assert found["steps"] == 3 * -(-len(bridge.open(trained / "run" / "data" / "train")) // 32)
    assert found["examples_per_second"] > 0 and found == jobs.load(trained / "run").metrics


@pytest.mark.slow
def test_early_stopping_keeps_the_best_weights_and_the_seed_decides_them(trained, tmp_path):
    def run(name, **train):
        return jobs.train(trained / "run" / "data", tmp_path / name, {"train": train}).metrics

    long = run("long", epochs=50)
    losses = [epoch["valid"]["logloss"] for epoch in long["history"]]
    assert len(losses) == long["best_epoch"] + 2 < 50 and long["valid"]["logloss"] == min(losses)
    assert run("short", epochs=long["best_epoch"])["weights_sha256"] == long["weights_sha256"]
    assert run("other", epochs=long["best_epoch"], seed=1)["weights_sha256"] != long["weights_sha256"]


def test_a_loss_that_turns_nan_stops_the_job_and_leaves_nothing(trained, tmp_path):
    with pytest.raises(jobs.JobError, match=r"NaN.*at step \d+ of epoch 1.*learning_rate"):
        jobs.train(trained / "run" / "data", tmp_path / "run", {"optimizer": {"learning_rate": 1e30}})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"features": {"user_id": {"kind": "hashed", "buckets": 5}}}, r"\[features\] user_id"),
        ({"features": {"new": {"kind": "numeric"}}}, "no such feature"),
        ({"data": {"label": "city"}}, "prepared with 'clicked'"),
        ({"data": {"drop": ["price"]}}, "drop"),
        ({"split": {"valid": 0.2}}, "prepared with 0.1"),
    ],
)
def test_a_config_that_contradicts_prepared_data_is_refused(trained, tmp_path, config, message):
    with pytest.raises(jobs.JobError, match=message):
        jobs.train(trained / "run" / "data", tmp_path, config)


def test_the_shuffle_is_chosen_by_the_number_of_rows(trained, tmp_path, monkeypatch):
    def recording(dataset, order, *rest):
        orders.append(order)
        return read_batches(dataset, order, *rest)

    orders = []
    read_batches = _loop.read_batches
    monkeypatch.setattr(_loop, "read_batches", recording)
    jobs.train(trained / "run" / "data", tmp_path / "whole", {"train": {"epochs": 1}})
    assert [(order.block_size, order.stripes) for order in orders] == [(None, 8)]
    orders.clear()
    monkeypatch.setattr(_loop, "BLOCKS_FROM_ROWS", 1000)
    jobs.train(trained / "run" / "data", tmp_path / "in blocks", {"train": {"epochs": 1}})
    assert orders[0].block_size * orders[0].blocks * orders[0].stripes == _loop.BLOCK_ROWS * _loop.BLOCKS


@pytest.mark.slow
def test_predictions_reproduce_the_test_metrics_after_downsampling(spark, tmp_path):
    table = click_table(9000)
    test = table[6000:]
    pyarrow.csv.write_csv(test, tmp_path / "test.csv")
    config = CONFIG | {"data": CONFIG["data"] | {"test": tmp_path / "test.csv"}, "split": {"negatives": 0.3}}
    run = jobs.train(dataframe_from_arrow(spark, table[:6000]), tmp_path / "run", config)
    labels, predictions = np.array(test["clicked"]) == "yes", run.predict(test)
    assert run.metrics["test"] == pytest.approx(
        {
            "auc": metrics.roc_auc_score(labels, predictions),
            "logloss": metrics.log_loss(labels, predictions),
            "pr_auc": metrics.average_precision_score(labels, predictions),
            "predicted_over_observed": predictions.mean() / labels.mean(),
            "rows": 3000,
        },
        abs=1e-5,
    )
    assert predictions.mean() == pytest.approx(labels.mean(), rel=0.25)  # uncorrected, it would be 1.7 times that


def test_every_source_gets_the_same_predictions(trained, spark):
    run, table = jobs.load(trained / "run"), click_table()[:200].drop_columns("clicked")
    expected = run.predict(table)
    retyped = table.select(table.column_names[::-1]).to_pandas().astype({"user_id": float, "hour": "int8"})
    for source in (retyped, table.to_pydict(), table.to_pylist()):
        np.testing.assert_array_equal(run.predict(source), expected)
    assert run.predict(table.to_pylist()[7]) == pytest.approx(expected[7:8], rel=1e-5)
    assert run.predict(table[:0]).shape == (0,)
    scored = run.predict(dataframe_from_arrow(spark, table).repartition(3), keep=["row"])
    assert scored.columns == ["row", "prediction"]
    assert [row.prediction for row in sorted(scored.collect())] == pytest.approx(expected, rel=1e-5)
    for source in (table.drop_columns("price"), {"city": "oslo"}, dataframe_from_arrow(spark, table).drop("price")):
        with pytest.raises(ValueError, match="no column '"):
            run.predict(source)


@pytest.mark.parametrize("out", ["scores.csv", "scores.parquet", "folder", "table:scores"])
def test_predict_writes_each_prediction_with_its_row_in_order(trained, spark, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    run, table = jobs.load(trained / "run"), click_table()[:300].drop_columns("clicked")
    table = table.append_column("note", [['say "hi",\n=1+1', "NA", " x "] * 100])
    Path("in").mkdir()
    pyarrow.csv.write_csv(table[:20], "in/a.csv")  # Spark would read the larger file first
    pyarrow.csv.write_csv(table[20:], "in/b.csv")
    predict_files(open_run(folder_at(trained / "run")), "in", out, None, {}, None, Console(False))
    if out.startswith("table:"):
        scored = collected(spark.table("scores").orderBy("row"))
    else:
        scored = pyarrow.csv.read_csv(out) if out.endswith("csv") else pyarrow.parquet.read_table(out)
    assert scored.column_names == [*table.column_names, "prediction"]
    assert all(scored[name].to_pylist() == table[name].to_pylist() for name in ("row", "note", "price"))
    np.testing.assert_allclose(scored["prediction"], run.predict(table), rtol=1e-5)
    assert {path.name for path in tmp_path.iterdir()} <= {"in", out}
    with pytest.raises(jobs.JobError, match=r"exists"):
        predict_files(open_run(folder_at(trained / "run")), "in", out, None, {}, None, Console(False))


def test_damaged_weights_are_named(trained, tmp_path):
    shutil.copytree(trained / "run", tmp_path / "run")
    weights = tmp_path / "run" / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    with pytest.raises(bridge.DatasetError, match=r"weights\.safetensors is damaged"):
        jobs.load(tmp_path / "run").predict(click_table())


@pytest.mark.slow
def test_prepared_data_and_runs_on_an_object_store(trained, s3_server, spark, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSPAN_CACHE", str(tmp_path))
    jobs.prepare(trained / "clicks.csv", s3_server.uri("prepared"), CONFIG)
    jobs.train(s3_server.uri("prepared"), s3_server.uri("run"), CONFIG)
    run, local = jobs.load(s3_server.uri("run")), jobs.load(trained / "run")
    assert run.metrics["weights_sha256"] == local.metrics["weights_sha256"]
    scored = run.predict(dataframe_from_arrow(spark, click_table()[:9]), keep=[])
    assert [row.prediction for row in scored.collect()] == pytest.approx(local.predict(click_table()[:9]), rel=1e-5)


@pytest.mark.slow
def test_the_job_runs_over_spark_connect(trained, connect, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")  # as pyspark does in a process with only a Connect session
    run = jobs.train(dataframe_from_arrow(connect, click_table()), tmp_path, CONFIG)
    assert run.metrics["weights_sha256"] == jobs.load(trained / "run").metrics["weights_sha256"]


@pytest.mark.filterwarnings("ignore:the run began with", "ignore:portable = false comes too late")
def test_a_run_a_checkpoint_and_prepared_data_of_format_1_open(tmp_path):
    stored = TESTS / "fixtures" / "run-1"
    assert jobs.load(stored).predict({"city": "oslo", "price": 0.1, "tags": "a|b"}) == pytest.approx(
        [0.3581358], rel=1e-5
    )
    shutil.copytree(stored, tmp_path / "resumed", ignore=shutil.ignore_patterns("run.json"))
    resumed = jobs.train(stored / "data", tmp_path / "resumed", resume=True)
    assert resumed.metrics["weights_sha256"] == jobs.load(stored).metrics["weights_sha256"]


def test_a_warm_start_from_a_run_of_format_1_has_its_weights_and_its_optimizers_state(tmp_path):
    stored = TESTS / "fixtures" / "run-1"
    standing_still = {"optimizer": {"learning_rate": 1e-30, "b1": 1 - 1e-6, "b2": 1 - 1e-6}}
    with pytest.warns(match="no better than its parent"):
        jobs.train(stored / "data", tmp_path, standing_still, init_from=stored)
    before = safetensors.numpy.load_file(stored / "checkpoints" / "step-000000000003.safetensors")
    after = safetensors.numpy.load_file(tmp_path / "checkpoints" / "step-000000000003.safetensors")
    assert (before.pop("step"), after["step"]) == (3, 6)
    floats = [name for name, array in before.items() if array.dtype == np.float32]
    assert any(".mu." in name and abs(before[name]).max() > 1e-3 for name in floats)
    for name in floats:
        np.testing.assert_allclose(after[name], before[name], atol=1e-5, err_msg=name)


def test_columns_that_the_model_does_not_read_come_through_untouched(trained, spark):
    others = {
        "months": "INTERVAL '1-2' YEAR TO MONTH",
        "years": "array(INTERVAL '3' YEAR, NULL)",
        "twins": "named_struct('a', row, 'a', map('k', named_struct('b', 1.5D, 'b', 'text')))",
        "nothing": "NULL",
    }
    if spark.version >= "4":
        others |= {"span": "make_interval(1, 2, 3, 4, 5, 6, 7.5)", "json": "parse_json('[1]')"}
    frame = dataframe_from_arrow(spark, click_table()[:3]).withMetadata("row", {"comment": "the request"})
    frame = frame.selectExpr("*", *(f"{sql} AS {name}" for name, sql in others.items()))
    scored = jobs.load(trained / "run").predict(frame).drop("prediction")
    assert scored.dtypes == frame.dtypes and scored.schema["row"].metadata == {"comment": "the request"}
    as_text = [f"string({name})" for name in others]
    assert scored.selectExpr(*as_text).collect() == frame.selectExpr(*as_text).collect()
