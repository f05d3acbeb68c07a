"""What is particular to Spark, on classic Spark and on a Connect server."""

import contextlib
import datetime
import threading
import time

import numpy as np
import pyspark
import pytest
from pyspark.ml.linalg import DenseMatrix, MatrixUDT, SparseMatrix, Vectors, VectorUDT
from pyspark.sql import types as T
from reference import assert_same, expected_arrays
from support import needs_spark_4, routes, settings, wait_for

from tensorspan import bridge
from tensorspan.bridge import ConversionError, Tensor


def column(session, values, type):
    return session.createDataFrame([(value,) for value in values], T.StructType([T.StructField("x", type)]))


def test_sparse_and_dense_vectors_in_one_column(routed, tmp_path):
    frame = column(
        routed,
        [None, None, Vectors.dense(1, 0, 3), Vectors.sparse(3, [1], [5]), Vectors.sparse(3, [], [])],
        VectorUDT(),
    )
    expected = {"x": np.array([[np.nan] * 3] * 2 + [[1, 0, 3], [0, 5, 0], [0, 0, 0]])}
    assert_same(bridge.to_numpy(frame, pad=0), expected)
    assert_same(bridge.materialize(frame, tmp_path)[:], expected)
    assert_same({"x": np.concatenate([batch["x"] for batch in bridge.stream(frame, batch_size=1)])}, expected)
    joined = bridge.to_numpy(frame.selectExpr("x", "7 AS k"), {"j": Tensor(["k", "x"], dtype="float32")}, fill=-1)
    assert joined["j"][1:4].tolist() == [[7, -1, -1, -1], [7, 1, 0, 3], [7, 0, 5, 0]]


def test_a_vector_of_a_million_dimensions_stays_sparse(session):
    vectors = [Vectors.sparse(10**6, [i, 10**6 - 1], [i, 2]) for i in range(400)]
    frame = column(session, [*vectors, Vectors.dense(4, 0), None], VectorUDT())
    arrays = bridge.to_numpy(frame, {"x": Tensor(ragged=True, mask=True)})
    assert arrays["x_indices"][-4:].tolist() == [399, 999_999, 0, 1] and arrays["x"][-4:].tolist() == [399, 2, 4, 0]
    assert arrays["x_offsets"][-3:].tolist() == [800, 802, 802] and arrays["x_size"][-3:].tolist() == [10**6, 2, 0]
    assert [row.x for row in bridge.to_spark(session, arrays).collect()] == [*vectors, Vectors.dense(4, 0), None]
    with pytest.raises(ConversionError, match=r"(?s)sparse vector of 1,000,000 values at row 0.*ragged=True"):
        bridge.to_numpy(frame)
    with contextlib.closing(bridge.stream(frame, batch_size=2)) as batches:
        np.testing.assert_array_equal(next(batches)["x"], [vector.toArray() for vector in vectors[:2]])


def test_matrices_in_every_storage_order(routed):
    matrices = [
        DenseMatrix(2, 3, range(6)),
        DenseMatrix(2, 3, range(6), True),
        SparseMatrix(2, 3, [0, 1, 1, 3], [1, 0, 1], [7, 8, 9]),
        SparseMatrix(2, 3, [0, 2, 3], [0, 2, 1], [7, 8, 9], True),
    ]
    expected = np.array([matrix.toArray() for matrix in matrices] + [np.full((2, 3), np.nan)])
    assert_same(bridge.to_numpy(column(routed, [*matrices, None], MatrixUDT())), {"x": expected})


def test_vectors_inside_a_list(spark):
    frame = column(spark, [[Vectors.sparse(2, [1], [3])], []], T.ArrayType(VectorUDT()))
    assert bridge.to_numpy(frame, pad=-1)["x"].tolist() == [[[0, 3]], [[-1, -1]]]


def test_names_stay_names(routed, tmp_path):
    names = ["a.b", "two words", "back`tick", "prix été", "A.B", "c1", "*", "x'); DROP"]
    frame = routed.createDataFrame([tuple(range(len(names)))], names)
    expected = {name: np.array([index]) for index, name in enumerate(names)}
    assert_same(bridge.to_numpy(frame, names[::-1]), expected)
    assert_same(bridge.materialize(frame, tmp_path)[:], expected)
    nested = routed.sql("SELECT named_struct('p.q', 1, 'k', 2, 'K', 3, 'v', INTERVAL '1' YEAR) AS s")
    assert_same(bridge.to_numpy(nested, ["s.p.q"]), {"s.p.q": np.int32([1])})
    assert_same(
        bridge.to_numpy(routed.sql("SELECT named_struct('k', 2, 'K', 3) AS s"), ["s.K"]), {"s.K": np.int32([3])}
    )


