"""Write one task's share of a dataset. This code runs on executors."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from .._arrow.ragged import Part, Ragged, as_ragged, concatenate
from .._base.cache import DataFile
from .._base.storage import Folder
from .._convert.convert import Converter
from .._convert.layout import Extents, Layout, merge_extents
from .._convert.plan import Plan
from .checksum import combine_checksums, stream_checksums
from .datafile import write_file

FILE_BYTES = 16 << 20  # A file is closed once it has this many bytes.
PROBE = "probe"


def write_rows(
    batches: Iterable[pa.RecordBatch], partition: int | None, plan: Plan, folder: Folder, write_folder: str
) -> str:
    """Convert and write a partition, and return a JSON report."""
    folder.check_shared(f"{write_folder}/{PROBE}")
    converter = Converter(plan, keeps_all=True, partition=partition)
    report = write_files(_grouped(converter.convert(batches)), partition or 0, plan.layout, folder, write_folder)
    for column, levels in converter.even.items():
        report["even"] += [[column, level, length, *location] for level, (length, location) in levels.items()]
    return json.dumps(report)


def write_files(
    contents: Iterable[list[Ragged]], number: int, layout: Layout, folder: Folder, write_folder: str
) -> dict[str, Any]:
    """Write a file for each item of `contents`, under names unique to this task attempt, and return a report."""
    attempt = uuid.uuid4().hex
    files: list[DataFile] = []
    extents: Extents = {}
    sums = stream_checksums(layout.no_rows())
    rows = 0
    for data in contents:
        merge_extents(extents, layout.measure(data, rows))
        sums = combine_checksums([stream_checksums(data)], sums)
        files.append(write_file(folder, f"{write_folder}/{number:05}-{len(files):04}-{attempt}.arrow", layout, data))
        rows += data[0].rows
    extent_rows = [[*key, *extent] for key, extent in extents.items()]
    return {"partition": number, "files": files, "sums": sums, "extents": extent_rows, "even": []}


def _grouped(pieces: Iterable[list[Part]]) -> Iterator[list[Ragged]]:
    """Concatenate consecutive pieces until they fill a file, and yield each file's columns.

    The next file overwrites their values, since memory that is touched for the first time is much slower.
    """
    memory: dict[int, np.ndarray] = {}  # by column
    waiting: list[list[Part]] = []
    size = 0

    def joined() -> list[Ragged]:
        if len(waiting) == 1:
            return [as_ragged(part) for part in waiting[0]]
        columns = [concatenate(parts, memory.get(index)) for index, parts in enumerate(zip(*waiting, strict=True))]
        for index, column in enumerate(columns):
            if len(column.values) > len(memory.get(index, ())):
                memory[index] = column.values
        return columns

    for piece in pieces:
        waiting.append(piece)
        size += sum(column.nbytes for column in piece)
        if size >= FILE_BYTES:
            yield joined()
            waiting = []
            size = 0
    if waiting:
        yield joined()
