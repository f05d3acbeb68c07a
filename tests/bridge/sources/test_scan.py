"""The plans that a scan takes, and how it runs."""

import datetime
import decimal
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors
from reference import assert_same
from scanning import check, every_writer, write
from support import routes

from tensorspan import bridge
from tensorspan.bridge import ConversionError
from tensorspan.bridge._sources.parquet import files

# Each column's values, and SQL for constants of its type.
COLUMNS = {
    "i": (pa.array([-128, -1, 0, 5, 127], pa.int8()), ["-1", "5", "300", "-128"]),
    "n": (pa.array([-(2**63), -1, 5, 2**53 + 1, 2**63 - 1]), ["5", "9007199254740992", "9007199254740993", "i"]),
    "s": (pa.array(["", "a", "ab", "z", "é"]), ["''", "'a'", "'b'", "'é'", "'zz'"]),
    "b": (pa.array([b"", b"\0", b"\x7f", b"\x80", b"\xff\0"]), ["X''", "X'7f'", "X'80'"]),
    "d": (pa.array([decimal.Decimal(n) / 100 for n in (-150, 0, 1, 150, 999)], pa.decimal128(3, 2)), ["1.50", "0.01"]),
    "day": (pa.array([-1, 0, 1, 365, 20_000], pa.date32()), ["DATE'1970-01-01'", "DATE'1971-01-01'"]),
    "t": (
        pa.array([-1, 0, 1, 10**6, 10**15], pa.timestamp("us", "UTC")),
        ["timestamp_micros(1)", "timestamp_seconds(1)"],
    ),
    "r.x": (pa.array([1, 2, 3, 4, 5]), ["2", "4", "n"]),
}
ROWS = 60


@st.composite
def comparisons(draw):
    name = draw(st.sampled_from(list(COLUMNS)))
    constants = st.sampled_from(COLUMNS[name][1])
    operator = draw(st.sampled_from(["=", "!=", "<", "<=", ">", ">=", "<=>"]))
    listed = draw(st.lists(constants.filter(lambda sql: sql not in COLUMNS), min_size=2, max_size=3))
    listed += draw(st.sampled_from([[], [], ["NULL"]]))
    forms = [
        f"{name} {operator} {draw(constants)}",
        f"{draw(constants)} {operator} {name}",
        f"{name} IN ({', '.join(listed)})",
    ]
    return draw(st.sampled_from([*forms, f"{name} IS NULL"]))