def test_two_columns_of_one_name_after_a_join(session):
    joined = session.range(1).selectExpr("id", "5 AS left").crossJoin(session.range(1))
    with pytest.raises(ConversionError, match=r"(?s)2 columns are called 'id'.*Rename"):
        bridge.to_numpy(joined)
    assert bridge.to_numpy(joined, ["left"])["left"].tolist() == [5]


def test_a_type_without_a_tensor_form_is_refused_before_any_job(session):
    needs_spark_4(session)
    frame = session.range(1).selectExpr("array(make_interval(1, 2)) AS x", "id")
    with pytest.raises(ConversionError, match=r"(?s)column 'x'.*no tensor form.*cast it to string"):
        bridge.stream(frame.where("raise_error('a job ran') IS NULL"), batch_size=1)
    assert len(bridge.to_numpy(frame.selectExpr("CAST(x AS STRING) AS x"))["x"]) == 1


def test_year_month_intervals_arrive_as_months(routed, tmp_path):
    frame = routed.range(2).selectExpr(
        "IF(id = 0, INTERVAL '-1-2' YEAR TO MONTH, NULL) AS x",
        "array(INTERVAL '178956970' YEAR, NULL) AS years",
        "IF(id = 0, NULL, named_struct('k', INTERVAL '3' MONTH, 'K', 7)) AS s",
        "map(INTERVAL '1' YEAR, INTERVAL '1' DAY) AS m",
    )
    expected = {
        "x": np.array([-14, "NaT"], "m8[M]"),
        "years": np.array([[178956970 * 12, "NaT"]] * 2, "m8[M]"),
        "s.k": np.array(["NaT", 3], "m8[M]"),
        "s.K": np.int32([0, 7]),
        "m.keys": np.array([[12]] * 2, "m8[M]"),
        "m.values": np.array([[86_400_000_000]] * 2, "m8[us]"),
    }
    assert_same(bridge.to_numpy(frame, fill=0), expected)
    assert_same(bridge.materialize(frame, tmp_path, fill=0)[:], expected)
    assert bridge.to_numpy(frame, {"x": Tensor(dtype="int16", fill=-1)})["x"].tolist() == [-14, -1]
    assert bridge.to_numpy(frame, ["x"], fill=np.timedelta64(1, "Y"))["x"][1] == np.timedelta64(12, "M")
    months = {name: expected[name] for name in ("x", "years")}
    assert_same(bridge.to_numpy(bridge.to_spark(routed, months)), months)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (Tensor("months", dtype="timedelta64[s]"), "a year-month interval, and can't become timedelta64"),
        (Tensor("days", dtype="timedelta64[M]"), r"can't become timedelta64\[M\]"),
        (Tensor("months", fill=datetime.timedelta(days=30)), "doesn't fit"),
        (Tensor(["months", "days"]), "no dtype in common"),
    ],
)
def test_months_never_mix_with_seconds(spark, tensor, message):
    frame = spark.sql("SELECT INTERVAL '1' MONTH AS months, INTERVAL '30' DAY AS days")
    with pytest.raises(ConversionError, match=message):
        bridge.to_numpy(frame, {"x": tensor})


def test_a_variant_arrives_as_its_json_text(routed, tmp_path):
    needs_spark_4(routed)
    texts = ['{"a":[1,2.5,null],"é":true}', '"word"', "null", "12345678901234567890.5", None]
    frame = routed.createDataFrame([(text,) for text in texts], "j string").selectExpr(
        "parse_json(j) AS v", "array(named_struct('v', parse_json(j))) AS l", "map(1, parse_json(j)) AS m"
    )
    spec = {name: Tensor(dtype="str", fill="missing") for name in ("v", "l.v", "m.values")}
    for arrays in (bridge.to_numpy(frame, spec), bridge.materialize(frame, tmp_path, spec)[:]):
        for name in spec:
            assert arrays[name].reshape(-1).tolist() == [*texts[:-1], "missing"]


