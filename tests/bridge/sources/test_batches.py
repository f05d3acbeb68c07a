"""The route `bulk` copies Spark's columnar batches wherever it can, and gives the rows of `collect()`."""

import pytest
from scanning import check
from support import collected, routes, settings

from tensorspan import bridge
from tensorspan.bridge._sources import bulk
from tensorspan.bridge._sources.opening import open_source

BATCHES = "columnar batches"
VALUES = {
    "flag": "id % 3 = 0",
    "tiny": "tinyint(id % 100)",
    "small": "smallint(-id)",
    "few": "int(id % 4)",  # Parquet gives this one a dictionary.
    "big": "xxhash64(id)",
    "single": "float(id / 7)",
    "real": "id / 7",
    "day": "date_from_unix_date(int(id * 50))",
    "time": "timestamp_micros(id * 1234567891)",
    "cents": "CAST(id / -7 AS decimal(7, 2))",
    "huge": "CAST(xxhash64(id) AS decimal(30, 4)) * 1000",
    "text": "repeat('é', int(id % 5))",
    "bytes": "unhex(hex(xxhash64(id)))",
    "numbers": "transform(sequence(0, id % 40), i -> IF((i + id) % 11 = 0, NULL, float(i * id)))",
    "lists": "IF(id % 2 = 0, array(), array(array(string(id), NULL), NULL, array('b')))",
    "pairs": "map(string(id), IF(id % 2 = 0, NULL, named_struct('n', id)), 'k', named_struct('n', 1L))",
    "record": "named_struct('a', nullif(id % 3, 0), 'b', IF(id % 4 = 0, NULL, named_struct('c', array(id), 'd', 'x')))",
}


@pytest.fixture(autouse=True)
def small_batches_by_bulk(spark, monkeypatch):
    """Messages, batches and row groups all end at different rows."""
    monkeypatch.setattr(bulk, "MAX_MESSAGE_BYTES", 20_000)
    sizes = {"spark_sql_parquet_columnarReaderBatchSize": "70", "spark_sql_orc_columnarReaderBatchSize": "70"}
    with routes(spark, "bulk"), settings(spark, **sizes):
        yield


@pytest.fixture(scope="module", params=["parquet", "orc"])
def table(request, spark, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("batches") / "table")
    columns = [f"IF(hash(id, '{name}') % 6 = 0, NULL, {value}) AS {name}" for name, value in VALUES.items()]
    frame = spark.range(0, 600, 1, 1).selectExpr("id", *columns, "nullif(id DIV 300, 0) AS part")
    frame.write.partitionBy("part").format(request.param).save(path)
    return spark.read.format(request.param).load(path)


def check_exactly(frame, reason=BATCHES):
    """Compare with Spark's own Arrow batches, which also tell a null from a zero or an empty list."""
    assert reason in bridge.explain(frame).reason
    batches = open_source(frame, None).read([(index,) for index in range(len(frame.columns))])
    found = [row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)]
    if found:
        assert found == list(zip(*(column.to_pylist() for column in collected(frame).columns), strict=True))
    else:
        assert frame.isEmpty()
    return found


@pytest.mark.parametrize("condition", ["true", "id % 50 != 7", "hash(id) % 2 = 0 AND size(numbers) > 3", "id * id < 0"])
def test_every_type_with_nulls_nesting_and_a_filter(table, condition):
    check_exactly(table.where(condition))


def test_computed_columns_beside_copied_ones(table):
    frame = table.where("real > 3.5").selectExpr(
        "id * 2", "text", "upper(text) AS u", "record.b", "text AS again", "part"
    )
    assert len(check_exactly(frame)) > 400


def test_a_guard_spares_the_rows_after_it_an_error(spark, table):
    with settings(spark, spark_sql_ansi_enabled="true"):
        assert check_exactly(table.where("few != 0 AND 6 / few > 2").selectExpr("id", "6 / few"))


def test_plans_that_depend_on_the_order_of_evaluation_go_by_rows(table):
    for frame in (table.where("rand(1) < 0.5"), table.selectExpr("id", "rand(2)"), table.limit(100)):
        assert BATCHES not in bridge.explain(frame).reason
        check_exactly(frame, "")


def test_materialize(table, tmp_path):
    frame = table.select("id", "numbers").where("id % 7 != 1")
    rows = check(frame, "bulk", BATCHES)
    assert bridge.materialize(frame, tmp_path, ["id"])[:]["id"].tolist() == [row.id for row in rows]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_cached_frame(spark, shuffled):
    frame = spark.range(0, 500, 1, 2).selectExpr("id", "nullif(id % 3, 0) AS n", "float(id) AS x", "id % 2 = 0 AS even")
    frame = (frame.repartition(3) if shuffled else frame).cache()
    try:
        check_exactly(frame)
        check_exactly(frame.where("n = 1"))
    finally:
        frame.unpersist()
