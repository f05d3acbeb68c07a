"""Save and load a fitted stage: Spark's `metadata`, and next to it the run, which `jobs.load` opens without Spark."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter
from pyspark.sql import SparkSession

from tensorspan.bridge._base.spark import is_connect, is_this_machine
from tensorspan.bridge._base.storage import Folder, folder_at
from tensorspan.bridge._base.stores.permissions import apply_umask

from .._artifacts import migrate
from .._artifacts.records import RunRecord
from .._artifacts.run import is_finished
from .._base.errors import JobError
from .._run import Run
from .work import work_folder

RUN = "run"
VERSION_KEY = "tensorspanFormatVersion"
VERSION = 2


class ModelWriter(DefaultParamsWriter):
    instance: Any

    def save(self, path: str) -> None:
        _resolve_spark_path(self.sparkSession, path).check_writable()  # before an overwrite deletes the old model
        super().save(path)

    def saveImpl(self, path: str) -> None:
        folder = _resolve_spark_path(self.sparkSession, path)
        extra = {VERSION_KEY: VERSION, "numClasses": self.instance._declared_classes}
        DefaultParamsWriter.saveMetadata(self.instance, path, _context(self), extra)
        if not folder.exists("metadata"):
            raise JobError(f"Spark wrote {path} where this process doesn't see it. Save to a path that both share.")
        if folder.local:
            apply_umask(Path(folder.root))
        _copy(self.instance._files, folder.child(RUN))


class ModelReader(DefaultParamsReader[Any]):
    def load(self, path: str) -> Any:
        metadata = migrate.spark_ml_model(DefaultParamsReader.loadMetadata(path, _context(self)))
        kind = metadata["class"].rpartition(".")[2]
        if kind != self.cls.__name__:
            raise JobError(f"{path} holds a {kind}, not a {self.cls.__name__}. Load it with that class.")
        if metadata[VERSION_KEY] > VERSION:
            raise JobError(f"{path} has format version {metadata[VERSION_KEY]}, which is too new. Upgrade tensorspan.")
        saved = _resolve_spark_path(self.sparkSession, path).child(RUN)
        if not is_finished(saved):
            raise JobError(f"{saved.shown} has no run, so the model was saved only in part. Save it again.")
        # Saving over the same path deletes it first, so the model needs files of its own.
        copy = folder_at(work_folder(tempfile.gettempdir()))
        _copy(saved, copy)
        model: Any = self.cls()
        model._declared_classes = metadata["numClasses"]
        seen_by_executors = copy if is_this_machine(self.sparkSession) else saved
        model._resetUid(metadata["uid"])._attach(Run(seen_by_executors), copy)
        DefaultParamsReader.getAndSetParams(model, metadata)
        return model


def _context(reader_or_writer: ModelWriter | ModelReader) -> Any:
    """Return what Spark's metadata calls take: a `SparkContext`, which Spark 3 needs, or on Connect the session."""
    return reader_or_writer.sparkSession if is_connect(reader_or_writer.sparkSession) else reader_or_writer.sc


def _resolve_spark_path(spark: SparkSession, path: str) -> Folder:
    """Resolve a path as Spark does: one without a scheme is on Hadoop's default file system."""
    if is_connect(spark) or "://" in path:
        return folder_at(path)
    context: Any = spark.sparkContext
    hadoop_path = context._jvm.org.apache.hadoop.fs.Path(path)
    qualified = hadoop_path.getFileSystem(context._jsc.hadoopConfiguration()).makeQualified(hadoop_path)
    uri = qualified.toUri()
    return folder_at(uri.getPath() if uri.getScheme() == "file" else qualified.toString())


def _copy(source: Folder, copy: Folder) -> None:
    """Copy a run's files. Its record goes last, so that a failed copy is never mistaken for a finished run."""
    for name in source.files():
        if name != RunRecord.FILE:
            copy.copy_from(source, name)
    copy.publish(RunRecord.FILE, source.read(RunRecord.FILE))
