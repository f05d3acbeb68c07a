"""Where pyarrow and Spark read Parquet differently, a scan ends in Spark's value or in another route."""

import base64
import datetime
import decimal
import shutil

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest
from reference import assert_same, expected_arrays
from scanning import check, check_refused_by_spark, every_writer, write
from support import needs_spark_4, routes, settings, wait_for

from tensorspan import bridge
from tensorspan.bridge import ConversionError

UTC = datetime.timezone.utc
MICROSECONDS = pa.timestamp("us", "UTC")


def check_taken_over(frame, reason):
    """The scan starts, meets a value that it is not sure of, and the next route finishes."""
    assert bridge.explain(frame).route == "scan"
    with routes(frame.sparkSession, "scan"), pytest.raises(ConversionError, match=reason):
        bridge.to_numpy(frame, fill=0, pad=0)
    assert_same(bridge.to_numpy(frame, fill=0, pad=0), expected_arrays(frame.schema, frame.collect()))


@every_writer
def test_times_far_in_the_future(spark, tmp_path, writer):
    times = [
        datetime.datetime(9999, 12, 30, 1, 2, 3, 4, UTC),
        datetime.datetime(1969, 12, 31, 23, 59, 59, 1, UTC),
        None,
    ]
    path = write(spark, writer, pa.table({"t": pa.array(times, MICROSECONDS)}), tmp_path / "f")
    assert check(spark.read.parquet(path))[0].t.year == 9999


def test_int96_from_arrow_whose_time_of_day_may_be_negative(spark, tmp_path):
    table = pa.table({"t": pa.array([1_600_000_000_123_456_789, -1, None], pa.timestamp("ns"))})
    pq.write_table(table, tmp_path / "f", use_deprecated_int96_timestamps=True)
    check(spark.read.parquet(str(tmp_path / "f")), "bulk", "INT96 timestamps from 'parquet-cpp")


def test_the_conversion_of_int96(spark, tmp_path):
    path = write(spark, "spark", pa.table({"t": pa.array([0, None], MICROSECONDS)}), tmp_path / "f")
    with settings(spark, spark_sql_parquet_int96TimestampConversion="true", spark_sql_session_timeZone="Asia/Tokyo"):
        check(spark.read.parquet(path), "bulk", "int96TimestampConversion")


def test_int96_outside_the_years_1_to_9999(spark, tmp_path):
    micros = -(10**18)
    with settings(spark, spark_sql_parquet_int96RebaseModeInWrite="CORRECTED"):
        spark.sql(f"SELECT timestamp_micros({micros}) AS t").write.parquet(str(tmp_path / "f"))
    assert bridge.to_numpy(spark.read.parquet(str(tmp_path / "f")))["t"].view("i8").tolist() == [micros]


OLD = {"day": datetime.date(1200, 3, 1), "time": datetime.datetime(1200, 3, 1, 12, tzinfo=UTC)}
NEW = {"day": datetime.date(1582, 10, 16), "time": datetime.datetime(1900, 1, 2, tzinfo=UTC)}


@pytest.mark.parametrize("stored_as", ["INT96", "TIMESTAMP_MICROS", "TIMESTAMP_MILLIS"])
def test_old_dates_in_sparks_legacy_files(spark, tmp_path, stored_as):
    with settings(
        spark,
        spark_sql_parquet_datetimeRebaseModeInWrite="LEGACY",
        spark_sql_parquet_int96RebaseModeInWrite="LEGACY",
        spark_sql_parquet_outputTimestampType=stored_as,
    ):
        old = write(spark, "spark", pa.Table.from_pylist([OLD | {"days": [OLD["day"]]}]), tmp_path / "old")
        new = write(spark, "spark", pa.Table.from_pylist([NEW]), tmp_path / "new")
    assert pq.read_table(old, columns=["day"])["day"][0].as_py() != OLD["day"]
    check_taken_over(spark.read.parquet(old).select("time"), "another calendar")
    if stored_as == "INT96":  # Dates are stored in the same way under all three.
        for name in ("day", "days"):
            check_taken_over(spark.read.parquet(old).select(name), "another calendar")
        check_taken_over(spark.read.parquet(old).where("day = DATE'1200-03-01'"), "another calendar")
    check(spark.read.parquet(new))


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb"])
def test_old_dates_from_other_writers_follow_the_rebase_mode(spark, tmp_path, writer):
    path = write(spark, writer, pa.Table.from_pylist([NEW, OLD]), tmp_path / "f")

    def read(mode):
        return spark.read.option("datetimeRebaseMode", mode).parquet(path)

    assert check(read("CORRECTED"))[1].day == OLD["day"]
    check_taken_over(read("LEGACY"), "another calendar")
    check_refused_by_spark(read("EXCEPTION"), "READ_ANCIENT_DATETIME")


