import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from pyspark.sql import functions as F
from support import settings

from tensorspan import bridge, jobs
from tensorspan.bridge import features


@pytest.mark.parametrize("name", ["wide.parquet", "wide.csv"])
def test_each_of_many_columns_keeps_its_own_values(spark, tmp_path, name):
    width = 120
    rows = np.arange(200)
    table = pa.table({"y": rows % 3 == 0} | {f"x{index:03}": rows % 4 / 2 + index for index in range(width)})
    (pyarrow.csv.write_csv if name.endswith("csv") else pyarrow.parquet.write_table)(table, tmp_path / name)
    jobs.prepare(tmp_path / name, tmp_path / "out", {"data": {"label": "y"}})
    transform = features.load(tmp_path / "out" / "features")
    for index in range(width):
        values = transform.vocabulary(f"x{index:03}.value")["value"].to_pylist()
        assert sorted(map(float, values)) == [index, index + 0.5, index + 1, index + 1.5]
    stored = bridge.open(tmp_path / "out" / "train")[:]
    assert stored["ids"].shape[1] == width and (stored["ids"] == stored["ids"][:, :1]).mean() > 0.9


@pytest.mark.parametrize(("width", "type"), [(34, "float"), pytest.param(97, "decimal(9, 1)", marks=pytest.mark.slow)])
def test_the_items_of_an_embedding_as_columns_compile(spark, tmp_path, width, type):
    """Up to 100 columns, Spark compiles a whole step into one Java method, which may have 64 KB."""
    items = (((F.col("id") + index) % 4 / 2).cast(type) for index in range(width))
    spark.range(200).select(F.array(*items).alias("emb"), F.expr("id % 3 = 0 AS y")).write.parquet(str(tmp_path / "in"))
    frame = spark.read.parquet(str(tmp_path / "in")).select("y", *(F.col("emb")[index] for index in range(width)))
    with settings(spark, spark_sql_codegen_fallback="false"):  # so that Spark raises what it would only print
        jobs.prepare(frame, tmp_path / "out", {"data": {"label": "y"}})
    transform = features.load(tmp_path / "out" / "features")
    for name in ("emb[0].value", f"emb[{width - 1}].value"):
        assert sorted(transform.vocabulary(name)["value"].to_pylist()) == ["0", "0.5", "1", "1.5"]
    assert len(bridge.open(tmp_path / "out" / "train")) > 100
