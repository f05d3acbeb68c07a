"""Label means describe a category by other rows' labels, and never by a row's own."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest

from tensorspan import bridge, jobs
from tensorspan.bridge import features
from tensorspan.jobs._artifacts.verify import verify_run
from tensorspan.jobs._assembly.inputs import Inputs
from tensorspan.jobs._etl import label_means, pieces
from tensorspan.jobs._export.load_onnx import to_inputs

ROW = {"kind": "numeric", "scale": "raw"}
MEAN = {"kind": "labelmean", "columns": ["shop"]}
PAIR = {"kind": "labelmean", "columns": ["shop", "kind"], "prior": 1}
FEATURES = {"row": ROW, "mean": MEAN, "pair": PAIR}


def shops(spark, start=0, stop=1200, label="pmod(hash(id), 7) * 1.5D"):
    columns = "id AS row, id DIV 30 AS day, pmod(hash(id, 1), 40) AS shop, string(id % 3) AS kind"
    return spark.sql(f"SELECT {columns}, {label} AS y FROM range({start}, {stop})")


def config_of(task="regression", **sections):
    return {"data": {"label": "y", "task": task}, "features": FEATURES} | sections


def stored(folder, name, feature="mean"):
    """Return a set's row numbers, and the values of one feature."""
    spans = Inputs(features.load(folder / "features")).spans
    numbers = bridge.open(folder / name)[:]["numbers"]
    return numbers[:, spans["row"].start].astype(int), numbers[:, spans[feature]]


def counts_in(values):
    return np.rint(np.expm1(values[:, -1] / 0.3)).astype(int)


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_held_out_and_new_rows_get_the_smoothed_mean_of_all_training_rows(spark, tmp_path, task):
    label = {"regression": "pmod(hash(id), 7) * 1.5D", "binary": "int(hash(id) > 0)", "multiclass": "id DIV 5 % 3"}
    frame = shops(spark, label=label[task])
    jobs.prepare(frame, tmp_path, config_of(task))
    table = frame.toPandas().set_index("row", drop=False)
    training = table.loc[stored(tmp_path, "train")[0]]
    labels = np.eye(3)[training["y"]] if task == "multiclass" else training[["y"]].to_numpy(float)
    labels = (labels - labels.mean(axis=0)) / labels.std(axis=0)

    transform = features.load(tmp_path / "features")
    for name, columns, prior in (("mean", ["shop"], 3), ("pair", ["shop", "kind"], 1)):
        rows, values = stored(tmp_path, "valid", name)
        for row, found in zip(rows, values, strict=True):
            own = labels[(training[columns] == table.loc[row, columns]).all(axis=1)]
            expected = [*own.sum(axis=0) / (len(own) + prior), 0.3 * math.log1p(len(own))]
            assert found == pytest.approx(expected, abs=1e-4)
        assert (transform.apply(table.loc[rows])[name] == values).all()
        assert (transform.apply(table.loc[rows[:3]].to_dict("records"))[name] == values[:3]).all()
        assert not transform.apply({"row": 0, "day": 0, "shop": 99, "kind": "1"})[name].any()


def test_in_a_split_by_time_a_training_row_sees_exactly_some_earlier_days(spark, tmp_path):
    frame = shops(spark)
    jobs.prepare(frame, tmp_path, config_of(split={"time": "day", "valid": 32, "test": 36}))
    table = frame.toPandas().set_index("row")
    training = table[table["day"] < 32]
    standardized = (training["y"] - training["y"].mean()) / training["y"].std(ddof=0)
    for row, (mean, log_count) in zip(*stored(tmp_path, "train"), strict=True):
        # There are as many days as folds.
        earlier = standardized[(training["shop"] == table["shop"][row]) & (training["day"] < table["day"][row])]
        assert mean == pytest.approx(earlier.sum() / (len(earlier) + 3), abs=1e-4)
        assert log_count == pytest.approx(0.3 * math.log1p(len(earlier)), abs=1e-6)


def test_a_training_row_sees_no_row_of_its_group_and_no_copy_of_itself(spark, tmp_path):
    jobs.prepare(shops(spark), tmp_path / "groups", config_of(split={"by": "shop", "valid": 0.2}))
    assert not stored(tmp_path / "groups", "train")[1].any()
    assert not features.load(tmp_path / "groups/features").apply(shops(spark).toPandas())["mean"].any()

    unique = shops(spark).selectExpr("row", "row AS shop", "kind", "y")
    jobs.prepare(unique.union(unique), tmp_path / "copies", config_of())
    assert not stored(tmp_path / "copies", "train")[1].any()


def test_partitioning_and_sparks_shuffle_change_no_bit(spark, tmp_path, monkeypatch):
    jobs.prepare(shops(spark).coalesce(1), tmp_path / "one", config_of())
    monkeypatch.setattr(pieces, "LOCAL_BYTES", 0)
    jobs.prepare(shops(spark).repartition(5, "y"), tmp_path / "five", config_of())
    assert features.load(tmp_path / "one/features").digest == features.load(tmp_path / "five/features").digest
    assert bridge.open(tmp_path / "one/train").digest == bridge.open(tmp_path / "five/train").digest


