"""Labels with many classes, and several labels in one model."""

import datetime
import decimal
import json
import runpy

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from outcomes import LABELS, SEVERAL, SIZES, SMALL, outcome_table
from sklearn import metrics

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.bridge._base.storage import folder_at
from tensorspan.jobs._artifacts.run import open_run
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._inference.predict_files import predict_files

TEST = outcome_table(1000, seed=1)
QUICK = {"model": {"name": "lr"}, "optimizer": {"learning_rate": 0.1}, "train": {"epochs": 1, "batch_size": 32}}
MULTICLASS = QUICK | {"data": {"label": "y", "task": "multiclass"}}


def labelled(label, predicted):
    """The arguments of scikit-learn's metrics, for the test rows that have that label."""
    has = np.array(TEST[label].is_valid())
    return np.array(TEST[label])[has], predicted[has], {"sample_weight": np.array(TEST["w"])[has]}


def test_each_label_is_learned_and_scored_on_its_own_rows_as_scikit_learn_does(several):
    run = jobs.load(several / "run")
    found = run.predict(TEST)
    scores = run.metrics["test"]
    assert list(found) == ["prediction_click", "prediction_size", "probability_size", "prediction_spend"]
    assert run.classes == {"click": ["no", "yes"], "size": SIZES, "spend": None}
    assert {label: scores[label]["rows"] for label in LABELS} == {n: 1000 - TEST[n].null_count for n in LABELS}

    truth, predicted, weights = labelled("click", found["prediction_click"])
    assert 0.8 < scores["click"]["auc"] == pytest.approx(metrics.roc_auc_score(truth, predicted, **weights), abs=1e-4)
    false_rates, true_rates = np.array(run.metrics["curves"]["click"]["roc"]).T
    assert np.trapezoid(true_rates, false_rates) == pytest.approx(scores["click"]["auc"], abs=2e-3)
    truth, predicted, weights = labelled("spend", found["prediction_spend"])
    assert 0.9 < scores["spend"]["r2"] == pytest.approx(metrics.r2_score(truth, predicted, **weights), abs=1e-4)
    truth, predicted, weights = labelled("size", found["prediction_size"])
    size = scores["size"]
    assert 0.8 < size["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted, **weights))
    assert size["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro", **weights))
    assert size["confusion"] == metrics.confusion_matrix(truth, predicted, labels=SIZES, **weights).tolist()
    _, probabilities, _ = labelled("size", found["probability_size"])
    assert size["logloss"] == pytest.approx(metrics.log_loss(truth, probabilities, **weights), rel=1e-5)


def test_the_best_epoch_has_the_least_weighted_loss_and_the_report_shows_every_label(several):
    found = jobs.load(several / "run").metrics
    deviation = np.nanstd(bridge.open(several / "run" / "data" / "train")[:]["label"][:, 2])
    losses = [
        valid["click"]["logloss"] + valid["size"]["logloss"] + 0.5 * (valid["spend"]["rmse"] / deviation) ** 2
        for valid in (epoch["valid"] for epoch in found["history"])
    ]
    assert found["best_epoch"] == 1 + np.argmin(losses) and "confusion" in found["valid"]["size"]
    page = (several / "run" / "report.html").read_text()
    assert all(text in page for text in ("test: spend", "ROC", "<h2>Confusion", "<h2>Importance", "<rect"))


