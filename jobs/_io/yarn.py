"""Satisfy YARN when the driver runs inside the cluster."""

from __future__ import annotations

import os

from .session import spark_for


def report_to_yarn() -> None:
    """Start and stop a Spark session if this driver runs inside YARN.

    YARN fails an application whose driver never starts Spark, and training on prepared data needs no Spark. YARN also
    allows only one session, so call this only in a job that starts no other.
    """
    if {"SPARK_YARN_STAGING_DIR", "CONTAINER_ID", "PYSPARK_GATEWAY_PORT"} <= os.environ.keys():
        with spark_for([], None):
            pass