def test_floats_are_compared_only_by_spark(spark, tmp_path):
    table = pa.table({"x": [float("nan"), -0.0, 0.0, 1.0, None], "id": range(5)})
    frame = spark.read.parquet(write(spark, "pyarrow", table, tmp_path / "f"))
    for condition in ("x > 1", "x = double('nan')", "x = 0", "x NOT IN (1, 2)"):
        check(frame.where(condition), "bulk", "compares values of the type double")
    assert len(check(frame.where("x IS NOT NULL"))) == 4
    assert np.signbit(bridge.to_numpy(frame)["x"][1:3]).tolist() == [True, False]


def test_not_in_drops_nulls(spark, tmp_path):
    frame = spark.read.parquet(write(spark, "pyarrow", pa.table({"x": [1, None, 3]}), tmp_path / "f"))
    assert [row.x for row in check(frame.where("x NOT IN (1, 2)"))] == [3]
    assert [row.x for row in check(frame.where("(x IN (1, NULL)) IS NULL"))] == [None, 3]


def test_filters_whose_constants_spark_changes_before_it_skips_row_groups(spark, tmp_path):
    table = pa.table({"t": pa.array([0], pa.timestamp("ms", "UTC")), "s": ["a"]})
    frame = spark.read.parquet(write(spark, "pyarrow", table, tmp_path / "f"))
    check(frame.where("t != timestamp_micros(1)"), "bulk", "in milliseconds")
    check(frame.where("s < CAST(X'ff' AS STRING)"), "bulk", "not UTF-8")
    assert len(check(frame.where("t IS NOT NULL"))) == 1


def test_a_column_in_another_letter_case(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"UserId": [7], "S": [{"Inner": 8}], "É": [9]}), tmp_path / "f")
    assert check(spark.read.schema("userid long").parquet(path))[0].userid == 7
    assert check(spark.read.schema("S struct<inner: long>").parquet(path))[0].S.inner == 8
    assert check(spark.read.schema("`é` long").parquet(path), "bulk", "spells")[0][0] == 9
    with settings(spark, spark_sql_caseSensitive="true"):
        assert check(spark.read.schema("userid long").parquet(path))[0].userid is None


def test_two_columns_that_differ_only_in_case(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"a": [1], "A": [2]}), tmp_path / "f")
    check_refused_by_spark(spark.read.schema("a long").parquet(path), "(?i)duplicate")
    with settings(spark, spark_sql_caseSensitive="true"):
        assert check(spark.read.schema("A long").parquet(path))[0].A == 2


@every_writer
def test_field_ids(spark, tmp_path, writer):
    from pyspark.sql import types as T

    def schema(**ids):
        return T.StructType(
            [T.StructField(name, T.LongType(), True, {"parquet.field.id": n}) for name, n in ids.items()]
        )

    path = str(tmp_path / "f")
    if writer == "spark":
        spark.createDataFrame([(10, 20)], schema(a=1, b=2)).write.parquet(path)
    elif writer == "pyarrow":
        fields = [pa.field(name, pa.int64(), metadata={"PARQUET:field_id": n}) for name, n in (("a", "1"), ("b", "2"))]
        pq.write_table(pa.table([[10], [20]], schema=pa.schema(fields)), path)
    else:
        duckdb.sql("SELECT 10::BIGINT AS a, 20::BIGINT AS b").write_parquet(path, field_ids={"a": 1, "b": 2})
    assert check(spark.read.schema(schema(a=2)).parquet(path))[0].a == 10
    with settings(spark, spark_sql_parquet_fieldId_read_enabled="true"):
        assert check(spark.read.schema(schema(a=2)).parquet(path))[0].a == 20
        assert tuple(check(spark.read.schema(schema(b=1, a=3)).parquet(path))[0]) == (10, None)
        without_ids = write(spark, "pyarrow", pa.table({"a": [1]}), tmp_path / "g")
        assert check(spark.read.parquet(without_ids))[0].a == 1
        check_refused_by_spark(spark.read.schema(schema(a=1)).parquet(without_ids), "field Ids")


