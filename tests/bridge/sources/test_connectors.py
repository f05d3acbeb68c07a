"""Iceberg, Delta and S3A, in JVMs of their own that have the connectors' jars.

The connectors lag behind Spark. So where the installed one is newer than 3.5, these tests take Spark 4.0 from .tools.
"""

import itertools
import urllib.parse

import pyspark
import pytest
from lakes import lake_settings
from servers import HADOOPS_KEYS
from support import TOOLS, free_port, run_python

IS_SPARK_3 = pyspark.__version__.startswith("3.5.")
LAKE_JARS = ["iceberg-spark-runtime", "delta-spark", "delta-storage"]

# The fixture finds Java. CI runs these tests on Spark 3.5.
pytestmark = [pytest.mark.usefixtures("spark"), *([] if IS_SPARK_3 else [pytest.mark.slow, pytest.mark.extended])]


def run_with(jar_names, settings, code):
    version = "3.5" if IS_SPARK_3 else "4.0"
    jars = [jar for name in jar_names for jar in (TOOLS / f"jars-{version}").glob(f"{name}*.jar")]
    path = [] if IS_SPARK_3 else [TOOLS / "spark-4.0"]
    if len(jars) != len(jar_names) or not all(folder.exists() for folder in path):
        pytest.skip("needs the connectors: run `make connectors`")
    settings = settings | {"spark.driver.extraClassPath": ":".join(map(str, jars))}
    start = f"""
        from scanning import check
        from support import routes, settings, start_spark
        from tensorspan import bridge

        spark = start_spark("local[2]", {settings!r})
        assert spark.version.startswith({version!r})
        numbers = spark.range(0, 100, 1, 2).selectExpr("id", "string(id) AS text", "int(id % 2) AS part")
    """
    return run_python(start + code, path=path)


def histories(seeds, folder):
    return f"""
        import lakes

        for seed in {seeds}:
            lakes.IcebergHistory(spark, seed).run({str(folder / "dataset")!r})
            lakes.DeltaHistory(spark, seed).run({str(folder / "dataset")!r})
    """


def test_every_route_gives_the_rows_of_collect_after_random_histories_and_in_odd_tables(tmp_path):
    """One JVM serves both, since the connectors take long to start."""
    odd_tables = f"""
        lakes.check_odd_iceberg_tables(spark, {str(tmp_path)!r})
        lakes.check_odd_delta_tables(spark, {str(tmp_path)!r})
    """
    run_with(LAKE_JARS, lake_settings(tmp_path), histories([0 if IS_SPARK_3 else 1], tmp_path) + odd_tables)
    assert list(tmp_path.glob("del ta/history_*/deletion_vector_*"))
    assert list(tmp_path.glob("ice berg/history_*/data/**/*-deletes.*"))


@pytest.mark.slow
@pytest.mark.extended
def test_every_route_gives_the_rows_of_collect_after_more_histories(tmp_path):
    run_with(LAKE_JARS, lake_settings(tmp_path), histories([2, 3, 4], tmp_path))
    assert len(list(tmp_path.glob("*/history_*"))) == 6


@pytest.mark.slow
@pytest.mark.extended
def test_a_delta_copy_of_the_bank_file_trains_to_the_same_bits_by_scan_and_by_arrow(real_data, tmp_path):
    code = f"""
        from tensorspan import jobs

        file = {str(real_data / "bank-additional-full.csv.gz")!r}
        bank = spark.read.csv(file, sep=";", header=True, inferSchema=True)
        bank.write.format("delta").saveAsTable("bank")
        for route in ("scan", "arrow"):
            with routes(spark, "scan,bulk" if route == "scan" else route):
                assert bridge.explain(spark.table("bank")).route == route
                config = {{"data": {{"label": "y", "drop": ["duration"]}}}}
                print(jobs.train("table:bank", {str(tmp_path)!r} + "/" + route, config).metrics["weights_sha256"])
    """
    by_scan, by_arrow = run_with(LAKE_JARS, lake_settings(tmp_path), code).stdout.split()[-2:]
    assert by_scan == by_arrow


@pytest.mark.skipif(not IS_SPARK_3, reason="S3A for Spark 4 takes 500 MB, so this runs on Spark 3.5")
def test_jobs_and_scans_on_s3a_use_hadoops_endpoint_and_keys_and_stay_inside_their_prefix(s3_server, relay, tmp_path):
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
        config = {{"data": {{"label": "clicked", "drop": ["row"]}}}}
        jobs.prepare("clicks.csv", "s3a://bucket/teams/ours/run", config, progress=True)
        jobs.prepare("clicks.csv", "here", config)
        assert bridge.open("s3a://bucket/teams/ours/run/train").digest == bridge.open("here/train").digest

        stored = spark.read.option("recursiveFileLookup", True).format("binaryFile").load("s3a://bucket/teams/ours/run")
        contents = [row.content for row in stored.collect()]
        assert len(contents) > 5 and not any(b"{secret}" in content for content in contents)

        table = spark.read.parquet("s3a://bucket/a table")
        assert len(check(table.where("part = 1 AND id > 10"))) == 45
        with routes(spark, "scan"):
            assert bridge.materialize(table, "dataset", ["id"])[:]["id"].tolist() == [row.id for row in table.collect()]
        # Hadoop keeps the file system that it has made, so only pyarrow would see this.
        with settings(spark, fs_s3a_access_key=""):
            check(table, "scan", "JVM fetches their bytes")
    """
    done = run_with(["hadoop-aws", "aws-java-sdk-bundle"], settings, code)
    assert "rows: train" in done.stdout and secret not in done.stdout + done.stderr
    targets = [urllib.parse.unquote_plus(target) for _, target in relay.requests]
    asked = set(itertools.takewhile(lambda target: "a table" not in target, targets))  # the requests of the run
    outside = [target for target in asked if "teams/ours/run" not in target and target != "/bucket?delete"]
    assert len(asked) > 20 and not outside
