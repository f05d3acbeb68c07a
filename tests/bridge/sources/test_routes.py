"""Choosing a route, and saying why."""

import weakref

import pyarrow as pa
import pyspark
import pytest
from scanning import write
from support import routes

from tensorspan import bridge
from tensorspan.bridge import ConversionError
from tensorspan.bridge._sources import jvm


@pytest.fixture
def path(spark, tmp_path):
    return write(spark, "pyarrow", pa.table({"x": [1, 2]}), tmp_path / "f")


def test_the_setting_limits_the_routes(spark, path):
    frame = spark.read.parquet(path)
    assert bridge.explain(frame).route == "scan"
    with routes(spark, "Arrow, bulk"):
        assert bridge.explain(frame) == ("bulk", "Not scan: spark.tensorspan.routes leaves it out.")
    with routes(spark, "scan"), pytest.raises(ConversionError, match=r"(?s)Not scan: the plan computes Add.*unset it"):
        bridge.to_numpy(frame.selectExpr("x + 1"))
    with routes(spark, "scan,bluk"), pytest.raises(ConversionError, match=r"'bluk'.*Did you mean 'bulk'"):
        bridge.to_numpy(frame)


def test_the_spec_decides_with_the_plan(spark, path):
    frame = spark.read.parquet(path).selectExpr("x", "x + 1 AS y")
    assert (bridge.explain(frame, ["x"]).route, bridge.explain(frame).route) == ("scan", "bulk")
    assert bridge.explain(pa.table({"x": [1]})).route == "arrow"


def test_explain_runs_no_job(spark):
    frame = spark.range(3).where("raise_error('a job ran') IS NULL").repartition(2)
    assert bridge.explain(frame).route == "bulk"


@pytest.mark.slow
def test_connect_takes_the_arrow_route(connect, path):
    route, reason = bridge.explain(connect.read.parquet(path))
    assert route == "arrow" and reason.count("Spark Connect") == 2


def test_an_unknown_version_of_spark_takes_the_arrow_route(spark, path, monkeypatch):
    monkeypatch.setattr(pyspark, "__version__", "9.0.0")
    assert bridge.explain(spark.read.parquet(path)).route == "arrow"


def test_a_jvm_that_refuses_the_classes_takes_the_arrow_route(spark, path, monkeypatch, tmp_path):
    # No class loader may define a class in Java's own packages.
    merge_sources = jvm._merge_sources
    monkeypatch.setattr(jvm, "_compiled", weakref.WeakKeyDictionary())
    monkeypatch.setattr(jvm, "_merge_sources", lambda package, sources: merge_sources("java.lang", sources))
    frame = spark.read.parquet(path)
    route, reason = bridge.explain(frame)
    assert route == "arrow" and reason.count("the driver's JVM can't") + reason.count("plan can't be read") == 2
    assert bridge.to_numpy(frame)["x"].tolist() == bridge.materialize(frame, tmp_path / "d")[:]["x"].tolist() == [1, 2]


def test_executors_that_cannot_load_the_classes_yield_to_the_arrow_route(spark, monkeypatch, tmp_path):
    unlike_those_sent = [*jvm._sources(), "/* another version */"]
    monkeypatch.setattr(jvm, "_compiled", weakref.WeakKeyDictionary())
    monkeypatch.setattr(jvm.CompiledClasses, "send_to_executors", lambda classes, context: None)
    monkeypatch.setattr(jvm, "_sources", lambda: unlike_those_sent)
    frame = spark.range(3)
    with routes(spark, "bulk"), pytest.raises(ConversionError, match="executors can't load"):
        bridge.to_numpy(frame)
    assert bridge.to_numpy(frame)["id"].tolist() == bridge.materialize(frame, tmp_path)[:]["id"].tolist() == [0, 1, 2]


def test_materialize_reports_to_an_observer(spark, path, tmp_path):
    from pyspark.sql import Observation
    from pyspark.sql import functions as F

    observation = Observation()
    frame = spark.read.parquet(path).observe(observation, F.sum("x").alias("total"))
    assert bridge.explain(frame).route == "arrow"
    bridge.materialize(frame, tmp_path / "d")
    assert observation.get == {"total": 3}
