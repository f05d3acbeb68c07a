"""Choosing a route, and saying why."""

import sys
import weakref

import pyarrow as pa
import pyspark
import pytest
from py4j.java_gateway import JavaMember
from py4j.protocol import Py4JError
from scanning import check, write
from support import routes, settings

from tensorspan import bridge
from tensorspan.bridge import ConversionError, features
from tensorspan.bridge._sources import jvm, scan, scan_cost


@pytest.fixture
def path(spark, tmp_path):
    return write(spark, "pyarrow", pa.table({"x": [1, 2]}), tmp_path / "f")


def test_the_setting_limits_the_routes(spark, path):
    frame = spark.read.parquet(path)
    assert bridge.explain(frame).route == "scan"
    with routes(spark, "Arrow, bulk"):
        route, reason = bridge.explain(frame)
        assert route == "bulk" and reason.startswith("Not scan: spark.tensorspan.routes leaves it out.\n")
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


def refuse_our_calls(monkeypatch, owner, method, error, unless=lambda target: False):
    """Make a method raise when tensorspan calls it, as a managed platform does. pyspark's own calls go through."""
    original = getattr(owner, method)

    def refusing(target, *arguments, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("tensorspan") and not unless(target):
            raise error
        return original(target, *arguments, **options)

    monkeypatch.setattr(owner, method, refusing)


def check_every_call_works(frame, folder):
    assert bridge.to_numpy(frame)["x"].tolist() == [1, 2]
    assert [batch["x"].tolist() for batch in bridge.stream(frame, batch_size=1)] == [[1], [2]]
    assert bridge.materialize(frame, folder / "dataset")[:]["x"].tolist() == [1, 2]
    assert bridge.map_batches(frame, lambda batch: -batch["x"], returns="y long").collect() == [(1, -1), (2, -2)]
    transform = features.fit(frame, {"x": features.Vocabulary(min_count=1)})
    assert len(set(transform.apply({"x": [1, 2, 3]})["x"].tolist())) == 3


def test_a_session_that_hides_its_settings(session, path, monkeypatch, tmp_path):
    refuse_our_calls(monkeypatch, type(session.conf), "get", RuntimeError("[CONFIG_NOT_AVAILABLE]"))
    check_every_call_works(session.read.parquet(path), tmp_path)


@pytest.mark.parametrize("refused", ["all", "queryExecution toArrowBatchRdd"])
def test_a_jvm_that_refuses_our_calls(spark, path, monkeypatch, tmp_path, refused):
    def is_allowed(member):
        return refused != "all" and member.name not in refused.split()

    refuse_our_calls(monkeypatch, JavaMember, "__call__", Py4JError("Py4JSecurityException"), unless=is_allowed)
    frame = spark.read.parquet(path)
    route, reason = bridge.explain(frame)
    assert route == "arrow" and "Py4JSecurityException" in reason
    check_every_call_works(frame, tmp_path)


def test_a_large_cluster_reads_a_large_table_if_the_filter_drops_most_rows(spark, monkeypatch, tmp_path):
    """The rates are scaled down, so that this table stands for one of some gigabytes."""
    for name in ("SCAN_RATE", "SPARK_RATE", "DRIVER_JVM_RATE"):
        monkeypatch.setattr(scan_cost, name, getattr(scan_cost, name) / 1e5)
    monkeypatch.setattr(scan, "MAX_THREADS", 2)
    monkeypatch.setattr(scan, "MAX_SPLITS_CHECKED_ON_DRIVER", 4)
    for number in range(16):
        write(spark, "pyarrow", pa.table({"x": range(1000)}), tmp_path / "table" / f"{number}.parquet")
    frame = spark.read.parquet(str(tmp_path / "table"))
    with settings(spark, spark_sql_files_maxPartitionBytes="1m"):
        assert bridge.explain(frame.where("x < 10")).route == "scan"
        monkeypatch.setattr(scan, "task_slots", lambda session: 200)
        assert bridge.explain(frame.where("x >= 10")).route == "scan"
        assert len(check(frame.where("x < 10"), "bulk", "about 1% of their rows")) == 160
        with routes(spark, "scan"):  # Tasks scan whatever the cluster, and also check the footers.
            assert len(bridge.materialize(frame.where("x < 10"), tmp_path / "dataset")) == 160
            write(spark, "pyarrow", pa.table({"x": ["text"]}), tmp_path / "table" / "9.parquet")
            with pytest.raises(ConversionError, match=r"9\.parquet has changed"):
                bridge.materialize(frame, tmp_path / "other")
