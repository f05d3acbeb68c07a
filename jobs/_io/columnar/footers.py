"""Read the schemas of Parquet and ORC files from their footers, with pyarrow."""

from __future__ import annotations

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

from tensorspan.bridge._base.storage import folder_at

from ..staging import InputFiles

THREADS = 16  # Reading a remote footer is mostly waiting.


class Footer(NamedTuple):
    schema: pa.Schema
    has_nanoseconds: bool  # Spark refuses timestamps in nanoseconds.


def read_footers(located: InputFiles, format: str) -> dict[Path | str, Footer]:
    """Return each file's footer. If pyarrow can't open one of them, return none, and leave the judgement to Spark."""
    describe = _of_parquet if format == "parquet" else _of_orc
    try:
        open_file = _opener(located)

        def read(file: Path | str) -> Footer:
            with open_file(str(file)) as opened:
                return describe(opened)

        first = read(located.files[0])  # Read one file first, so that a store that refuses us is asked only once.
        with ThreadPoolExecutor(THREADS) as pool:
            return dict(zip(located.files, [first, *pool.map(read, located.files[1:])], strict=True))
    except (pa.ArrowException, OSError):
        return {}


def _opener(located: InputFiles) -> Callable[[str], pa.NativeFile]:
    if located.local:
        return pa.OSFile
    home = "/".join(str(located.files[0]).split("/")[:3]) + "/"
    folder = folder_at(home)
    return lambda uri: folder.fs.open_input_file(folder.path(uri.removeprefix(home)))


def _of_parquet(file: pa.NativeFile) -> Footer:
    """Read a Parquet footer.

    pyarrow also shows INT96 timestamps, which Spark can read, as nanoseconds. So this checks Parquet's logical types.
    """
    parquet = pq.ParquetFile(file)
    types = (json.loads(column.logical_type.to_json()) for column in parquet.schema)
    has_nanoseconds = any(type["Type"] == "Timestamp" and type["timeUnit"] == "nanoseconds" for type in types)
    return Footer(parquet.schema_arrow.remove_metadata(), has_nanoseconds)


def _of_orc(file: pa.NativeFile) -> Footer:
    return Footer(pyarrow.orc.ORCFile(file).schema.remove_metadata(), has_nanoseconds=False)
