"""Arrays of numbers and Spark ML's vectors as features."""

import numpy as np
import pyarrow as pa
import pytest
from fitting import fit_table
from pyspark.ml.linalg import Vectors

from tensorspan import bridge
from tensorspan.bridge import features
from tensorspan.bridge._base.spark import dataframe_from_arrow
from tensorspan.bridge.features import FeatureError, Vector


def as_frame(session, rows, type="float"):
    return dataframe_from_arrow(session, pa.table({"v": pa.array(list(rows), pa.list_(pa.type_for_alias(type)))}))


@pytest.mark.parametrize("scale", ["raw", "standardized", "log"])
def test_each_place_is_what_a_numeric_feature_makes_of_it(scale):
    rows = np.random.default_rng(0).lognormal(size=(300, 4)) * [1, 1e4, -1, 0]
    rows[:40] = rows[40]
    rows[50:55] = [[np.nan, 1, 1, 0], [np.inf, 1, 1, 0], [1, -np.inf, 1, 0], [1, 1, 1.7e308, 0], [1, 1, 1, -0.0]]
    table = pa.table({"v": list(rows)} | {f"x{place}": rows[:, place] for place in range(4)})
    numbers = {f"x{place}": features.Numeric(scale=scale) for place in range(4)}
    found = fit_table(table, {"v": Vector(scale=scale)} | numbers).apply(table)
    assert found["v"].dtype == np.float32
    np.testing.assert_allclose(found["v"], np.column_stack([found[name] for name in numbers]), rtol=1e-6, atol=1e-7)


def test_standardizing_follows_the_formula_and_what_is_missing_gives_zeros(session):
    rows = [[1.0, 10.0], [3.0, None], [5.0, 30.0], None, [], [float("nan"), 20.0]]
    frame = as_frame(session, rows)
    transform = features.fit(frame, {"v": Vector(scale="standardized")})
    unit = 1.5**0.5
    expected = [[-unit, -unit], [0, 0], [unit, unit], [0, 0], [0, 0], [0, 0]]
    np.testing.assert_allclose(bridge.to_numpy(transform.apply(frame), transform.spec)["v"], expected, rtol=1e-6)
    np.testing.assert_allclose(transform.apply({"v": rows})["v"], expected, rtol=1e-6)


def test_every_form_of_a_vector_gives_the_same_numbers(spark, tmp_path):
    rows = [(Vectors.dense(1, 0, 2),), (Vectors.sparse(3, [1], [7.0]),), (None,)]
    frame = spark.createDataFrame(rows, ["v"])
    features.fit(frame, {"v": Vector()}).save(tmp_path / "saved")
    transform = features.load(tmp_path / "saved")
    expected = [[1, 0, 2], [0, 7, 0], [0, 0, 0]]
    assert bridge.to_numpy(transform.apply(frame), transform.spec)["v"].tolist() == expected
    sources = [frame.toPandas(), [{"v": v} for (v,) in rows], {"v": np.array(expected)}, pa.table({"v": expected})]
    for source in sources:
        assert transform.apply(source)["v"].tolist() == expected
    for record in (rows[1][0], [0, 7, 0], np.array([0, 7, 0.0])):
        assert transform.apply({"v": record})["v"].tolist() == [[0, 7, 0]]


@pytest.mark.parametrize("size", [300, 1 << 18])
def test_a_wide_sparse_vector_stays_sparse(spark, size):
    vectors = [Vectors.sparse(size, [0, 5, size - 1], [2.0, 0.0, -3.0]), None, Vectors.sparse(size, [7], [np.nan])]
    frame = spark.createDataFrame([(v,) for v in vectors], ["v"])
    transform = features.fit(frame, {"v": Vector(), "logs": Vector("v", scale="log")})
    for found in (transform.apply({"v": vectors}), bridge.to_numpy(transform.apply(frame), transform.spec)):
        assert found["v"].tolist() == [[3, size + 2], [0, 0], [0, 0]] and found["v_lengths"].tolist() == [2, 0, 0]
        assert found["v_weights"].tolist() == [[2, -3], [0, 0], [0, 0]]
        assert found["logs_weights"][0] == pytest.approx([np.log(3), -np.log(4)])
    assert transform.sizes["v"] == size + 3
    assert transform.apply({"v": vectors[0].toArray()})["v"].tolist() == [[3, size + 2]]
    with pytest.raises(FeatureError, match=r"'v' holds inf at row 1"):
        transform.apply({"v": [vectors[0], Vectors.sparse(size, [1], [np.inf])]})


def test_a_row_of_another_size_is_named(spark):
    rows = [[1.0, 2.0, 3.0]] * 7 + [[1.0, 2.0]] + [[1.0, 2.0, 4.0]]
    frame = as_frame(spark, rows).coalesce(1)
    transform = features.fit(frame, {"v": Vector()})
    with pytest.raises(FeatureError, match=r"'v' has 2 values at row 7\. Its vectors have 3"):
        transform.apply({"v": rows})
    with pytest.raises(Exception, match="has 2 values at row 7 of partition 0"):
        transform.apply(frame).collect()


@pytest.mark.parametrize(
    ("column", "message"),
    [("1.5", "needs a vector"), ("array('a')", "needs a number"), ("array(array(1d))", "needs a number"),
     ("CAST(NULL AS ARRAY<FLOAT>)", "no vector in any row")],
)  # fmt: skip
def test_a_column_without_vectors_is_refused(spark, column, message):
    with pytest.raises(FeatureError, match=message):
        features.fit(spark.sql(f"SELECT {column} AS v"), {"v": Vector()})


def test_a_sampled_fit_depends_on_neither_partitions_nor_type(spark):
    rows = np.random.default_rng(0).normal(5, 2, (1500, 1024)).astype(np.float32)
    rows[:100] = rows[100]
    definitions = {"v": Vector(scale="standardized")}
    in_spark = features.fit(as_frame(spark, rows).repartition(5), definitions)
    assert in_spark.digest == fit_table({"v": list(rows[::-1].astype(np.float64))}, definitions).digest
    scaled = in_spark.apply({"v": rows})["v"]
    assert abs(scaled.mean()) < 0.01 and scaled.std() == pytest.approx(1, abs=0.05)