def test_spark_a_file_and_an_export_predict_the_same(several, spark, tmp_path):
    run = jobs.load(several / "run")
    expected = run.predict(TEST[:50])
    scored = run.predict(dataframe_from_arrow(spark, TEST[:50]), keep=[]).toPandas()
    pyarrow.parquet.write_table(TEST[:50], tmp_path / "in.parquet")
    stored = open_run(folder_at(several / "run"))
    predict_files(stored, str(tmp_path / "in.parquet"), str(tmp_path / "out.csv"), ["shop"], {}, None, Console(False))
    written = pyarrow.csv.read_csv(tmp_path / "out.csv").to_pandas()
    written["probability_size"] = written["probability_size"].map(json.loads)
    for frame in (scored, written):
        assert frame["prediction_size"].tolist() == expected["prediction_size"].tolist()
        for name in ("prediction_click", "probability_size", "prediction_spend"):
            np.testing.assert_allclose(frame[name].tolist(), expected[name], rtol=1e-5)

    run.export(tmp_path / "served")
    served = runpy.run_path(str(tmp_path / "served" / "load.py"))["load"]()(run.transform.apply(TEST[:50]))
    for label, name in zip(LABELS, ("prediction_click", "probability_size", "prediction_spend"), strict=True):
        np.testing.assert_allclose(served[label], expected[name], rtol=1e-4)
    schema = json.loads((tmp_path / "served" / "schema.json").read_text())
    assert schema["classes"]["size"] == SIZES and schema["output"]["size"]["shape"] == ["batch", 4]


def test_a_label_with_the_weight_0_teaches_nothing(several, tmp_path):
    labels = LABELS | {"click": {"task": "binary", "weight": 0}}
    config = {"data": {"labels": labels}, "train": {"epochs": 1, "monitor": "mae_spend"}}
    model = jobs.train(several / "run" / "data", tmp_path, config).model
    assert not model.fields.linear.weight[:, 0].any() and model.fields.linear.weight[:, 1].any()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:.*has no use for")
@pytest.mark.parametrize("name", ["lr", "deepfm", "dcnv2", "finalmlp"])
def test_other_bodies_get_a_head_for_each_label(several, tmp_path, name):
    scores = jobs.train(several / "run" / "data", tmp_path, {"model": {"name": name}}).metrics["test"]
    assert scores["click"]["auc"] > 0.8 and scores["size"]["accuracy"] > 0.8 and scores["spend"]["r2"] > 0.8


CLASSES = {
    "text": ["A", "a", "köln"],
    "whole": [-1, 2, 10],
    "fraction": [0.5, 2.0, 1e20],
    "decimal": [decimal.Decimal("0.10"), decimal.Decimal("2.00"), decimal.Decimal("11.25")],
    "boolean": [False, True],
    "date": [datetime.date(2024, 1, day) for day in (1, 2, 30)],
    "time": [datetime.datetime(2024, 1, 1, hour, tzinfo=datetime.timezone.utc) for hour in (1, 2, 13)],
    "wall clock": [datetime.datetime(2024, 1, 1, hour) for hour in (1, 2, 13)],
}


@pytest.mark.filterwarnings("ignore:column .* all but gives")
def test_a_class_comes_back_in_its_own_type(spark, tmp_path):
    x = np.arange(900) % 3
    columns = {name: pa.array(values).take(x % len(values)) for name, values in CLASSES.items()}
    frame = dataframe_from_arrow(spark, pa.table({"x": x, **columns}))
    frame = frame.withColumn("wall clock", frame["time"].cast("timestamp_ntz"))
    labels = {name: {"task": "multiclass"} for name in CLASSES}
    run = jobs.train(frame, tmp_path / "run", QUICK | {"data": {"labels": labels}})
    assert run.classes == CLASSES
    for row in run.predict(frame.distinct()).collect():
        assert all(row[f"prediction_{name}"] == row[name] for name in CLASSES)


@pytest.mark.parametrize(
    ("cells", "classes"), [(["10", "9", " 2 "], [2, 9, 10]), (["007", "7", "1.10"], ["007", "1.10", "7"])]
)
@pytest.mark.filterwarnings("ignore:column .x. all but gives")
def test_a_file_keeps_its_classes_apart_and_later_files_agree(spark, tmp_path, cells, classes):
    (tmp_path / "in.csv").write_text("x,y\n" + "".join(f"{'abc'[i % 3]},{cells[i % 3]}\n" for i in range(900)))
    (tmp_path / "later.csv").write_text("x,y\n" + f"b,{cells[1]}\n" * 3)
    run = jobs.train(tmp_path / "in.csv", tmp_path / "run", MULTICLASS)
    found = run.predict({"x": ["b"]})
    assert run.classes == classes and found["prediction"].tolist() == [classes[found["probability"].argmax()]]
    assert run.metrics["test"]["accuracy"] == run.evaluate(tmp_path / "later.csv")["accuracy"] == 1
    assert np.trace(run.metrics["test"]["confusion"]) == run.metrics["test"]["rows"]


