"""The benchmarks' tables as Delta, Iceberg and ORC, and as Parquet on HDFS and S3. All servers are on loopback."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorspan.jobs._io.java import java_home
from tensorspan.jobs._io.session import JVM_OPTIONS

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # which has the servers

from lakes import lake_settings
from servers import HADOOPS_KEYS, mini_cluster, seaweedfs
from support import TOOLS, start_spark

SETTINGS = {
    "spark.driver.memory": "6g",
    "spark.driver.maxResultSize": "2g",
    "spark.driver.extraJavaOptions": JVM_OPTIONS,
    "spark.executor.extraJavaOptions": JVM_OPTIONS,
    "spark.executor.memory": "2g",
    "spark.sql.files.openCostInBytes": str(128 << 20),  # a partition for each file
}
# Iceberg's own default would give the two cores only three or four tasks.
ICEBERG_PROPERTIES = {"write.delete.mode": "merge-on-read", "read.split.open-file-cost": str(128 << 20)}

Frames = Iterator[tuple[str, Any]]  # Each is made only when it is asked for, and is valid until the next one is.


def start(master: str, settings: dict[str, str]) -> Any:
    warnings.filterwarnings("ignore", module="pyspark")
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", AWS_EC2_METADATA_DISABLED="true")
    return start_spark(master, SETTINGS | settings)


def connector_settings(folder: str) -> dict[str, str]:
    """Return the settings for Delta, Iceberg and S3A. Their jars are for Spark 4.0."""
    import pyspark

    if not pyspark.__version__.startswith("4.0."):
        sys.exit("This part needs Spark 4.0. Run `make benchmark-connectors`, which sets it up.")
    return lake_settings(folder) | {"spark.driver.extraClassPath": f"{TOOLS}/jars-4.0/*"}


@contextlib.contextmanager
def connector_session() -> Iterator[tuple[Any, str]]:
    """Yield a session on two cores that has the connectors, and a scratch folder."""
    with tempfile.TemporaryDirectory() as folder, start("local[2]", connector_settings(folder)) as spark:
        yield spark, folder


def lake_frames(spark: Any, name: str, paths: Sequence[str], kinds: Sequence[str]) -> Frames:
    files = spark.read.parquet(*paths)
    first = "f0" if "f0" in files.columns else files.columns[0]
    one_percent = f"pmod(xxhash64({first}), 100) = 0"
    if "parquet" in kinds:
        yield "Parquet beside them", files
    if "delta" in kinds:
        files.write.format("delta").saveAsTable(name)
        yield "Delta", spark.table(name)
        spark.sql(f"DELETE FROM {name} WHERE {one_percent}")
        yield "Delta, 1% deleted", spark.table(name)
    if "iceberg" in kinds:
        writer = files.writeTo(f"lake.{name}")
        for key, value in ICEBERG_PROPERTIES.items():
            writer = writer.tableProperty(key, value)
        writer.create()
        yield "Iceberg", spark.table(f"lake.{name}")
        spark.sql(f"DELETE FROM lake.{name} WHERE {one_percent}")
        yield "Iceberg, 1% deleted", spark.table(f"lake.{name}")
    if "orc" in kinds:
        folder = str(Path(paths[0]).with_name(f"{name}-orc"))
        files.write.orc(folder)
        yield "ORC", spark.read.orc(folder)


@contextlib.contextmanager
def hdfs(folder: Path) -> Iterator[str]:
    """Run a single-node HDFS, and yield its URI."""
    os.environ["JAVA_HOME"] = str(java_home())
    with mini_cluster(folder) as cluster:
        yield cluster.settings["fs.defaultFS"]


@contextlib.contextmanager
def s3(folder: Path, spark: Any) -> Iterator[str]:
    """Run an S3 server, put its keys into a Java key store that only Hadoop opens, and yield the bucket's URI."""
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_DEFAULT_REGION="us-east-1")
    with seaweedfs(folder) as server:
        hadoop = spark.sparkContext._jsc.hadoopConfiguration()
        hadoop.set("fs.s3a.endpoint", f"http://127.0.0.1:{server.port}")
        hadoop.set("fs.s3a.endpoint.region", "us-east-1")
        hadoop.set("fs.s3a.path.style.access", "true")
        hadoop.set("fs.s3a.aws.credentials.provider", "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider")
        hadoop.set("hadoop.security.credential.provider.path", f"localjceks://file{folder}/keys.jceks")
        (store,) = spark._jvm.org.apache.hadoop.security.alias.CredentialProviderFactory.getProviders(hadoop)
        for name, value in zip(("fs.s3a.access.key", "fs.s3a.secret.key"), HADOOPS_KEYS, strict=True):
            store.createCredentialEntry(name, _char_array(spark, value))
        store.flush()
        yield "s3a://bucket"


def _char_array(spark: Any, text: str) -> Any:
    array = spark.sparkContext._gateway.new_array(spark._jvm.char, len(text))
    for index, letter in enumerate(text):
        array[index] = letter
    return array


def uploaded(spark: Any, paths: Sequence[str], uri: str) -> Any:
    """Copy Parquet files into the folder `uri` through Hadoop, and return a DataFrame of the copies."""
    hadoop_path = spark._jvm.org.apache.hadoop.fs.Path
    filesystem = hadoop_path(uri).getFileSystem(spark.sparkContext._jsc.hadoopConfiguration())
    for path in paths:
        filesystem.copyFromLocalFile(hadoop_path(f"file:{path}"), hadoop_path(f"{uri}/{Path(path).name}"))
    return spark.read.parquet(uri)
