import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from clicks import CONFIG, click_table

from tensorspan import bridge, jobs

RAW = {"kind": "numeric", "scale": "raw"}


def record_of(folder):
    return json.loads((folder / "prepared.json").read_text())


def numbers(folder):
    return {name: bridge.open(folder / name)[:] for name in record_of(folder)["sets"]}


@pytest.mark.jax
def test_the_same_rows_shuffled_split_and_retyped_give_the_same_data(trained, tmp_path):
    table = click_table()
    shuffled = table.take(np.random.default_rng(0).permutation(len(table))).select(table.column_names[::-1])
    shuffled = shuffled.set_column(shuffled.column_names.index("hour"), "hour", shuffled["hour"].cast(pa.float32()))
    for part in range(3):
        (folder := tmp_path / "in" / f"part={part}").mkdir(parents=True)
        pyarrow.parquet.write_table(shuffled[part * 1000 : (part + 1) * 1000], folder / "rows.parquet")
    jobs.prepare(tmp_path / "in", tmp_path / "out", CONFIG)
    assert record_of(tmp_path / "out")["sets"] == record_of(trained / "run" / "data")["sets"]
    assert record_of(tmp_path / "out")["left_out"] == {"part": "it is a partition column"}


def test_inference(spark, tmp_path, capsys):
    frame = spark.range(3000).selectExpr(
        "id AS row", "uuid() AS request", "7 AS same", "id % 50 AS shopId", "int(id % 40) AS age",
        "exp(id % 97 / 6) AS income", "date_add(DATE'2024-01-01', int(id % 90)) AS day", "array(id % 3) AS seen",
        "map(1, 2) AS extra", "xxhash64(id) % 3 = 0 AS y", "IF(xxhash64(id) % 3 = 0, 'paid', 'none') AS refund",
    )  # fmt: skip
    jobs.prepare(frame, tmp_path, {"data": {"label": "y"}}, progress=True)
    assert {name: entry.get("scale", entry["kind"]) for name, entry in record_of(tmp_path)["features"].items()} == {
        "shopId": "vocabulary",
        "age": "numeric",
        "age.bucket": "bucketized",
        "age.piecewise": "piecewise",
        "age.value": "vocabulary",
        "income": "log",
        "income.piecewise": "piecewise",
        "income.value": "vocabulary",
        **dict.fromkeys(["shopId.mean", "age.value.mean", "income.value.mean"], "labelmean"),
        "income.bucket": "bucketized",
        "day.weekday": "identity",
        "day.month": "identity",
        "seen": "vocabulary",
    }
    out, err = capsys.readouterr()
    for name, reason in {
        "row": "it is unique",
        "request": "it is unique",
        "same": "it is constant",
        "extra": "no feature",
        "refund": "it is a copy of the label",
    }.items():
        assert any(line.split()[0] == name and f"left out: {reason}" in line for line in out.splitlines())
    assert "gives the label away" not in err


def test_equal_rows_are_spread_over_the_sets(spark, tmp_path):
    frame = spark.range(8000).selectExpr("id % 2 AS x", "id % 7 < 2 AS y")
    jobs.prepare(frame, tmp_path, {"data": {"label": "y"}, "split": {"valid": 0.25, "test": 0}})
    sets = record_of(tmp_path)["sets"]
    assert list(sets) == ["train", "valid"]
    assert (sets["valid"]["rows"], sets["valid"]["positives"]) == pytest.approx((2000, 2000 * 2 / 7), rel=0.1)


def test_a_few_positives_are_spread_over_all_sets(spark, tmp_path):
    frame = spark.range(900).selectExpr("id AS x", "id % 225 = 0 AS y")
    jobs.prepare(frame, tmp_path, {"data": {"label": "y"}, "features": {"x": RAW}})
    sets = numbers(tmp_path)
    assert [arrays["label"].sum() for arrays in sets.values()] == [2, 1, 1]
    assert [len(arrays["label"]) for arrays in sets.values()] == [
        s["rows"] for s in record_of(tmp_path)["sets"].values()
    ]
    assert sorted(np.concatenate([arrays["numbers"][:, 0] for arrays in sets.values()])) == list(range(900))


def test_a_split_by_group_keeps_groups_whole(spark, tmp_path):
    frame = spark.range(3000).selectExpr("id % 100 AS user", "id % 7 = 0 AS y")
    jobs.prepare(frame, tmp_path, {"data": {"label": "y"}, "split": {"by": "user"}, "features": {"user": RAW}})
    users = [set(arrays["numbers"][:, 0]) for arrays in numbers(tmp_path).values()]
    assert len(users) == 3 and sum(map(len, users)) == len(set.union(*users)) == 100


def test_a_split_by_time_fits_and_downsamples_only_the_training_rows(spark, tmp_path):
    frame = spark.range(3000).selectExpr(
        "date_add(DATE'2024-01-01', int(id / 1000)) AS day", "id AS x", "string(id DIV 500) AS s", "id % 5 = 0 AS y"
    )
    config = tmp_path / "config.toml"
    config.write_text(
        '[data]\nlabel = "y"\ndrop = ["day"]\n'
        '[split]\ntime = "day"\nvalid = 2024-01-02\ntest = 2024-01-03\nnegatives = 0.25\n'
        '[features]\nx = { kind = "numeric" }\ns = { kind = "vocabulary" }\n'
    )
    jobs.prepare(frame, tmp_path / "out", config)
    train, valid, test = numbers(tmp_path / "out").values()
    assert train["label"].sum() == 200 and len(train["label"]) == pytest.approx(400, rel=0.1)
    assert len(valid["label"]) == len(test["label"]) == 1000
    assert train["numbers"].max() < valid["numbers"].min() and valid["numbers"].max() < test["numbers"].min()
    assert (train["numbers"].mean(), train["numbers"].std()) == pytest.approx((0, 1), abs=1e-4)
    assert set(train["ids"].ravel()) == {3, 4} and set(valid["ids"].ravel()) == {2}


def test_given_validation_rows_are_read_as_the_training_rows_were(spark, tmp_path):
    (tmp_path / "train.csv").write_text("code,y\n" + "007,1\nx,0\nx,1\n7,0\n" * 5)
    (tmp_path / "valid.csv").write_text("y;code;more\nyes;007;1,234\nno;007;\n")
    jobs.prepare(tmp_path / "train.csv", tmp_path / "out", {"data": {"label": "y", "valid": tmp_path / "valid.csv"}})
    sets = numbers(tmp_path / "out")
    assert list(sets) == ["train", "valid"] and len(sets["train"]["label"]) == 20
    assert sets["valid"]["ids"].tolist() == [[4], [4]]


@pytest.mark.parametrize("longest", [20_000, 50_000])
def test_one_long_row_is_named_with_the_way_out(spark, tmp_path, longest):
    frame = spark.sql(f"SELECT sequence(1, IF(id = 7, {longest}, 3 + id % 2)) AS tags, id % 3 = 0 AS y FROM range(500)")
    config = {"data": {"label": "y"}, "features": {"tags": {"kind": "hashed", "buckets": 9}}}
    message = f"row \\d+ of the .* has {longest:,} values of the feature 'tags'.*length = 100"
    with pytest.warns(match=message) if longest < 30_000 else pytest.raises(jobs.JobError, match=message):
        jobs.prepare(frame, tmp_path / "whole", config)
    config["features"]["tags"]["length"] = 100
    jobs.prepare(frame, tmp_path / "cut", config)
