"""A function of arrays on the executors, by each of the ways in which its results join the other columns."""

import contextlib
import datetime
import os
import textwrap
import uuid
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import types as T
from support import needs_spark_4, settings

from tensorspan import bridge
from tensorspan.bridge import ConversionError, Tensor
from tensorspan.bridge._base.errors import RowLocation
from tensorspan.bridge._convert.results import result_batch
from tensorspan.bridge._map_batches import _on_gpu, map_arrow_batches
from tensorspan.bridge._sources import append_columns

NUMBERS = "SELECT id, array(float(id), 2 * float(id)) AS x, concat('row ', id) AS note FROM range(0, 1000, 1, 3)"


def in_a_notebook(code, name):
    """As a notebook defines it, so that it goes to executors by value."""
    names = {"__name__": "__main__", "np": np, "os": os}
    exec(textwrap.dedent(code), names)
    return names[name]


total = in_a_notebook("total = lambda batch: {'sum': batch['x'].sum(axis=1), 'twice': 2 * batch['x']}", "total")


def giving(**results):
    """A function with the same results for every batch."""
    return lambda batch: results


@pytest.fixture(params=["scan", "udf", "arrow", pytest.param("connect", marks=pytest.mark.slow)])
def frame_of(request, monkeypatch, tmp_path):
    """A function from a query to a DataFrame, to which results are appended in the way that the parameter names."""
    session = request.getfixturevalue("connect" if request.param == "connect" else "spark")
    if request.param == "udf" and session.version < "4.1":
        pytest.skip("this Spark has no Arrow UDFs")
    if request.param == "arrow":
        monkeypatch.setattr(append_columns, "FIRST_WITH_ARROW_UDFS", (99, 0))

    def frame(query):
        if request.param != "scan":
            return session.sql(query)
        session.sql(query).write.parquet(str(tmp_path / "rows"))
        return session.read.parquet(str(tmp_path / "rows"))

    old_times = {"spark_sql_parquet_int96RebaseModeInWrite": "CORRECTED"}  # which Spark 3.5 would refuse to write
    with settings(session, spark_sql_execution_arrow_maxRecordsPerBatch="70", **old_times):
        yield frame


def test_results_are_appended_to_their_rows_in_the_same_order(frame_of):
    frame = frame_of(NUMBERS)
    mapped = bridge.map_batches(frame, total, ["x"], returns="sum double, twice array<float>", batch_size=32)
    assert mapped.dtypes == [*frame.dtypes, ("sum", "double"), ("twice", "array<float>")]
    assert mapped.collect() == [(*row, 3.0 * row.id, [2.0 * row.id, 4.0 * row.id]) for row in frame.collect()]
    again = bridge.map_batches(mapped, lambda batch: batch["sum"] > 2990, ["sum"], returns="large boolean")
    assert sorted(row.id for row in again.where("large").select("id").collect()) == [997, 998, 999]


def test_parquet_is_read_in_python_unless_most_columns_only_pass_through(spark, tmp_path):
    spark.sql(NUMBERS).write.parquet(str(tmp_path / "rows"))
    frame = spark.read.parquet(str(tmp_path / "rows"))

    def plan(spec):
        mapped = bridge.map_batches(frame, total, spec, returns="sum float")
        return mapped._jdf.queryExecution().executedPlan().toString()

    assert "FileScan" not in plan(["x"])
    assert ("FileScan" in plan(["id"])) == (spark.version >= "4.1")


def test_other_columns_keep_their_values_types_and_metadata(frame_of):
    frame = frame_of(
        "SELECT id, interval 14 months AS `a.b`, map(1, decimal(2.5)) AS `it's`, timestamp'0001-01-01 00:00:00Z' AS t, "
        "named_struct('d', date'2024-02-29', 'e', array(double('nan'))) AS s FROM range(3)"
    ).withMetadata("id", {"unit": "m"})
    mapped = bridge.map_batches(frame, lambda batch: {"next": batch["id"] + 1}, ["id"], returns="next long")
    assert mapped.dtypes[:-1] == frame.dtypes and mapped.schema["id"].metadata == {"unit": "m"}
    assert mapped.drop("next").toDF(*"abcde").selectExpr("string(struct(*))").collect() == (
        frame.toDF(*"abcde").selectExpr("string(struct(*))").collect()
    )


def test_the_function_gets_the_tensors_of_to_numpy(frame_of):
    frame = frame_of(
        "SELECT id, unhex(repeat(hex(id + 16), 12)) AS image, IF(id = 1, NULL, id) AS gap, sequence(0, id) AS tags, "
        "timestamp'2024-01-01 00:00:00Z' AS at, concat('é', id) AS text FROM range(0, 3, 1, 1)"
    )
    spec = {"image": Tensor(shape=(2, 2, 3)), "gap": Tensor(fill=-1), "tags": Tensor(pad=0, shape=(4,))}
    spec |= {"at": Tensor(), "text": Tensor()}
    expected = bridge.to_numpy(frame, spec)

    def described(batch):
        rows = len(batch["_valid"])
        return np.array([repr({key: (batch[key].dtype, batch[key][i]) for key in keys}) for i in range(rows)])

    keys = list(expected)
    mapped = bridge.map_batches(frame, described, spec, returns="seen string", batch_size=4)
    assert [row.seen for row in mapped.collect()] == described(expected | {"_valid": range(3)}).tolist()


