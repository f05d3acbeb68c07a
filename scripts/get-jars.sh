#!/bin/sh
# get-jars.sh FOLDER: get the connectors for Spark 3.5 that the tests use, with Maven.
set -e
command -v mvn >/dev/null || { echo "No Maven, so the tests of Iceberg, Delta and S3A will skip."; exit; }
for artifact in \
    org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.9.2 \
    io.delta:delta-spark_2.12:3.1.0 \
    io.delta:delta-storage:3.1.0 \
    org.apache.hadoop:hadoop-aws:3.3.4 \
    com.amazonaws:aws-java-sdk-bundle:1.12.262; do
    name=$(echo "$artifact" | cut -d : -f 2,3 | tr : -)
    test -f "$1/$name.jar" || mvn -q -B dependency:copy -Dartifact="$artifact" -DoutputDirectory="$1"
done
