"""Iceberg, Delta and S3A, in JVMs of their own that have the connectors' jars."""

import itertools
import urllib.parse

import pyspark
import pytest
from servers import HADOOPS_KEYS
from support import TOOLS, free_port, run_python

pytestmark = [
    pytest.mark.skipif(not pyspark.__version__.startswith("3.5."), reason="the connectors are built for Spark 3.5"),
    pytest.mark.usefixtures("spark"),  # which finds Java
]


def run_with(jar_names, settings, code):
    jars = [jar for name in jar_names for jar in (TOOLS / "jars").glob(f"{name}-*.jar")]
    if len(jars) != len(jar_names):
        pytest.skip("needs the connectors: run `make jars`")
    settings = settings | {"spark.driver.extraClassPath": ":".join(map(str, jars))}
    start = f"""
        from scanning import check
        from support import routes, settings, start_spark
        from tensorspan import bridge

        spark = start_spark("local[2]", {settings!r})
        numbers = spark.range(0, 100, 1, 2).selectExpr("id", "string(id) AS text", "int(id % 2) AS part")
    """
    return run_python(start + code)


def test_iceberg_and_delta_tables_come_without_their_deleted_rows(tmp_path):
    extensions = [
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "io.delta.sql.DeltaSparkSessionExtension",
    ]
    settings = {
        "spark.sql.extensions": ",".join(extensions),
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": str(tmp_path / "iceberg"),
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": str(tmp_path / "delta"),
        "spark.databricks.delta.properties.defaults.enableDeletionVectors": "true",
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    code = f"""
        numbers.writeTo("lake.numbers").tableProperty("write.delete.mode", "merge-on-read").create()
        numbers.write.format("delta").saveAsTable("numbers")
        check(spark.table("numbers"), "bulk", "DeltaParquetFileFormat")
        for name, reason in (("lake.numbers", "BatchScanExec"), ("numbers", "Not scan")):
            spark.sql(f"DELETE FROM {{name}} WHERE id % 3 = 0")
            table = spark.table(name)
            kept = [row.id for row in check(table, "bulk", reason)]
            assert sorted(kept) == [n for n in range(100) if n % 3]
            stored = bridge.materialize(table, {str(tmp_path / "dataset")!r}, ["id"], overwrite=True)
            assert stored[:]["id"].tolist() == kept
        assert spark.table("lake.numbers.delete_files").count()
    """
    run_with(["iceberg-spark-runtime", "delta-spark_2.12", "delta-storage"], settings, code)
    assert list(tmp_path.glob("delta/numbers/deletion_vector_*"))


def test_runs_and_scans_on_s3a_use_hadoops_endpoint_and_keys_and_stay_inside_their_prefix(s3_server, relay, tmp_path):
    key, secret = HADOOPS_KEYS
    settings = {
        "spark.hadoop.fs.s3a.endpoint": f"http://127.0.0.1:{free_port()}",
        "spark.hadoop.fs.s3a.bucket.bucket.endpoint": f"http://127.0.0.1:{relay.port}",
        "spark.hadoop.fs.s3a.endpoint.region": "us-east-1",
        "spark.hadoop.fs.s3a.path.style.access": "true",
        "spark.hadoop.fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "spark.hadoop.fs.s3a.access.key": key,
        "spark.hadoop.fs.s3a.secret.key": secret,
    }
    code = f"""
        import os, pathlib, pyarrow.csv, pyarrow.fs
        from clicks import click_table
        from tensorspan import jobs

        os.chdir({str(tmp_path)!r})
        os.environ["TENSORSPAN_CACHE"] = os.path.abspath("cache")
        numbers.write.partitionBy("part").parquet(os.path.abspath("numbers"))
        pyarrow.fs.copy_files(os.path.abspath("numbers"), {s3_server.uri("a%20table")!r}, use_threads=False)
        os.environ["AWS_SECRET_ACCESS_KEY"] = "wrong"
        pyarrow.csv.write_csv(click_table(500), "clicks.csv")
        config = {{"data": {{"label": "clicked", "drop": ["row"]}}, "train": {{"epochs": 1}}}}
        run = jobs.train("clicks.csv", "s3a://bucket/teams/ours/run", config, progress=True)
        assert run.metrics["weights_sha256"] == jobs.train("clicks.csv", "here", config).metrics["weights_sha256"]

        stored = spark.read.option("recursiveFileLookup", True).format("binaryFile").load("s3a://bucket/teams/ours/run")
        contents = [row.content for row in stored.collect()]
        assert len(contents) > 10 and not any(b"{secret}" in content for content in contents)

        table = spark.read.parquet("s3a://bucket/a table")
        assert len(check(table.where("part = 1 AND id > 10"))) == 45
        with routes(spark, "scan"):
            assert bridge.materialize(table, "dataset", ["id"])[:]["id"].tolist() == [row.id for row in table.collect()]
        # Hadoop keeps the file system that it has made, so only pyarrow would see this.
        with settings(spark, fs_s3a_access_key=""):
            check(table, "bulk", "credentials")
    """
    done = run_with(["hadoop-aws", "aws-java-sdk-bundle"], settings, code)
    assert "wrote s3a://bucket/teams/ours/run" in done.stdout and secret not in done.stdout + done.stderr
    targets = [urllib.parse.unquote_plus(target) for _, target in relay.requests]
    asked = set(itertools.takewhile(lambda target: "a table" not in target, targets))  # the requests of the run
    outside = [target for target in asked if "teams/ours/run" not in target and target != "/bucket?delete"]
    assert len(asked) > 20 and not outside
