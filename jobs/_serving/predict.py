"""Score a DataFrame on its executors, and the `predict` command around that."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensorspan.bridge import DatasetError
from tensorspan.bridge._base.ship import reporting
from tensorspan.bridge._base.storage import Folder, json_sha256

from .._base.console import Console
from .._base.errors import JobError
from .._config.config import read_config
from .._prepare import check_exists
from .._reading import files as _files
from .._reading.session import spark_for
from .._reading.table import Request, Table
from .._run import Run
from .._store.output import RUN
from .embeddings import as_lists

PREDICTION, VECTOR = "prediction", "vector"
FORMULA = r"^(?=[=+@\t\r-])(?![+-]?[\d.,]*([eE][+-]?\d+)?$)"  # a signed number is none

_loaded: dict[str, Run] = {}  # a Python worker outlives its tasks, and keeps the last run that it scored with


def predict_frame(run: Run, frame: Any, keep: Sequence[str] | None, tower: str | None) -> Any:
    names = tuple(frame.columns)
    table = Table(frame.toDF(*(f"c{index}" for index in range(len(names)))), names, "the DataFrame")
    result = VECTOR if tower else PREDICTION
    kept = _kept(table, keep, result)
    return _scored(run, table, [f"c{index}" for index in kept], tower).toDF(*(names[index] for index in kept), result)


def predict_files(
    run: Run,
    source: str,
    out: str,
    keep: Sequence[str] | None,
    options: Mapping[str, Any],
    master: str | None,
    console: Console,
) -> None:
    check_exists(source)
    local = not out.startswith("table:") and not _files.is_remote(out)
    target, format = _files.local_path(out).absolute(), _files.format_by_name(out.rpartition("/")[2])
    if local and os.path.lexists(target):
        raise JobError(f"{out} exists, and nothing is overwritten. Choose another --out.")
    if out.startswith("sql:") or (local and target.suffix and not format) or target.suffix in (".xz", ".zip", ".zst"):
        raise JobError(f"can't write {out}. Give a .csv, .tsv, .jsonl, .parquet or .orc file, a folder, or table:NAME.")
    if local:
        target.parent.mkdir(parents=True, exist_ok=True)
    # How numbers and dates are written carries over from training. The file's layout is worked out anew.
    learned = {key: value for key, value in run._config.given["data"].items() if key in ("missing", "date_format")}
    columns, data = run._about["data"]["columns"], read_config({"data": learned | dict(options)}).data
    with (
        spark_for([source, out], master) as spark,
        tempfile.TemporaryDirectory(prefix="tensorspan-", dir=target.parent if local else None) as scratch,
    ):
        from .._reading.read import read_table

        request = Request(data, scratch, console, tuple(columns), columns, "text" if format == "csv" else "try")
        table = read_table(spark, source, request)
        frame = _in_order(run, table, _kept(table, keep), as_text=format == "csv", single=bool(format))
        if out.startswith("table:"):
            frame.write.saveAsTable(out.removeprefix("table:"))
        else:
            _write(frame, f"file:{scratch}/out" if local else out, format or "parquet", target.name.lower())
        if local:
            written = Path(scratch, "out")
            shutil.move(next(written.glob("part-*")) if format else written, target)
    console.say(f"wrote {out}")


def _kept(table: Table, keep: Sequence[str] | None, result: str = PREDICTION) -> list[int]:
    keep = [keep] if isinstance(keep, str) else keep
    kept = list(range(len(table.names))) if keep is None else [int(table.column(name, "to keep")[1:]) for name in keep]
    if any(table.names[index].lower() == result for index in kept):
        raise JobError(f"{table.source} has a column {result!r} already. Rename it, or --keep only others.")
    return kept


def _in_order(run: Run, table: Table, kept: list[int], as_text: bool, single: bool) -> Any:
    frame, types = table.frame, dict(table.frame.dtypes)
    # Text that was read is written back as it stood: "NA" and "1,50" are not rewritten.
    columns = [f"r{i}" if f"r{i}" in types and (as_text or types[f"c{i}"] == "string") else f"c{i}" for i in kept]
    if "place" not in types:
        frame = frame.selectExpr("*", "monotonically_increasing_id() AS place")
    elif not single:
        frame = frame.orderBy("place")
    scored = _scored(run, dataclasses.replace(table, frame=frame), [*columns, "place"])
    if single:  # scored in parallel, and then written by one task
        scored = scored.repartition(1).sortWithinPartitions(f"k{len(columns)}")
    return scored.drop(f"k{len(columns)}").toDF(*(table.names[index] for index in kept), PREDICTION)


def _scored(run: Run, table: Table, kept: Sequence[str], tower: str | None = None) -> Any:
    """The `kept` columns as `k<i>`, and the prediction."""
    from pyspark.sql import types as T

    needed = [table.column(name, "for the model's features") for name in run._columns(tower)]
    if tower is None:  # checks the types, and runs nothing
        run.transform.apply(table.frame.select(*needed).toDF(*run.transform.columns))
    frame = table.frame.selectExpr(*(f"{column} AS k{index}" for index, column in enumerate([*kept, *needed])))
    fields = [T.StructField(f.name, f.dataType) for f in frame.schema.fields[: len(kept)]]
    task = functools.partial(_score_partition, run._folder, json_sha256(run._about), len(kept), tower)
    result = T.ArrayType(T.FloatType()) if tower else T.DoubleType()
    return frame.mapInArrow(reporting(task), T.StructType([*fields, T.StructField(PREDICTION, result)]))


def _score_partition(
    folder: Folder, identity: str, kept: int, tower: str | None, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if identity not in _loaded:
            if not folder.exists(RUN):
                raise DatasetError(
                    f"the executor on {socket.gethostname()} doesn't see {folder.shown}. Put the run on a shared path."
                )
            _loaded.clear()
            _loaded[identity] = Run(folder)
        run = _loaded[identity]
        scores = run._scored(dict(zip(run._columns(tower), batch.columns[kept:], strict=True)), None, tower)
        result = as_lists(scores) if tower else pa.array(scores)
        yield pa.record_batch([*batch.columns[:kept], result], names=[*batch.schema.names[:kept], PREDICTION])


def _write(frame: Any, path: str, format: str, name: str) -> None:
    options: dict[str, Any] = {}
    if format == "csv":
        frame = _as_inert_text(frame)
        delimiter = "\t" if ".tsv" in name else "|" if ".psv" in name else ","
        options = {
            "header": True,
            "sep": delimiter,
            "escape": '"',
            "ignoreLeadingWhiteSpace": False,
            "ignoreTrailingWhiteSpace": False,
        }
    if format in ("csv", "json") and name.endswith((".gz", ".bz2")):
        options["compression"] = "gzip" if name.endswith(".gz") else "bzip2"
    frame.write.options(**options).format(format).save(path)


def _as_inert_text(frame: Any) -> Any:
    """Nested columns as JSON, and an apostrophe before any text that a spreadsheet would run as a formula."""
    from pyspark.sql import functions as F

    names = [re.sub(FORMULA, "'", name) for name in frame.columns]
    frame, cells = frame.toDF(*(f"c{index}" for index in range(len(names)))), []
    for column, type in frame.dtypes:
        nested = type.startswith(("array", "map", "struct"))
        cells.append(
            F.to_json(column) if nested else F.regexp_replace(column, FORMULA, "'") if type == "string" else column
        )
    return frame.select(*cells).toDF(*names)
