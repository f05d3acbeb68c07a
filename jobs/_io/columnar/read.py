"""Read Parquet and ORC files, including those with nanosecond timestamps or with schemas that differ between files."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ..._base.errors import JobError
from ..columns import check_same_columns
from ..sql import ROW_POSITION, quoted
from ..staging import InputFiles, StagedFiles, stage
from ..table import ReadRequest
from .footers import check_footers, check_schema, read_footers

INTEGERS = (T.ByteType(), T.ShortType(), T.IntegerType(), T.LongType())
FLOATS = (T.FloatType(), T.DoubleType())
LARGEST_EXACT = 2**53  # A double holds every whole number up to this one.

File = Path | str


def read_columnar(
    spark: SparkSession, inputs: InputFiles, format: str, request: ReadRequest
) -> tuple[DataFrame, list[str]]:
    """Return a DataFrame with the columns `c0`, `c1`, ..., and their real names.

    The frame also has `place` if the request needs the rows' order. If Spark can't merge the files' schemas, the files
    are read in groups of equal schema, and cast to common types.
    """
    footers = read_footers(inputs, format)
    schemas = {file: footer.schema for file, footer in footers.items()}
    check_same_columns({file: schema.names for file, schema in schemas.items()}, request)
    in_nanoseconds = [file for file, footer in footers.items() if footer.has_nanoseconds]
    if in_nanoseconds and not inputs.is_local:
        raise JobError(
            f"{in_nanoseconds[0]} has times in nanoseconds, which Spark can't read, and only local files are repaired. "
            "Write it with coerce_timestamps='us', or copy it here."
        )
    copies = {file: functools.partial(_copy_in_microseconds, file, request) for file in in_nanoseconds}
    staged = stage(spark, inputs, request.scratch, copies)
    try:
        frame = _load(staged, format, staged.paths)
    except (PySparkException, Py4JJavaError):
        if not footers:
            check_footers(inputs, format)
        for file, schema in schemas.items():
            check_schema(file, schema)
        files_by_schema: dict[pa.Schema | None, list[int]] = {}
        for index, file in enumerate(inputs.files):
            files_by_schema.setdefault(schemas.get(file), []).append(index)
        if len(files_by_schema) == 1:
            raise
        frames = {
            inputs.files[indices[0]]: _load(staged, format, [staged.paths[index] for index in indices])
            for indices in files_by_schema.values()
        }
        return _union_by_name(frames, schemas, request)
    columns = [f"c{index}" for index in range(len(frame.columns))]
    if not request.needs_order:
        return frame.toDF(*columns), frame.columns
    return frame.selectExpr("*", ROW_POSITION).toDF(*columns, "place"), frame.columns


def _load(staged: StagedFiles, format: str, paths: list[str]) -> DataFrame:
    return staged.load(lambda reader: reader.option("mergeSchema", len(paths) > 1).format(format).load(paths))


def _copy_in_microseconds(file: File, request: ReadRequest, target: Path) -> None:
    """Copy a Parquet file, with its timestamps truncated to microseconds so that Spark can read it.

    No feature reads anything finer. But a passthrough column must keep its values, so truncating one raises `JobError`.
    """
    with (
        pq.ParquetFile(file) as source,
        pq.ParquetWriter(target, source.schema_arrow, coerce_timestamps="us", allow_truncated_timestamps=True) as copy,
    ):
        for batch in source.iter_batches():
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                if request.carried and request.carried.includes(name) and _is_finer_than_microseconds(column):
                    raise JobError(
                        f"column {name!r} of {file} has nanoseconds, which would be cut off, as Spark's times end at "
                        "microseconds. Store it as whole numbers or as text, or --keep only other columns."
                    )
            copy.write_batch(batch)


def _is_finer_than_microseconds(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(map(_is_finer_than_microseconds, array.flatten()))
    if pa.types.is_nested(array.type):
        return _is_finer_than_microseconds(array.values)
    if not pa.types.is_timestamp(array.type) or array.type.unit != "ns":
        return False
    return bool((array.drop_null().view(pa.int64()).to_numpy() % 1000).any())


def _union_by_name(
    frames: Mapping[File, DataFrame], schemas: Mapping[File, pa.Schema], request: ReadRequest
) -> tuple[DataFrame, list[str]]:
    """Union the frames by column name, casting each column to a common type, and return what `read_columnar` does.

    Each frame holds the files of one schema, and its key is the first of those files.
    """
    names = list(dict.fromkeys(name for frame in frames.values() for name in frame.columns))
    unread = set(request.options.drop) - request.wants.keys()  # The split or the group may use a dropped column.
    cells: dict[File, list] = {file: [] for file in frames}
    for name in names:
        frames_with_column = {
            file: frame
            for file, frame in frames.items()
            if name in frame.columns and name not in unread and not _is_untyped(schemas[file], name)
        }
        type = _common_type(name, frames_with_column)
        for file, frame in frames.items():
            column = frame[quoted(name)] if file in frames_with_column else F.lit(None)
            cells[file].append(column.cast(type))
    columns = [f"c{index}" for index in range(len(names))]
    parts = [frame.select(*cells[file], F.expr(ROW_POSITION)).toDF(*columns, "place") for file, frame in frames.items()]
    return functools.reduce(lambda one, other: one.union(other), parts), names


def _is_untyped(schema: pa.Schema, name: str) -> bool:
    """Return whether a column has the null type, which pandas writes for a column without any value."""
    return name in schema.names and pa.types.is_null(schema.field(name).type)


def _common_type(name: str, frames: Mapping[File, DataFrame]) -> T.DataType:
    """Return a type that holds the column's values in all frames unchanged. Raises `JobError` if there is none."""
    types = {file: frame.schema[name].dataType for file, frame in frames.items()}
    if len({type.simpleString() for type in types.values()}) < 2:
        return next(iter(types.values()), T.StringType())
    if all(type in INTEGERS for type in types.values()):
        return T.LongType()
    first = next(iter(types))
    other = next(file for file in types if types[file] != types[first])
    if not all(type in INTEGERS + FLOATS for type in types.values()):
        other = next((file for file in types if types[file] not in INTEGERS + FLOATS and file != first), other)
        raise JobError(
            f"column {name!r} is {types[first].simpleString()} in {first}, and {types[other].simpleString()} in "
            f"{other}. Write it with one type, or --drop it."
        )
    with_floats = next(file for file in types if types[file] in FLOATS)
    for file, frame in frames.items():
        if types[file] != T.LongType():
            continue
        column = frame[quoted(name)]
        inexact = frame.where(~column.between(-LARGEST_EXACT, LARGEST_EXACT)).select(column, "_metadata.file_path")
        for value, path in inexact.take(1):
            raise JobError(
                f"column {name!r} holds {value} in {path}, which its fractions in {with_floats} have no common type "
                "with. Write it with one type, or --drop it."
            )
    return T.DoubleType()