def test_vectors_and_nulls_of_no_type_are_read_and_kept(spark):
    frame = spark.createDataFrame([(Vectors.dense(1, 2),), (Vectors.sparse(2, [1], [5]),)], ["x"])
    frame = frame.selectExpr("x", "NULL AS nothing")
    mapped = bridge.map_batches(frame, total, ["x"], returns="sum double")
    assert mapped.collect() == [(Vectors.dense(1, 2), None, 3.0), (Vectors.sparse(2, [1], [5]), None, 5.0)]


def test_a_variant_passes_through(spark):
    needs_spark_4(spark)
    frame = spark.sql("SELECT array(1, 2) AS x, parse_json('[1.50]') AS v")
    assert bridge.map_batches(frame, total, ["x"], returns="sum int").selectExpr("string(v)", "sum").first() == (
        "[1.5]",
        3,
    )


def test_results_may_be_tensors_bytes_times_text_and_nulls(spark):
    function = giving(
        grid=np.arange(8, dtype="float32").reshape(2, 2, 2),
        raw=np.arange(8, dtype="uint8").reshape(2, 2, 2),
        day=np.array(["2024-02-29", "NaT"], "datetime64[D]"),
        name=np.array(["a", "é"]),
        top=np.array([[4, 5], [6, 0]]),
        top_lengths=np.array([2, 1]),
        maybe=np.array([[0.5], [1e300]]),
        maybe_mask=np.array([True, False]),
    )
    returns = "grid array<array<float>>, raw binary, day date, name string, top array<int>, maybe float"
    mapped = bridge.map_batches(spark.range(0, 2, 1, 1), function, returns=returns, batch_size=2)
    assert mapped.drop("id").collect() == [
        ([[0, 1], [2, 3]], bytes([0, 1, 2, 3]), datetime.date(2024, 2, 29), "a", [4, 5], 0.5),
        ([[4, 5], [6, 7]], bytes([4, 5, 6, 7]), None, "é", [6], None),
    ]


@pytest.mark.jax
def test_a_model_is_set_up_and_compiled_once_in_each_process(spark):
    setup = in_a_notebook(
        """
        def setup():
            import jax, uuid
            traces = []
            return uuid.uuid4().hex, traces, jax.jit(lambda x: traces.append(x.shape) or x + 1)
        """,
        "setup",
    )

    def function(state, batch):
        name, traces, jitted = state
        following = jitted(batch["id"])
        return {"next": following, "who": np.full(64, f"{os.getpid()} {name} {len(traces)}")}

    frame = spark.range(0, 1000, 1, 12)
    mapped = bridge.map_batches(frame, function, returns="next int, who string", batch_size=64, setup=setup)
    rows = mapped.collect()
    assert [row.next for row in rows] == list(range(1, 1001))
    processes, _, traces = zip(*(who.split() for who in {row.who for row in rows}), strict=True)
    assert len(processes) == len(set(processes)) < 12 and set(traces) == {"1"}


def test_uneven_lists_come_in_few_widths(spark):
    frame = spark.sql("SELECT sequence(0, id) AS tags FROM range(0, 64, 1, 1)")

    def function(batch):
        return {"width": np.full(4, batch["tags"].shape[1]), "length": batch["tags_lengths"]}

    rows = bridge.map_batches(frame, function, returns="width int, length int", batch_size=4, pad=0).collect()
    assert [row.length for row in rows] == list(range(1, 65)) and {row.width for row in rows} == {4, 8, 16, 32, 64}


@pytest.mark.jax
def test_equinox_classes_of_a_notebook_keep_their_fields(spark):
    model = in_a_notebook(
        """
        import equinox as eqx, jax.numpy as jnp

        class Scale(eqx.Module):
            factor: jnp.ndarray
            power: int = eqx.field(static=True, default=2)

        class Net(eqx.Module):
            scale: Scale
            shift: jnp.ndarray

            def __init__(self, shift):
                self.scale = Scale(jnp.array(3.0))
                self.shift = jnp.array(shift)

        class Child(Net):
            def __call__(self, x):
                fresh = Child(0.5).shift + Scale(jnp.array(0.5)).factor
                return self.scale.factor * jnp.prod(jnp.stack([x] * self.scale.power), axis=0) + self.shift + fresh

        model = Child(10.0)
        """,
        "model",
    )

    def function(batch):
        import jax

        return jax.jit(lambda model, x: model(x))(model, batch["id"])

    assert [row.y for row in bridge.map_batches(spark.range(3), function, returns="y float").collect()] == [11, 14, 23]