def test_columns_and_fields_that_a_file_lacks(spark, tmp_path):
    paths = [
        write(spark, "pyarrow", pa.table({"a": [1], "s": [{"x": 1}]}), tmp_path / "1"),
        write(spark, "pyarrow", pa.table({"l": [["b"]], "a": [2], "s": [{"x": 2, "y": 3}]}), tmp_path / "2"),
    ]
    frame = spark.read.option("mergeSchema", True).parquet(*paths)
    assert sorted(map(tuple, check(frame.select("a", "l")))) == [(1, None), (2, ["b"])]
    assert len(check(frame.select("l"))) == 2
    assert sorted((row.s.x, row.s.y) for row in check(frame)) == [(1, None), (2, 3)]
    check(frame.select("s.y"), "bulk", "lacks all the fields of 's'")


def test_a_default_for_a_column_that_a_file_lacks(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"a": [1]}), tmp_path / "t" / "f")
    spark.sql(f"CREATE TABLE with_default (a long) USING parquet LOCATION '{path}'")
    try:
        spark.sql("ALTER TABLE with_default ADD COLUMN b long DEFAULT 42")
        assert check(spark.table("with_default"), "bulk", "has a default")[0].b == 42
    finally:
        spark.sql("DROP TABLE with_default")


@every_writer
def test_a_narrower_type_in_the_file(spark, tmp_path, writer):
    table = pa.table({"i": pa.array([-1], pa.int32()), "d": pa.array([decimal.Decimal("1.5")], pa.decimal128(5, 1))})
    path = write(spark, writer, table, tmp_path / "f")
    for schema in ("i long", "d decimal(12, 3)"):
        frame = spark.read.schema(schema).parquet(path)
        if spark.version < "4":
            check_refused_by_spark(frame, "cannot be converted")
        else:
            check(frame, "bulk", "and Spark wants")
    check_refused_by_spark(spark.read.schema("i string").parquet(path), "cannot be converted|TYPE_MISMATCH")


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb"])
def test_unsigned_integers_and_nanoseconds(spark, tmp_path, writer):
    columns = {f"u{bits}": pa.array([2**bits - 1], f"uint{bits}") for bits in (8, 16, 32, 64)}
    frame = spark.read.parquet(write(spark, writer, pa.table(columns), tmp_path / "unsigned"))
    for bits in (8, 16, 32, 64):
        assert check(frame.select(f"u{bits}"), "bulk", "isSigned=false")[0][0] == 2**bits - 1
    path = write(spark, writer, pa.table({"t": pa.array([1001], pa.timestamp("ns"))}), tmp_path / "nanoseconds")
    with settings(spark, spark_sql_legacy_parquet_nanosAsLong="true"):
        assert check(spark.read.parquet(path), "bulk", "nanoseconds")[0].t == 1001


def test_binary_as_string_and_text_that_is_not_utf8(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"b": [b"\xff\xfe", b"ok"]}), tmp_path / "f")
    frame = spark.read.schema("b string").parquet(path)
    with routes(spark, "scan"):
        assert bridge.to_numpy(frame)["b"].tolist() == [[255, 254], [111, 107]]
        assert bridge.to_numpy(frame.where("b > 'p'"))["b"].tolist() == [[255, 254]]
        assert frame.where("b > 'p'").count() == 1
        frame.selectExpr("array(b) AS l").write.parquet(str(tmp_path / "lists"))
        assert bridge.to_numpy(spark.read.parquet(str(tmp_path / "lists")))["l"].tolist() == [
            [[255, 254]],
            [[111, 107]],
        ]


