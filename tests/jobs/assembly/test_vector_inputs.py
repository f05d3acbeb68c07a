"""Jobs on float arrays and Spark ML's vectors."""

import json
import runpy

import numpy as np
import pyarrow as pa
import pytest
from outcomes import SMALL
from pyspark.ml.feature import HashingTF, VectorAssembler

from tensorspan import bridge, jobs
from tensorspan.bridge._base.spark import dataframe_from_arrow

CONFIG = SMALL | {"data": {"label": "y"}, "train": {"epochs": 2, "batch_size": 64}}


def test_an_assembled_vector_and_hashed_words_are_learned_from(spark, tmp_path):
    rng = np.random.default_rng(0)
    income, flag, word = rng.normal(5e4, 1e4, 3000), rng.integers(2, size=3000), rng.integers(6, size=3000)
    words = [[f"w{own}", *(f"x{other}" for other in rng.integers(30, size=own))] for own in word]
    table = pa.table({"income": income, "flag": flag, "words": words, "y": (income - 5e4) / 5e3 + 2 * (word % 2) > 1})
    frame = VectorAssembler(inputCols=["income", "flag"], outputCol="features").transform(
        dataframe_from_arrow(spark, table)
    )
    frame = (
        HashingTF(inputCol="words", outputCol="tf", numFeatures=1 << 14).transform(frame).select("features", "tf", "y")
    )
    frame.write.parquet(str(tmp_path / "in"))
    run = jobs.train(tmp_path / "in", tmp_path / "run", CONFIG)
    assert run.metrics["test"]["auc"] > 0.98 and min(run.importance()["importance"].to_pylist()) > 0.1
    assert sum(bridge.open(tmp_path / "run" / "data" / "train").files.values()) < 3000 * 100

    some = frame.limit(20)
    expected = run.predict(some.toPandas())
    assert [row.prediction for row in run.predict(some).collect()] == pytest.approx(expected, rel=1e-4)
    run.export(tmp_path / "served")
    served = runpy.run_path(str(tmp_path / "served" / "load.py"))["load"]()
    np.testing.assert_allclose(served(run.transform.apply(some.toPandas())), expected, rtol=1e-3)


def matches(rows=4000):
    """Each of four users likes the items that lie in a direction of their own, which no linear part can learn."""
    rng = np.random.default_rng(0)
    user, look = rng.integers(4, size=rows), rng.normal(size=(rows, 6)).round(3)
    directions = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    return pa.table({"user_id": user, "look": list(look), "y": (directions[user] * look[:, :2]).sum(axis=1) > 0})


def test_a_vector_from_json_takes_part_in_the_pairwise_terms(spark, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in matches().to_pylist()))
    config = CONFIG | {"model": {"name": "fm"}}
    run = jobs.train(tmp_path / "in.jsonl", tmp_path / "run", config)
    assert run.metrics["test"]["auc"] > 0.97 and run.evaluate(tmp_path / "in.jsonl")["auc"] > 0.97


@pytest.mark.slow
@pytest.mark.extended
def test_a_tower_tells_items_by_their_vectors_alone(spark, tmp_path):
    model = SMALL["model"] | {"name": "two_tower", "item": ["look"], "recall_at": [200]}
    run = jobs.train(dataframe_from_arrow(spark, matches()), tmp_path / "run", CONFIG | {"model": model})
    scores = run.vectors({"user_id": [0, 1]}, "user") @ run.vectors({"look": np.eye(6)[:1] * [[2], [-2]]}, "item").T
    assert scores[0, 0] > scores[0, 1] and scores[1, 1] > scores[1, 0]
    rows = matches(300)
    assert run.evaluate(dataframe_from_arrow(spark, rows)) == pytest.approx(run.evaluate(rows), abs=0.01)


def test_uneven_arrays_are_left_out_unless_they_are_named_and_either_way_with_their_row(spark, tmp_path):
    frame = spark.sql(
        "SELECT id % 5 AS x, array_repeat(float(id), IF(id = 41, 2, 3)) AS v, id % 2 AS y FROM range(0, 300, 1, 1)"
    )
    with pytest.warns(match="'v': its rows differ in size, 3 at row 0 .*, and 2 at row 41"):
        jobs.prepare(frame, tmp_path / "inferred", {"data": {"label": "y"}})
    with pytest.raises(ValueError, match="'v' has 2 values at row 41"):
        jobs.prepare(frame, tmp_path / "named", {"data": {"label": "y"}, "features": {"v": {"kind": "vector"}}})


@pytest.mark.parametrize(
    "session", ["spark", pytest.param("connect", marks=[pytest.mark.slow, pytest.mark.extended])], indirect=True
)
def test_prepared_vectors_do_not_depend_on_partitions_or_on_where_the_steps_run(session, tmp_path, monkeypatch):
    from tensorspan.jobs._etl import pieces

    def digests(name, partitions):
        jobs.prepare(
            dataframe_from_arrow(session, matches(500)).repartition(partitions),
            tmp_path / name,
            {"data": {"label": "y"}},
        )
        record = json.loads((tmp_path / name / "prepared.json").read_text())
        return record["sets"], record["gaps"]

    here = digests("here", 1)
    monkeypatch.setattr(pieces, "LOCAL_BYTES", 0)
    assert digests("in tasks", 3) == here