def test_a_time_of_day_arrives_as_the_time_since_midnight(routed, tmp_path):
    if not hasattr(T, "TimeType"):
        pytest.skip("this Spark has no TIME type")
    with settings(routed, spark_sql_timeType_enabled="true"):
        frame = routed.sql("SELECT t, array(t) AS l FROM VALUES (TIME'23:59:58.000001'), (NULL) AS v(t)")
        times = np.array([86_398_000_001_000, "NaT"], "m8[ns]")
        assert_same(bridge.to_numpy(frame), {"t": times, "l": times[:, None]})
        assert_same(bridge.materialize(frame, tmp_path)[:], {"t": times, "l": times[:, None]})


def test_columns_that_the_spec_does_not_name_are_never_computed(session):
    frame = session.range(3).selectExpr("id", "map(id, int(raise_error('it was read'))) AS m")
    assert bridge.to_numpy(frame, ["id"])["id"].tolist() == [0, 1, 2]


def test_timestamps_ignore_the_sessions_zone_and_its_clock_changes(routed):
    instants = np.datetime64("2021-11-07T04:30", "us") + np.arange(4) * np.timedelta64(1, "h")  # 01:30 comes twice
    with settings(routed, spark_sql_session_timeZone="America/New_York"):
        frame = routed.range(4).selectExpr(
            f"timestamp_micros({instants[0].astype(int)} + id * 3600000000) AS t",
            "TIMESTAMP_NTZ'2021-03-14 02:30:00' AS skipped",
            "DATE'0001-01-01' AS first",
        )
        arrays = bridge.to_numpy(frame)
        assert_same(bridge.to_numpy(bridge.to_spark(routed, arrays)), arrays)
    assert_same(
        arrays,
        {
            "t": instants,
            "skipped": np.full(4, "2021-03-14T02:30", "M8[us]"),
            "first": np.full(4, "0001-01-01", "M8[D]"),
        },
    )


def test_the_sessions_sql_settings_reach_the_executors(spark, tmp_path):
    (tmp_path / "days.csv").write_text("2020-01-02 and more\n")
    with settings(spark, spark_sql_legacy_timeParserPolicy="LEGACY"):
        frame = spark.read.csv(str(tmp_path), "day DATE", dateFormat="yyyy-MM-dd")
        assert bridge.to_numpy(frame)["day"].tolist() == [frame.first().day] == [datetime.date(2020, 1, 2)]


def test_many_columns_of_one_type_keep_their_values_and_nulls(routed, tmp_path):
    cells = [
        f"IF(id = {i}, NULL, {kind}(id * {i}) + {kind}({2**53 if kind == 'bigint' else 'double(0.5)'})) AS {kind}{i}"
        for i in range(5)
        for kind in ("bigint", "float")
    ]
    frame = routed.range(0, 12, 1, 2).selectExpr(*cells, "float('nan') AS nan")
    expected = expected_arrays(frame.schema, frame.collect(), fill=-1)
    assert_same(bridge.materialize(frame, tmp_path, fill=-1)[:], expected)
    assert_same(bridge.to_numpy(frame, fill=-1), expected)


def test_large_variable_types(routed):
    with settings(routed, spark_sql_execution_arrow_useLargeVarTypes="true"):
        assert bridge.to_numpy(routed.sql("SELECT array('ab') AS x"))["x"].tolist() == [[[97, 98]]]


def test_no_rows_no_partitions_and_empty_partitions(routed, tmp_path):
    frame = routed.range(0, 9, 1, 6).selectExpr("id", "array(id) AS l", "'a' AS s")
    nothing = {
        "id": np.zeros(0, int),
        "l": np.zeros((0, 0), int),
        "s": np.zeros((0, 0), np.uint8),
        "s_lengths": np.zeros(0, int),
    }
    for index, empty in enumerate([frame.where("false"), frame.where("id % 20 = 19")]):
        assert_same(bridge.to_numpy(empty), nothing)
        assert_same(bridge.materialize(empty, tmp_path / str(index))[:], nothing)
        assert list(bridge.stream(empty, batch_size=2, last="pad")) == []
    assert [batch["l"].tolist() for batch in bridge.stream(frame.where("id % 4 = 0"), batch_size=2)] == [
        [[0], [4]],
        [[8]],
    ]


def test_rows_keep_their_order_over_many_partitions_and_after_a_sort(routed):
    batches = list(bridge.stream(routed.range(0, 1000, 1, 90), batch_size=64))
    assert [len(batch["id"]) for batch in batches] == [64] * 15 + [40]
    np.testing.assert_array_equal(np.concatenate([batch["id"] for batch in batches]), np.arange(1000))
    np.testing.assert_array_equal(
        bridge.to_numpy(routed.range(999).orderBy("id", ascending=False))["id"], np.arange(999)[::-1]
    )


