"""One task's share of a dataset. This runs on executors."""

from __future__ import annotations

import json
import socket
import uuid
from collections.abc import Iterable, Iterator

import pyarrow as pa

from .._arrow.ragged import Part, Ragged, as_ragged, concatenate
from .._base.errors import DatasetError
from .._base.storage import Folder
from .._convert.convert import Converter
from .._convert.layout import Extents, widen
from .._convert.plan import Plan
from .checksum import joined_sums, stream_sums
from .datafile import write_file
from .manifest import DataFile

FILE_BYTES = 16 << 20  # a file is closed once it has this much
PROBE = "probe"


def write_rows(batches: Iterable[pa.RecordBatch], partition: int | None, plan: Plan, folder: Folder, into: str) -> str:
    """Write the files, under names of this attempt's own, and return a JSON report of them."""
    if not folder.exists(f"{into}/{PROBE}"):
        raise DatasetError(
            f"the executor on {socket.gethostname()} doesn't see the folder that the driver made in {folder.shown}.\n"
            "Give a path that all machines share, such as a network mount or s3://bucket/path."
        )
    converter = Converter(plan, keeps_all=True, partition=partition)
    layout = plan.layout
    attempt = uuid.uuid4().hex
    files: list[DataFile] = []
    extents: Extents = {}
    sums = stream_sums(layout.no_rows())
    for data in _grouped(converter.convert(batches)):
        widen(extents, layout.measure(data, converter.rows - data[0].rows))
        sums = joined_sums([stream_sums(data)], sums)
        files.append(write_file(folder, f"{into}/{partition or 0:05}-{len(files):04}-{attempt}.arrow", layout, data))
    even = [
        [column, level, length, *place]
        for column, levels in converter.even.items()
        for level, (length, place) in levels.items()
    ]
    listed = [[*key, *extent] for key, extent in extents.items()]
    return json.dumps({"partition": partition, "files": files, "sums": sums, "extents": listed, "even": even})


def _grouped(pieces: Iterable[list[Part]]) -> Iterator[list[Ragged]]:
    waiting: list[list[Part]] = []
    size = 0

    def joined() -> list[Ragged]:
        if len(waiting) == 1:
            return [as_ragged(part) for part in waiting[0]]
        return [concatenate(column) for column in zip(*waiting, strict=True)]

    for piece in pieces:
        waiting.append(piece)
        size += sum(column.nbytes for column in piece)
        if size >= FILE_BYTES:
            yield joined()
            waiting = []
            size = 0
    if waiting:
        yield joined()
