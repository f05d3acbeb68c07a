"""The folders that a stage's data and weights live in, until they are saved."""

from __future__ import annotations

import atexit
import posixpath
import tempfile
import uuid

from pyspark.sql import SparkSession

from tensorspan.bridge._base.spark import is_local_master
from tensorspan.bridge._base.storage import folder_at

from .._base.errors import JobError


def shared_parent(spark: SparkSession, work_dir: str | None) -> str:
    """A path or a URI that executors see."""
    if work_dir or is_local_master(spark):
        return work_dir or tempfile.gettempdir()
    warehouse = spark.conf.get("spark.sql.warehouse.dir", None) or "file:"
    if warehouse.startswith(("file:", "dbfs:", "/")):
        raise JobError("on a cluster, a stage needs a folder that the driver and executors share. Name it as workDir.")
    return warehouse


def work_folder(parent: str) -> str:
    """A new one. A DataFrame that is scored later needs its model's weights, so it lasts as long as the process."""
    path = posixpath.join(parent, f"tensorspan-{uuid.uuid4().hex}")
    atexit.register(folder_at(path).discard, "", folder=True)
    return path