def test_a_label_of_noise_with_ten_thousand_ids_shows_no_leak(spark, tmp_path):
    columns = "pmod(hash(id), 10000) AS user_id, pmod(hash(id, 1), 300) AS shop_id, hash(id, 2) > 0 AS y"
    config = {"data": {"label": "y"}, "train": {"epochs": 4, "patience": 0}}
    run = jobs.train(spark.sql(f"SELECT {columns} FROM range(40000)"), tmp_path, config)
    assert {"user_id.mean", "shop_id.user_id.mean"} <= run.transform.features.keys()
    assert run.metrics["test"]["auc"] == pytest.approx(0.5, abs=0.03)
    assert min(epoch["train_loss"] for epoch in run.metrics["history"]) > math.log(2) - 0.002
    with pytest.raises(jobs.JobError, match=r"no embeddings of 'user_id'.*--model deepfm"):
        run.embeddings("user_id")


@pytest.fixture(scope="module")
def parent(spark, tmp_path_factory):
    config = config_of(model={"name": "tabm", "members": 2, "hidden": [8]}, train={"epochs": 1})
    return jobs.train(shops(spark), tmp_path_factory.mktemp("parent"), config)


@pytest.mark.filterwarnings("ignore:these rows are unlike")
def test_a_warm_start_counts_each_row_once_and_shows_no_row_its_own_label(spark, parent, tmp_path):
    before = parent._stored.folder.root
    frame = shops(spark, 600, 1800).selectExpr("row", "day", "IF(row < 1500, shop, shop + 100) AS shop", "kind", "y")
    child = jobs.train(frame, tmp_path, init_from=parent)
    verify_run(child._stored)
    table = frame.toPandas().set_index("row", drop=False)
    shop_of = shops(spark).toPandas().set_index("row")["shop"].to_dict() | table["shop"].to_dict()
    old_rows = set(stored(Path(before) / "data", "train")[0])
    rows, values = stored(tmp_path / "data", "train")

    totals = Counter(shop_of[row] for row in old_rows | set(rows))
    asked = [{"row": 0, "day": 0, "shop": shop, "kind": "0"} for shop in range(40)]
    assert counts_in(child.transform.apply(asked)["mean"]).tolist() == [totals[shop] for shop in range(40)]
    in_parent = Counter(shop_of[row] for row in old_rows)
    counted_again = Counter(shop_of[row] for row in old_rows & set(rows))
    for row, count in zip(rows, counts_in(values), strict=True):
        shop = shop_of[row]
        if row in old_rows:
            assert count < counted_again[shop]
        elif shop < 100:
            assert in_parent[shop] <= count < totals[shop]

    tested = table.loc[stored(tmp_path / "data", "test")[0]]
    error = math.sqrt(np.mean((parent.predict(tested) - tested["y"]) ** 2))
    assert child.metrics["parent"]["rmse"] == pytest.approx(error, rel=1e-6)


def test_an_onnx_export_has_the_label_means(parent, tmp_path):
    parent.export(tmp_path / "onnx", "onnx")
    records = [
        {"row": 5, "day": 3, "shop": shop, "kind": kind} for shop in (0, 39, 99, None) for kind in ("0", "2", "x")
    ]
    schema = json.loads((tmp_path / "onnx/schema.json").read_text())
    (found,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(None, to_inputs(schema, records))
    assert found == pytest.approx(parent.predict(pa.Table.from_pylist(records)), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": {"mean": MEAN | {"columns": ["a", "b", "c"]}}}, "one name, or two different ones"),
        ({"features": {"mean": MEAN | {"prior": 0}}}, "prior must be a number above 0"),
        ({"features": {"mean": MEAN | {"columns": ["y"]}}}, "a feature reads 'y', which is the label"),
        ({"features": {"mean": MEAN, "shop": ROW}}, "by 'shop', which must be another feature, of the kind vocabulary"),
        ({"features": {"mean": MEAN, "shop": {"kind": "vocabulary", "indicator": True}}}, "with one id in each row"),
        ({"features": {"shop": MEAN}}, "Give it another name than its column"),
        ({"data": {"labels": {"y": {"task": "regression"}}}}, "needs a job that predicts one label"),
    ],
)
def test_a_wrong_label_mean_is_refused(spark, tmp_path, changes, message):
    with pytest.raises((jobs.JobError, features.FeatureError), match=message):
        jobs.prepare(shops(spark), tmp_path, config_of() | changes)


def test_label_means_are_refused_outside_a_job_and_past_their_limit(spark, tmp_path, monkeypatch):
    with pytest.raises(features.FeatureError, match="would leak each training row's label"):
        features.fit(shops(spark), {"shop": features.Vocabulary(), "mean": MEAN})
    monkeypatch.setattr(label_means, "MAX_ROWS", 500)
    with pytest.raises(jobs.JobError, match="the limits are 500 and"):
        jobs.prepare(shops(spark), tmp_path, config_of())
