"""archive_spark_classes.py FILE: record the classes that a Spark job loads, for the JVM's class data sharing.

The slow tests start dozens of JVMs, and with this archive each needs half the time to get going.
"""

import os
import sys
import tempfile

from pyspark import SparkContext
from pyspark.sql import SparkSession

from tensorspan.jobs._io.java import java_home

os.environ.update(
    JAVA_HOME=str(java_home()),
    PYSPARK_PYTHON=sys.executable,
    SPARK_LOCAL_IP="127.0.0.1",
    SPARK_SUBMIT_OPTS=f"-XX:TieredStopAtLevel=1 -XX:ArchiveClassesAtExit={os.path.abspath(sys.argv[1])} -Xlog:disable",
)
settings = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as spark:
    with tempfile.TemporaryDirectory() as folder:
        for format in ("csv", "parquet"):
            spark.range(9).write.format(format).save(f"{folder}/{format}")
            frame = spark.read.format(format).load(f"{folder}/{format}").toDF("id")
            frame.groupBy("id").count().orderBy("id").persist().collect()
    jvm = SparkContext._gateway.proc
jvm.stdin.close()  # it exits at the end of its input, and then writes the archive
jvm.wait()
