"""Find the file and the column that made Spark refuse Parquet or ORC data, since Spark's error names neither."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import pyarrow as pa

from ..._base.errors import JobError
from ..staging import InputFiles
from .footers import read_footers

MOST_DIGITS = 38  # the greatest precision of Spark's decimals


def check_footers(located: InputFiles, format: str) -> None:
    """Raise `JobError` for a local file without a valid footer.

    Remote files aren't checked, since pyarrow may be unable to reach a file that is sound.
    """
    for file in located.files if located.local else ():
        if not read_footers(dataclasses.replace(located, files=[file]), format):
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
    too_long = pa.types.is_decimal(type) and type.precision > MOST_DIGITS
    if too_long or pa.types.is_time(type) or getattr(type, "extension_name", None) == "arrow.uuid":
        return "text"
    inner = (_substitute(type.field(index).type) for index in range(type.num_fields))
    return next(filter(None, inner), None)