def test_a_dataclass_of_a_notebook_keeps_its_fields(spark):
    function = in_a_notebook(
        """
        import dataclasses

        @dataclasses.dataclass
        class Weights:
            low: int = 3
            high: int = 40

        def function(batch):
            return batch["id"] + sum(dataclasses.astuple(Weights()))
        """,
        "function",
    )
    assert [row.y for row in bridge.map_batches(spark.range(2), function, returns="y long").collect()] == [43, 44]


def test_accumulators_and_broadcasts_work_in_every_task(spark):
    seen = spark.sparkContext.accumulator(0)
    shift = spark.sparkContext.broadcast(7)

    def function(batch):
        seen.add(int(batch["_valid"].sum()))
        return batch["id"] + shift.value

    rows = bridge.map_batches(spark.range(0, 100, 1, 6), function, returns="y long").collect()
    assert [row.y for row in rows] == list(range(7, 107)) and seen.value == 100


def test_a_stream_is_mapped(session, tmp_path):
    session.sql(NUMBERS).write.parquet(str(tmp_path / "rows"))
    stream = session.readStream.schema(session.sql(NUMBERS).schema).parquet(str(tmp_path / "rows"))
    mapped = bridge.map_batches(stream, total, ["x"], returns="sum double")
    writer = mapped.writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))
    writer.trigger(availableNow=True).start(str(tmp_path / "out")).awaitTermination()
    rows = session.read.parquet(str(tmp_path / "out")).collect()
    assert sorted((row.id, row.sum) for row in rows) == [(id, 3.0 * id) for id in range(1000)]
    with pytest.raises(ConversionError, match="has no end"):
        bridge.to_numpy(stream)


def test_no_rows_need_no_model(spark):
    mapped = bridge.map_batches(spark.range(5).where("id > 9"), print, returns="y int", setup=lambda: 1 / 0)
    assert mapped.collect() == [] and mapped.columns == ["id", "y"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"returns": "ID float"}, "there is a column 'ID' already"),
        ({"returns": "y flaot"}, "is not a list of columns"),
        ({"returns": "float"}, "Write it as 'score float"),
        ({"returns": "y map<int, int>"}, "which no array becomes"),
        ({"returns": "y float", "spec": ["di"]}, "Did you mean 'id'|Choose from: 'id'"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_runs(spark, options, message):
    with pytest.raises(ConversionError, match=message):
        bridge.map_batches(spark.range(1), print, **options)


@pytest.mark.parametrize(
    ("declared", "results", "message"),
    [
        ({"score": pa.int32()}, {"scores": np.zeros(2)}, "returned no 'score'. Did you mean 'scores'"),
        ({"y": pa.int32()}, {"y": np.zeros(3)}, r"in the shape \(3,\), for a batch of 2 rows"),
        ({"y": pa.float32()}, {"y": np.zeros((2, 3))}, "Declare an array<...> for each axis"),
        ({"y": pa.int32()}, {"y": np.array([1, 2.5])}, "'y' holds 2.5, which int32 can't hold, at row 1"),
    ],
)
def test_a_result_that_does_not_fit_its_column_is_refused(declared, results, message):
    with pytest.raises(ConversionError, match=message):
        result_batch(results, pa.schema(declared), 2, 2, RowLocation(0))


def test_a_refused_result_stops_the_job_and_names_its_partition(spark):
    mapped = bridge.map_batches(spark.range(0, 2, 1, 1), giving(y=np.array([1, 2**40])), returns="y int", batch_size=2)
    with pytest.raises(Exception, match=r"'y' holds 1099511627776, .* at row 1 of partition 0"):
        mapped.collect()


def test_calls_with_one_setup_key_share_their_state_in_a_worker(spark):
    def describe(state, batches, partition):
        for batch in batches:
            yield pa.RecordBatch.from_pydict({"state": [f"{os.getpid()} {state}"] * len(batch)})

    returns = T.StructType([T.StructField("state", T.StringType())])
    states = set()
    for _ in range(2):
        mapped = map_arrow_batches(spark.range(0, 8, 1, 8), [], [0], describe, returns, setup=uuid.uuid4, setup_key="a")
        states |= {tuple(row.r0.split()) for row in mapped.collect()}
    assert len(states) == len(dict(states))


@pytest.mark.jax
def test_the_gpu_that_spark_assigned_becomes_the_default_device(monkeypatch):
    gpus = [SimpleNamespace(platform="gpu", id=number) for number in range(3)]
    monkeypatch.setattr("jax.local_devices", lambda: gpus)
    monkeypatch.setattr("jax.default_device", contextlib.nullcontext)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with _on_gpu(["2"]) as device:
        assert device is gpus[2]
    with pytest.raises(RuntimeError, match="assigned GPU 3, and JAX sees only 3"):
        _on_gpu(["3"])