@pytest.mark.parametrize(
    ("label", "data", "message"),
    [
        ("id % 5", {"label": "y"}, r"has 5: .*pass --task multiclass\.$"),
        ("id % 50", {"label": "y"}, "--task regression"),
        ("id", MULTICLASS["data"], "over 1,000 classes"),
        ("'a'", MULTICLASS["data"], "only one class"),
        ("IF(id = 7, NULL, id % 5)", MULTICLASS["data"], "missing in 1 row"),
        ("id % 5", MULTICLASS["data"] | {"positive": 1}, "positive can't apply to multiclass"),
        ("id % 2", {"label": "y", "labels": {"z": {}}}, "both labels and label"),
        ("id % 2", {"labels": ["y", "z"]}, "Give each a table"),
        ("id % 2", {"labels": {"y": {"task": "binry"}}}, "label 'y'.*Did you mean 'binary'"),
        ("id % 2", {"labels": {"y": {"wieght": 2}}}, "Did you mean 'weight'"),
        ("id % 2", {"labels": {"y": {"weight": 0}}}, "nothing to learn"),
        ("id % 2", {"labels": {"y": {}, "zz": {}}}, "no column 'zz'"),
        ("string(NULL)", {"labels": {"y": {}, "z": {}}}, "'y' .* missing in all rows"),
        ("IF(id < 2, id, NULL)", {"labels": {"y": {}, "z": {}}}, "for the label 'y', the .* set has"),
        ("IF(id = 2, double('inf'), id)", {"labels": {"y": {"task": "regression"}}}, "such as inf"),
    ],
)
def test_a_wrong_label_is_named(spark, tmp_path, label, data, message):
    frame = spark.sql(f"SELECT id % 7 AS x, {label} AS y, id % 3 = 0 AS z FROM range(1200)")
    with pytest.raises(jobs.JobError, match=message):
        jobs.prepare(frame, tmp_path / "out", {"data": data})


def test_several_labels_resume_to_the_same_bits(several, tmp_path, monkeypatch):
    from tensorspan.jobs._training.evaluator import Evaluator

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Evaluator, "validate", lambda *_: 1 / 0)
        jobs.train(several / "run" / "data", tmp_path, {"train": {"checkpoint_steps": 7}})
    resumed = jobs.train(several / "run" / "data", tmp_path, resume=True).metrics
    unbroken = jobs.load(several / "run").metrics
    assert all(resumed[key] == unbroken[key] for key in ("weights_sha256", "test", "importance"))


def test_a_warm_start_keeps_the_labels(several, tmp_path):
    with pytest.raises(jobs.JobError, match=r"\[data\] labels"):
        config = {"data": {"labels": {"click": {}}}, "model": SMALL["model"]}
        jobs.train(several / "test.parquet", tmp_path, config, init_from=several / "run")
    assert SEVERAL["data"]["labels"] == open_run(folder_at(several / "run")).record.given["data"]["labels"]


def test_a_rare_spelling_of_a_class_is_pointed_out(spark, tmp_path):
    frame = spark.sql("SELECT id % 7 AS x, IF(id = 5, 'jazz.', IF(id % 2 = 0, 'Jazz', 'Pop')) AS y FROM range(300)")
    with pytest.warns(match=r"'jazz.' in 1 row\(s\), as another class than 'Jazz'"):
        jobs.prepare(frame, tmp_path, MULTICLASS)
