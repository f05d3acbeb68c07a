"""The folders that a stage's data and weights live in, until they are saved."""

from __future__ import annotations

import atexit
import posixpath
import tempfile
import uuid

from pyspark.sql import SparkSession

from tensorspan.bridge._base.spark import is_local_master, session_setting
from tensorspan.bridge._base.storage import folder_at

from .._base.errors import JobError


def shared_parent(spark: SparkSession, work_dir: str | None) -> str:
    """Choose a folder that both the driver and the executors see, as a path or a URI."""
    if work_dir:
        return work_dir
    if is_local_master(spark):
        return tempfile.gettempdir()
    warehouse = session_setting(spark, "spark.sql.warehouse.dir") or "file:"
    if warehouse.startswith(("file:", "dbfs:", "/")):
        raise JobError("on a cluster, a stage needs a folder that the driver and executors share. Name it as workDir.")
    return warehouse


def work_folder(parent: str) -> str:
    """Name a new folder in `parent`. It is deleted only at exit, since a lazy DataFrame may need a model's weights."""
    path = posixpath.join(parent, f"tensorspan-{uuid.uuid4().hex}")
    atexit.register(folder_at(path).discard, "", folder=True)
    return path
