"""Encode a step's outputs as Spark records.

A record holds many rows of one bucket, or one report, as bytes that Spark doesn't parse.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from .._arrow.lists import binary_of, bytes_of
from .._arrow.ragged import offsets_of
from .packed import PackedRows
from .pipeline import Report, StepOutput

DDL = "bucket int, rows binary, sizes binary, payloads binary"
NAMES = ["bucket", "rows", "sizes", "payloads"]
# Spark passes 10,000 records to Python at a time, whatever their size, and larger batches miss the CPU's cache.
RECORD_BYTES = 1 << 10
BATCH_RECORDS = 2048
REPORT_BUCKET = -1


def encode(outputs: Iterable[StepOutput]) -> Iterator[pa.RecordBatch]:
    for output in outputs:
        if isinstance(output, Report):
            cells = [pa.array([cell], pa.binary()) for cell in (pickle.dumps(tuple(output)), b"", b"")]
            yield pa.record_batch([pa.array([REPORT_BUCKET], pa.int32()), *cells], names=NAMES)
        elif len(output):
            yield from _batches(output.sorted_by_bucket())


def split_off_reports(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    """Split records that are sorted by bucket into those of reports, and those of rows."""
    reports = np.count_nonzero(batch.column(0).to_numpy() == REPORT_BUCKET)
    return batch[:reports], batch[reports:]


def decode_reports(batch: pa.RecordBatch) -> list[Report]:
    return [Report(*pickle.loads(cell)) for cell in batch.column(1).to_pylist()]


def decode_rows(batch: pa.RecordBatch, dtype: np.dtype) -> PackedRows:
    edges, rows = bytes_of(batch.column(1))
    buckets = np.repeat(batch.column(0).to_numpy(), np.diff(edges) // dtype.itemsize)
    sizes = bytes_of(batch.column(2))[1].view(np.int32)
    payloads = binary_of(offsets_of(sizes), bytes_of(batch.column(3))[1]) if len(sizes) else None
    return PackedRows(rows.view(dtype), buckets, payloads)


def _batches(part: PackedRows) -> Iterator[pa.RecordBatch]:
    if part.payloads is None:
        payload_edges = None
        payloads = sizes = np.zeros(0, np.uint8)
    else:
        payload_edges, payloads = bytes_of(part.payloads)
        sizes = np.diff(payload_edges).astype(np.int32).view(np.uint8)
    all_edges = _record_edges(part, payload_edges)
    for first in range(0, len(all_edges) - 1, BATCH_RECORDS):
        edges = all_edges[first : first + BATCH_RECORDS + 1]
        nothing = np.zeros(len(edges), np.int64)
        columns = [
            pa.array(part.buckets[edges[:-1]], pa.int32()),
            _cut(part.rows.view(np.uint8), edges * part.rows.itemsize),
            _cut(sizes, nothing if payload_edges is None else edges * 4),
            _cut(payloads, nothing if payload_edges is None else payload_edges[edges]),
        ]
        yield pa.record_batch(columns, names=NAMES)


def _record_edges(part: PackedRows, payload_edges: np.ndarray | None) -> np.ndarray:
    """Return the row at which each record starts, and then the number of rows.

    A new record starts at each new bucket, and after about `RECORD_BYTES`.
    """
    starts = np.ones(len(part) + 1, bool)
    np.not_equal(part.buckets[1:], part.buckets[:-1], out=starts[1:-1])
    if payload_edges is None:
        starts[:: max(1, RECORD_BYTES // part.rows.itemsize)] = True
    else:
        positions = payload_edges + np.arange(len(part) + 1) * part.rows.itemsize
        starts[np.searchsorted(positions, np.arange(0, positions[-1], RECORD_BYTES))] = True
    return np.flatnonzero(starts)


def _cut(data: np.ndarray, edges: np.ndarray) -> pa.Array:
    """Return a binary array of the bytes of `data` between consecutive edges."""
    return binary_of(edges - edges[0], data[edges[0] : edges[-1]]).cast(pa.binary())
