"""Write a command's rows to one file, a folder of Parquet files, or a table."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensorspan.bridge._base.spark import with_numbered_columns
from tensorspan.bridge._base.stores.permissions import apply_umask

from .._base.errors import JobError
from .._config.config import read_config
from .._io.files import check_exists, format_by_name, is_remote, local_path
from .._io.formulas import NEEDS_GUARD, with_guard
from .._io.scratch import scratch_in
from .._io.session import spark_for
from .._io.staging import literal_path
from .._io.table import Table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# Spark's default formats stop at milliseconds, and its JSON leaves out the keys of nulls.
TIME_FORMATS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}
JSON_OPTIONS = TIME_FORMATS | {"ignoreNullFields": "false"}


@dataclasses.dataclass(frozen=True)
class Output:
    """A command's destination. `format` is set if it is one file, and `local_target` unless it is remote or a table."""

    spark: SparkSession
    scratch: str
    out: str
    format: str | None
    local_target: Path | None

    def write(self, frame: DataFrame) -> int:
        """Write the rows, check that the driver finds them all, and return their number.

        Local output is written to the scratch folder first, and then moved into place.
        """
        from pyspark.sql import Observation
        from pyspark.sql import functions as F

        observation = Observation()
        frame = frame.observe(observation, F.count(F.lit(1)).alias("rows"))
        staged = Path(self.scratch, "out")
        path = f"file:{staged}" if self.local_target else self.out
        rows = _write_counted(frame, path, self.out, self.format)
        _check_all_found(int(observation.get["rows"]), rows, self.out)
        if self.local_target:
            apply_umask(staged)
            if self.format:
                staged = next(staged.glob("part-*"))
            shutil.move(staged, self.local_target)
        return rows


@contextlib.contextmanager
def output_to(
    out: str, sources: Sequence[str | None], options: Mapping[str, object], master: str | None
) -> Iterator[Output]:
    """Check `out`, the `sources` and the `options` for reading them, and only then start Spark and yield the output."""
    for source in sources:
        check_exists(source)
    format = format_by_name(out.rpartition("/")[2])
    local_target = _local_target(out, format)
    read_config({"data": options})
    with spark_for([*sources, out], master) as spark:
        shared_folder = str(local_target.parent) if local_target else _folder_around(spark, out)
        with scratch_in(spark, shared_folder) as scratch:
            yield Output(spark, scratch, out, format, local_target)


def as_written(table: Table, kept: Sequence[int]) -> list[str]:
    """Name the frame's columns that hold the input's original cells for the positions `kept`."""
    columns = set(table.frame.columns)
    return [f"r{position}" if f"r{position}" in columns else f"c{position}" for position in kept]


def _local_target(out: str, format: str | None) -> Path | None:
    """Check that `out` can be written. Return its path if it is local, and otherwise None."""
    is_local = not out.startswith("table:") and not is_remote(out)
    target = local_path(out).absolute()
    if is_local and os.path.lexists(target):
        raise JobError(f"{out} exists, and nothing is overwritten. Choose another --out.")
    unknown_format = is_local and target.suffix and not format
    if out.startswith("sql:") or unknown_format or target.suffix in (".xz", ".zip", ".zst"):
        raise JobError(f"can't write {out}. Give a .csv, .tsv, .jsonl, .parquet or .orc file, a folder, or table:NAME.")
    if not is_local:
        return None
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _folder_around(spark: SparkSession, out: str) -> str:
    """Return a folder that the executors share: the parent of a remote path, or the warehouse for a table."""
    if out.startswith("table:"):
        return str(spark.conf.get("spark.sql.warehouse.dir"))
    return out.rstrip("/").rpartition("/")[0]


def _write_counted(frame: DataFrame, path: str, out: str, format: str | None) -> int:
    """Write to `path`, which stands in for `out`, and count the rows that the driver finds there."""
    spark = frame.sparkSession
    if path.startswith("table:"):
        frame.write.saveAsTable(path.removeprefix("table:"))
        return spark.table(path.removeprefix("table:")).count()
    name = local_path(out).name.lower()
    _write(frame, path, format or "parquet", name)
    reader = spark.read.schema("unread string").format(format or "parquet")
    if format == "csv":
        reader = reader.options(header=True, multiLine=True, escape='"', sep=_delimiter(name))
    return reader.load(literal_path(path)).count()


def _check_all_found(rows_scored: int, rows_found: int, out: str) -> None:
    """Raise `JobError` if rows are missing. Spark reports success even if the driver can't see the files."""
    if rows_found != rows_scored:
        raise JobError(
            f"the executors scored {rows_scored:,} rows, and the driver finds {rows_found:,} at {out}. "
            "Put --out where all machines share it: on a network file system, an object store or in a table."
        )


def _write(frame: DataFrame, path: str, format: str, name: str) -> None:
    options: dict[str, str | bool] = {}
    if format == "csv":
        frame = _as_inert_text(frame)
        options = {
            **TIME_FORMATS,
            "header": True,
            "sep": _delimiter(name),
            "escape": '"',
            "ignoreLeadingWhiteSpace": False,
            "ignoreTrailingWhiteSpace": False,
        }
    elif format == "json":
        options = {**JSON_OPTIONS}
    if format in ("csv", "json") and name.endswith((".gz", ".bz2")):
        options["compression"] = "gzip" if name.endswith(".gz") else "bzip2"
    frame.write.options(**options).format(format).save(path)


def _delimiter(name: str) -> str:
    if ".tsv" in name or "tab" in name.split(".")[1:]:
        return "\t"
    return "|" if ".psv" in name else ","


def _as_inert_text(frame: DataFrame) -> DataFrame:
    """Prepare columns for CSV: nested ones as JSON, bytes as Base64, and an apostrophe before any formula text."""
    from pyspark.sql import functions as F

    names = [with_guard(name) for name in frame.columns]
    frame = with_numbered_columns(frame)
    cells = []
    for column, type in frame.dtypes:
        if type.startswith(("array", "map", "struct")):
            cells.append(F.to_json(column, JSON_OPTIONS))
        elif type == "binary":
            cells.append(F.translate(F.base64(column), "\r\n", ""))
        elif type.startswith(("string", "char", "varchar")):
            cells.append(F.regexp_replace(column, NEEDS_GUARD, "'$1"))
        else:
            cells.append(F.col(column))
    return frame.select(*cells).toDF(*names)
