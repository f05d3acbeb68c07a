"""What YARN asks of a driver that runs inside the cluster."""

from __future__ import annotations

import os

from .session import spark_for


def report_to_yarn() -> None:
    """YARN fails an application whose driver never starts Spark, as one that trains on prepared data would.

    It also allows only one session, so this is for a job that starts no other.
    """
    if {"SPARK_YARN_STAGING_DIR", "CONTAINER_ID", "PYSPARK_GATEWAY_PORT"} <= os.environ.keys():
        with spark_for([], None):
            pass