def test_arrows_own_schema_in_the_footer_is_ignored(spark, tmp_path):
    table = pa.table(
        {
            "seconds": pa.array([5, None], pa.duration("s")),
            "city": pa.array(["a", None]).dictionary_encode(),
            "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
            "large": pa.array([["a"], None], pa.large_list(pa.large_string())),
            "zoned": pa.array([1, None], pa.timestamp("s", "Asia/Tokyo")),
            "day": pa.array([86_400_000, None], pa.date64()),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2), "f4")),
        }
    )
    assert check(spark.read.parquet(write(spark, "pyarrow", table, tmp_path / "f")))[0].seconds == 5
    path = write(spark, "pyarrow", pa.table({"ARROW:schema": [1]}), tmp_path / "named")
    assert check(spark.read.parquet(path), "bulk", "among its names")[0][0] == 1


def test_char_padding_and_collations(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"c": ["a", "A"]}), tmp_path / "f")
    spark.sql(f"CREATE TABLE padded (c char(3)) USING parquet LOCATION '{path}'")
    try:
        assert check(spark.table("padded"), "bulk", "the plan computes")[0].c == "a  "
    finally:
        spark.sql("DROP TABLE padded")
    if spark.version >= "4":
        frame = spark.read.schema("c string collate UTF8_LCASE").parquet(path)
        check(frame)
        assert len(check(frame.where("c = 'a'"), "bulk", "UTF8_LCASE")) == 2


def test_partition_values_and_hidden_files_are_sparks(spark, tmp_path):
    folders = [
        "n=007/x=1.5/day=2020-01-02/at=2020-01-02 03%3A04%3A05/big=12345678901234567890/s=a%2Fb é+",
        "n=8/x=NaN/day=__HIVE_DEFAULT_PARTITION__/at=2021-01-01 00%3A00%3A00/big=1/s=07",
    ]
    for index, folder in enumerate(folders):
        written = write(spark, "pyarrow", pa.table({"id": [index], "n": [-1]}), tmp_path / "staged" / str(index))
        (tmp_path / "t" / folder).mkdir(parents=True)
        for name in ("part.parquet", "_hidden.parquet", ".hidden.parquet", "part.parquet._COPYING_"):
            shutil.copy(written, tmp_path / "t" / folder / name)
    with settings(spark, spark_sql_session_timeZone="Asia/Kolkata"):
        frame = spark.read.parquet(str(tmp_path / "t"))
        assert sorted((row.n, row.s) for row in check(frame)) == [(7, "a/b é+"), (8, "07")]
        assert len(check(frame.where("x > 1.6").select("day"))) == 1
        assert len(check(frame.where("n = 7 OR id = 1"))) == 2


@every_writer
def test_rows_come_in_the_order_of_sparks_splits(spark, tmp_path, writer):
    sizes = {"a": 3000, "b": 30_000, "c": 100, "d": 11_000}
    noise = np.random.default_rng(0).integers(2**62, size=max(sizes.values()))
    paths = [
        write(spark, writer, pa.table({"id": noise[:rows] + rows}), tmp_path / name, group_rows=2048)
        for name, rows in sizes.items()
    ]
    orders = set()
    for split_bytes in (23_000, 57_777):
        with settings(spark, spark_sql_files_maxPartitionBytes=split_bytes, spark_sql_files_openCostInBytes=0):
            orders.add(tuple(check(spark.read.parquet(*paths))))
    assert len(orders) > 1


def test_a_cached_frame_keeps_its_old_rows(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"x": [1]}), tmp_path / "f")
    frame = spark.read.parquet(path).cache()
    try:
        frame.count()
        pq.write_table(pa.table({"x": [2]}), path)
        assert check(frame, "bulk", "Not scan")[0].x == 1
    finally:
        frame.unpersist()


class KeysInTheClear(encryption.KmsClient):
    def wrap_key(self, key, master):
        return base64.b64encode(key).decode()

    def unwrap_key(self, wrapped, master):
        return base64.b64decode(wrapped)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_files(spark, tmp_path, plaintext_footer):
    config = encryption.EncryptionConfiguration("footer", column_keys={"key": ["x"]}, plaintext_footer=plaintext_footer)
    factory = encryption.CryptoFactory(lambda connection: KeysInTheClear())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), config)
    pq.write_table(pa.table({"x": [1], "y": [2]}), tmp_path / "f", encryption_properties=properties)
    frame = spark.read.schema("x long, y long").parquet(str(tmp_path / "f"))
    assert "is encrypted" in bridge.explain(frame).reason
    check_refused_by_spark(frame, "(?i)crypt")