OTHER_CONDITIONS = ["flag", "s LIKE 'a%'", "s LIKE '%b'", "contains(s, 'é')", "startswith(s, '')", "r IS NULL"]
LONG_LIST = f"n IN ({', '.join(map(str, range(-1, 20)))})"
CONDITIONS = st.recursive(
    st.one_of(comparisons(), comparisons(), comparisons(), st.sampled_from([*OTHER_CONDITIONS, LONG_LIST])),
    lambda inner: st.one_of(
        inner.map("NOT ({})".format), st.builds("({}) {} ({})".format, inner, st.sampled_from(["AND", "OR"]), inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def filterable(spark, tmp_path_factory):
    """Every three rows are a row group with narrow statistics."""
    rng = np.random.default_rng(0)
    columns = {"id": np.arange(ROWS), "flag": pa.array(rng.random(ROWS) < 0.5, mask=rng.random(ROWS) < 0.2)}
    for name, (values, _) in COLUMNS.items():
        picks = np.minimum(np.repeat(rng.integers(5, size=ROWS // 3), 3) + rng.integers(2, size=ROWS), 4)
        columns[name] = values.take(pa.array(picks, mask=rng.random(ROWS) < 0.2))
    columns["r"] = pa.StructArray.from_arrays([columns.pop("r.x")], ["x"], mask=pa.array(rng.random(ROWS) < 0.2))
    return spark.read.parquet(write(spark, "pyarrow", pa.table(columns), tmp_path_factory.mktemp("filters") / "f", 3))


@settings(max_examples=75)
@given(CONDITIONS)
def test_filters_keep_the_rows_that_spark_keeps(filterable, condition):
    frame = filterable.where(condition).select("id")
    expected = [row.id for row in frame.collect()]
    with routes(frame.sparkSession, "scan" if expected else "scan,bulk"):  # Spark may see that no row passes
        assert bridge.to_numpy(frame)["id"].tolist() == expected


@every_writer
def test_struct_fields_and_renamed_columns(spark, tmp_path, writer):
    inner = [{"a": 1, "deep": {"b": "x", "c": [1.5]}}, {"a": None, "deep": None}, None]
    table = pa.table({"s": inner, "s.a": [7, 8, 9], "k": [1, 2, 3]})
    frame = spark.read.parquet(write(spark, writer, table, tmp_path / "f"))
    check(frame.selectExpr("s.deep.c AS list", "`s.a` AS dotted", "s.a", "k", "k AS again"))
    assert len(check(frame.where("s.deep.b = 'x' OR k = 3").select("s.deep"))) == 2
    with routes(spark, "scan"):
        assert bridge.to_numpy(frame, ["s.deep.c"], pad=0)["s.deep.c"].tolist() == [[1.5], [0], [0]]


def test_vectors(spark, tmp_path):
    spark.createDataFrame([(Vectors.dense(1, 2),), (Vectors.sparse(2, [1], [3]),)], ["v"]).write.parquet(
        str(tmp_path / "f")
    )
    frame = spark.read.parquet(str(tmp_path / "f"))
    with routes(spark, "scan"):
        assert bridge.to_numpy(frame)["v"].tolist() == [list(row.v.toArray()) for row in frame.collect()]


def test_a_partitioned_and_bucketed_table(spark, tmp_path):
    rows = spark.range(40).selectExpr("id", "date_add(DATE'2020-01-01', int(id % 3)) AS day", "float(id % 2 / 10) AS f")
    rows.write.partitionBy("day", "f").bucketBy(2, "id").saveAsTable("events", path=str(tmp_path / "t"))
    try:
        check(spark.table("events"))
        assert len(check(spark.table("events").where("id = 7"))) == 1
        frame = spark.sql("SELECT id, day FROM events WHERE dayofmonth(day) = 2 AND id > 20")
        assert {row.day for row in check(frame)} == {datetime.date(2020, 1, 2)}
        with routes(spark, "scan"):
            assert_same(bridge.materialize(frame, tmp_path / "d")[:], bridge.to_numpy(frame))
            assert len(bridge.materialize(frame.where("year(day) = 1999"), tmp_path / "none")) == 0
        check(spark.sql("SELECT * FROM events WHERE day = (SELECT max(day) FROM events)"), "bulk")
    finally:
        spark.sql("DROP TABLE events")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda frame: frame.selectExpr("id + 1 AS id"), "computes Add"),
        (lambda frame: frame.where("id % 2 = 0"), "computes Remainder"),
        (lambda frame: frame.limit(3), "CollectLimitExec"),
        (lambda frame: frame.sample(0.5, 1), "SampleExec"),
        (lambda frame: frame.union(frame), "UnionExec"),
        (lambda frame: frame.orderBy("id", ascending=False), "AdaptiveSparkPlanExec"),
    ],
)
def test_other_plans_say_what_they_compute(filterable, change, reason):
    check(change(filterable.select("id")), "bulk", reason)


def test_row_groups_that_a_filter_rules_out_are_not_read(spark, tmp_path, monkeypatch):
    read = []
    original = files._read_group
    monkeypatch.setattr(files, "_read_group", lambda file, n, indices: read.append(n) or original(file, n, indices))
    table = pa.table({"id": range(100), "s": [f"{n:03}" for n in range(100)]})
    frame = spark.read.parquet(write(spark, "pyarrow", table, tmp_path / "f", group_rows=10))
    assert len(check(frame.where("id BETWEEN 19 AND 29 OR s IN ('055', '099')"))) == 13
    assert read == [1, 2, 5, 9]


def test_a_long_text_that_a_dictionary_hides_comes_in_small_batches(spark, tmp_path):
    from tensorspan.bridge._sources.opening import open_source

    texts = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 10_000])
    pq.write_table(pa.table({"s": texts}), tmp_path / "f", store_schema=False)
    sizes = [batch.nbytes for batch in open_source(spark.read.parquet(str(tmp_path / "f")), None).read([(0,)])]
    assert sum(sizes) > 2e8 and max(sizes) < 2e7


@pytest.fixture
def late_old_date(spark, tmp_path):
    """Only the last of many row groups has a date that Spark moves."""
    days = pa.array([*range(9_999), -200_000], pa.date32())
    path = write(spark, "pyarrow", pa.table({"id": range(10_000), "day": days}), tmp_path / "f", group_rows=999)
    return spark.read.option("datetimeRebaseMode", "LEGACY").parquet(path).where("id != 5")


def test_the_next_route_goes_on_where_a_scan_stops(spark, late_old_date, tmp_path):
    with routes(spark, "scan"):
        batches = bridge.stream(late_old_date, batch_size=100)
        assert next(batches)["id"][-1] == 100
        with pytest.raises(ConversionError, match="another calendar"):
            list(batches)
    rows = late_old_date.collect()
    expected = {"id": np.array([row.id for row in rows]), "day": np.array([row.day for row in rows], "M8[D]")}
    assert_same(bridge.to_numpy(late_old_date), expected)
    dataset = bridge.materialize(late_old_date, tmp_path / "d")
    assert_same(dataset[:], expected)
    assert len(list((tmp_path / "d").rglob("*.arrow"))) == len(dataset.files)


def test_a_stream_that_is_dropped_leaves_no_thread(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"x": np.zeros(30_000_000)}), tmp_path / "f", group_rows=10_000_000)
    batches = bridge.stream(spark.read.parquet(path), batch_size=10)
    next(batches)
    batches.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tensorspan")]
