"""Read the footers of Parquet and ORC files with pyarrow, and find in them the file and column that Spark refused."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

from tensorspan.bridge._base.storage import folder_at

from ..._base.errors import JobError
from ..staging import InputFiles

THREADS = 16  # Reading a remote footer is mostly waiting.
MAX_DECIMAL_DIGITS = 38  # the greatest precision of Spark's decimals


class Footer(NamedTuple):
    schema: pa.Schema
    has_nanoseconds: bool  # Spark refuses timestamps in nanoseconds.


def read_footers(inputs: InputFiles, format: str) -> dict[Path | str, Footer]:
    """Return each file's footer. If pyarrow can't open one of them, return none, and leave the judgement to Spark."""
    describe = _parquet_footer if format == "parquet" else _orc_footer
    try:
        open_file = _opener(inputs)

        def read(file: Path | str) -> Footer:
            with open_file(str(file)) as opened:
                return describe(opened)

        first = read(inputs.files[0])  # Read one file first, so that a store that refuses us is asked only once.
        with ThreadPoolExecutor(THREADS) as pool:
            return dict(zip(inputs.files, [first, *pool.map(read, inputs.files[1:])], strict=True))
    except (pa.ArrowException, OSError):
        return {}


def _opener(inputs: InputFiles) -> Callable[[str], pa.NativeFile]:
    if inputs.is_local:
        return pa.OSFile
    home = "/".join(str(inputs.files[0]).split("/")[:3]) + "/"
    folder = folder_at(home)
    return lambda uri: folder.fs.open_input_file(folder.path(uri.removeprefix(home)))


def _parquet_footer(file: pa.NativeFile) -> Footer:
    """Read a Parquet footer.

    pyarrow also shows INT96 timestamps, which Spark can read, as nanoseconds. So this checks Parquet's logical types.
    """
    parquet = pq.ParquetFile(file)
    types = (json.loads(column.logical_type.to_json()) for column in parquet.schema)
    has_nanoseconds = any(type["Type"] == "Timestamp" and type["timeUnit"] == "nanoseconds" for type in types)
    return Footer(parquet.schema_arrow.remove_metadata(), has_nanoseconds)


def _orc_footer(file: pa.NativeFile) -> Footer:
    return Footer(pyarrow.orc.ORCFile(file).schema.remove_metadata(), has_nanoseconds=False)


def check_footers(inputs: InputFiles, format: str) -> None:
    """Raise `JobError` for a local file without a valid footer.

    Remote files aren't checked, since pyarrow may be unable to reach a file that is sound.
    """
    if not inputs.is_local:
        return
    for file in inputs.files:
        if not read_footers(dataclasses.replace(inputs, files=[file]), format):
            raise JobError(
                f"can't read {file}: it has no valid {format} footer. "
                "If it is cut short or damaged, fetch it again, or move it out of the data."
            )


def check_schema(file: Path | str, schema: pa.Schema) -> None:
    """Raise `JobError` for a column whose type Spark can't read, or for two names that differ only in case."""
    spellings: dict[str, str] = {}
    for field in schema:
        if substitute := _substitute(field.type):
            raise JobError(
                f"column {field.name!r} of {file} is {field.type}, which Spark can't read. "
                f"Write it with {substitute} instead, or leave it out of the file."
            )
        if twin := spellings.get(field.name.lower()):
            raise JobError(f"{file} has the columns {twin!r} and {field.name!r}, which are one to Spark. Rename one.")
        spellings[field.name.lower()] = field.name


def _substitute(type: pa.DataType) -> str | None:
    """If Spark lacks this type or one nested in it, name a type that holds the same values. Else return None."""
    if pa.types.is_float16(type):
        return "float32"
    too_long = pa.types.is_decimal(type) and type.precision > MAX_DECIMAL_DIGITS
    if too_long or pa.types.is_time(type) or getattr(type, "extension_name", None) == "arrow.uuid":
        return "text"
    inner = (_substitute(type.field(index).type) for index in range(type.num_fields))
    return next(filter(None, inner), None)