def test_bad_files_and_metadata_columns(spark, tmp_path):
    good = write(spark, "pyarrow", pa.table({"x": [1, 2]}), tmp_path / "good")
    (tmp_path / "bad").write_text("not Parquet at all")
    both = [good, str(tmp_path / "bad")]
    assert len(check(spark.read.schema("x long").option("ignoreCorruptFiles", True).parquet(*both), "bulk")) == 2
    check_refused_by_spark(spark.read.schema("x long").parquet(*both), "not a Parquet file")
    for column in ("_metadata.row_index", "_metadata.file_size"):
        check(spark.read.parquet(good).select("x", column), "bulk", "_metadata")


def test_a_damaged_page_is_never_read_as_a_value(spark, tmp_path):
    spark.range(0, 1000, 1, 1).write.option("compression", "none").parquet(str(tmp_path / "f"))
    (file,) = (tmp_path / "f").glob("*.parquet")
    frame = spark.read.parquet(str(tmp_path / "f"))
    file.write_bytes(file.read_bytes().replace((500).to_bytes(8, "little"), (501).to_bytes(8, "little"), 1))
    check_refused_by_spark(frame, "Checksum")


def test_a_file_that_changed_since_it_was_listed(spark, tmp_path):
    path = write(spark, "pyarrow", pa.table({"x": [1]}), tmp_path / "f")
    frame = spark.read.parquet(path)
    pq.write_table(pa.table({"x": range(1000)}), path)
    assert "has changed since Spark listed it" in bridge.explain(frame).reason


def test_the_jvm_fetches_the_bytes_from_a_file_system_that_only_hadoop_knows(spark, tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table({"x": range(600), "bytes": [rng.bytes(3000) for _ in range(600)]})  # several chunks a column
    write(spark, "pyarrow", table, tmp_path / "a b%2B", group_rows=250)
    mount = {"fs.viewfs.mounttable.table.link./data": tmp_path.as_uri()}
    frame = spark.read.options(**mount).parquet("viewfs://table/data/a b%2B")
    assert len(check(frame.where("x >= 10"), "scan", "viewfs://")) == 590
    assert bridge.materialize(frame, tmp_path / "dataset", ["x"])[:]["x"].tolist() == list(range(600))

    def senders():
        threads = spark._jvm.Thread.getAllStackTraces().keySet().toString()
        return threads.count("tensorspan-file-sender")

    wait_for(lambda: not senders(), "the JVM's threads to end")
    (tmp_path / "a b%2B").unlink()
    assert "FileNotFoundException" in bridge.explain(frame).reason
    check_refused_by_spark(frame, "not exist")


def test_lists_in_an_older_layout(spark, tmp_path):
    with settings(spark, spark_sql_parquet_writeLegacyFormat="true"):
        spark.sql("SELECT array(1, 2) AS l, array(named_struct('a', 1), NULL) AS s").write.parquet(str(tmp_path / "f"))
    for name in "ls":
        check(spark.read.parquet(str(tmp_path / "f")).select(name), "bulk", "in another way")


def test_types_that_only_spark_decodes(spark, tmp_path):
    needs_spark_4(spark)
    spark.sql("SELECT parse_json('[1]') AS v, INTERVAL '2' YEAR AS i, 3 AS n").write.parquet(str(tmp_path / "f"))
    frame = spark.read.parquet(str(tmp_path / "f"))
    arrays = bridge.to_numpy(frame)
    assert (arrays["v"].tobytes(), arrays["i"].view("i8").tolist()) == (b"[1]", [24])
    assert (bridge.explain(frame).route, bridge.explain(frame, ["n"]).route) == ("bulk", "scan")
    assert bridge.to_numpy(frame.where("i IS NOT NULL AND v IS NOT NULL"), ["n"])["n"].tolist() == [3]
