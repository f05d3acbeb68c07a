"""Where Spark fails, the message has the file, the column and the fix, as far as they can be known."""

import gzip
import re

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F
from reading import save
from support import settings

from tensorspan import jobs
from tensorspan.jobs import JobError

TABLE = pa.table({"x": np.arange(100) % 7, "y": np.arange(100) % 2})


@pytest.fixture
def refusal(spark, tmp_path_factory):
    def message(source):
        with pytest.raises(JobError) as error:
            jobs.prepare(source, tmp_path_factory.mktemp("out"), {"data": {"label": "y"}})
        return str(error.value)

    return message


def test_a_cut_json_gz(refusal, tmp_path):
    text = "".join(f'{{"x": "{number:0500}", "y": 1}}\n' for number in range(4000))
    file = save(tmp_path, gzip.compress(text.encode())[:-500], "data.json.gz")
    assert re.search(r"data\.json\.gz.*cut short", refusal(file))


@pytest.mark.parametrize(("format", "write"), [("parquet", pq.write_table), ("orc", pyarrow.orc.write_table)])
def test_a_cut_file_in_a_folder(refusal, tmp_path, format, write):
    write(TABLE, tmp_path / f"whole.{format}")
    save(tmp_path, (tmp_path / f"whole.{format}").read_bytes()[:-50], f"cut.{format}")
    assert re.search(rf"cut\.{format}.*fetch it again", refusal(tmp_path))


def test_a_damaged_page_behind_a_sound_footer(refusal, tmp_path):
    pq.write_table(TABLE, tmp_path / "whole.parquet")
    whole = (tmp_path / "whole.parquet").read_bytes()
    save(tmp_path, whole[:4] + b"\xff" * 40 + whole[44:], "damaged.parquet")
    assert re.search(r"damaged\.parquet.*\n.*fetch it again", refusal(tmp_path))


@pytest.mark.parametrize(
    ("values", "substitute"),
    [
        (pa.array([1] * 100, pa.time64("us")), "text"),
        (pa.array([[1]] * 100, pa.list_(pa.time32("ms"))), "text"),
        (pa.array([1] * 100, pa.decimal256(50, 0)), "text"),
        (pa.array(np.ones(100, np.float16)), "float32"),
    ],
    ids=["time", "times", "decimal", "half"],
)
def test_a_type_that_spark_lacks(spark, refusal, tmp_path, values, substitute):
    if spark.version < "4" and substitute == "float32":
        pytest.skip("Spark 3.5 takes half floats for bytes")
    pq.write_table(TABLE.append_column("odd", values), tmp_path / "data.parquet")
    assert re.search(rf"column 'odd' of .*data\.parquet.*Write it with {substitute}", refusal(tmp_path))


def test_names_that_differ_only_in_case(refusal, tmp_path):
    pq.write_table(TABLE.append_column("X", TABLE["x"]), tmp_path / "data.parquet")
    assert re.search(r"data\.parquet has the columns 'x' and 'X'.*Rename", refusal(tmp_path))


def test_a_file_that_is_deleted_meanwhile(spark, refusal, tmp_path):
    pq.write_table(TABLE, tmp_path / "gone.parquet")
    frame = spark.read.parquet(str(tmp_path))
    (tmp_path / "gone.parquet").unlink()
    assert re.search(r"gone\.parquet.*Run the job again", refusal(frame), re.DOTALL)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sql:SELEC 1", "'SELEC'.*Correct the query"),
        ("sql:SELECT nope FROM range(3)", "`nope`.*`id`.*Correct the query"),
        ("table:nope", r"`nope`.*DATABASE\.NAME"),
    ],
)
def test_a_faulty_query(refusal, source, message):
    assert re.search(message, refusal(source), re.DOTALL)


def test_a_cast_in_the_users_frame_is_shown(spark, refusal):
    frame = spark.range(100).selectExpr("'many' AS amount", "id % 2 AS y").repartition(1)
    with settings(spark, spark_sql_ansi_enabled="true"):
        in_sql = refusal(frame.selectExpr("CAST(amount AS INT) AS x", "y"))
        in_python = refusal(frame.select(F.col("amount").cast("int"), "y"))
    assert re.search(r"'many'.*try_cast.*\nWhere: CAST\(amount AS INT\) AS x$", in_sql)
    assert "'many'" in in_python
    if spark.version >= "4":
        assert re.search(r'Where: "cast" was called from .*test_spark_errors\.py:\d+$', in_python)