def test_the_public_route_gives_the_same(session, monkeypatch):
    frame = session.range(0, 50, 1, 3).selectExpr("id", "sequence(0, id % 3) AS l")
    expected = bridge.to_numpy(frame, pad=0)
    monkeypatch.setattr(pyspark, "__version__", "9.0.0")
    assert_same(bridge.to_numpy(frame, pad=0), expected)


def test_a_task_that_fails_midway_is_an_error_and_not_a_short_result(routed):
    frame = routed.range(0, 40_000, 1, 2).selectExpr("IF(id = 35000, raise_error('broken row'), id) AS x")
    for convert in (bridge.to_numpy, lambda frame: list(bridge.stream(frame, batch_size=100))):
        with pytest.raises(Exception, match="broken row"):
            convert(frame)


def megabytes(session, partitions, where="true"):
    return (
        session.range(0, 100_000, 1, partitions).where(where).selectExpr("id", "CAST(repeat('x', 1000) AS BINARY) AS b")
    )


def test_a_partition_past_max_result_size_is_an_error_with_the_fix(session):
    fix = r"(?s)spark.driver.maxResultSize.*repartition.*materialize"
    with routes(session, "arrow"), pytest.raises(ConversionError, match=fix):
        bridge.to_numpy(megabytes(session, 1))


def test_classic_spark_delivers_more_than_max_result_size(spark):
    # The empty partitions make the jobs wide, and the first wide job that meets rows is too large.
    frame = spark.range(0, 1, 1, 150).where("id % 5 = 4").selectExpr("id", "X'' AS b").union(megabytes(spark, 5))
    with routes(spark, "arrow"):
        np.testing.assert_array_equal(bridge.to_numpy(frame)["id"], np.arange(100_000))


def test_stream_starts_early_and_cancels_its_jobs_when_dropped(routed):
    # Only the first partition ever ends.
    frame = routed.range(4, numPartitions=1).union(routed.range(0, 10**14, 1, 4).where("xxhash64(id) = 1"))
    earlier_threads = set(threading.enumerate())
    batches = bridge.stream(frame, batch_size=2)
    assert next(batches)["id"].tolist() == [0, 1]
    time.sleep(0.5)
    del batches
    assert not [thread for thread in set(threading.enumerate()) - earlier_threads if "tensorspan" in thread.name]
    counted = []
    threading.Thread(target=lambda: counted.append(routed.range(0, 9, 1, 2).count()), daemon=True).start()
    wait_for(lambda: counted == [9], "the cores that the cancelled jobs held", 60)


def test_to_spark_gives_natural_columns(session):
    images = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    arrays = {
        "image": images,
        "cube": np.arange(8, dtype=np.float32).reshape(2, 2, 2),
        "history": np.int32([[1, 2], [3, 0]]),
        "history_lengths": np.array([2, 1]),
        "tags": np.int16([5, 6, 7]),
        "tags_offsets": np.array([0, 0, 3]),
        "age": np.array([-1, 40]),
        "age_mask": np.array([False, True]),
        "name": np.array(["a\0b", "é"]),
        "big": np.uint64([2**64 - 1, 0]),
        "f": np.array([np.nan, 1]),
    }
    frame = bridge.to_spark(session, arrays)
    first, second = frame.collect()
    assert frame.columns == ["image", "cube", "history", "tags", "age", "name", "big", "f"]
    assert tuple(second) == (images[1].tobytes(), [[4, 5], [6, 7]], [3], [5, 6, 7], 40, "é", 0, 1)
    assert (first.tags, first.age, first.name, first.big) == ([], None, "a\0b", 2**64 - 1) and np.isnan(first.f)
    assert_same(bridge.to_numpy(frame, ["image", "cube"]), {name: arrays[name] for name in ("image", "cube")})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.zeros(2), "b": np.zeros(3)}, "one number of rows"),
        ({"a": np.zeros((2, 2)), "a_lengths": np.array([1, 3])}, "hold 3 at row 1"),
        ({"a": np.zeros(2), "a_offsets": np.array([0, 3])}, "must rise from 0 to 2"),
        ({"a": np.array([0, 1], "datetime64[ns]")}, "at row 1"),
        ({"a": np.zeros(2, complex)}, "complex128"),
    ],
)
def test_to_spark_refuses_what_it_would_change(spark, arrays, message):
    with pytest.raises(ConversionError, match=message):
        bridge.to_spark(spark, arrays)
