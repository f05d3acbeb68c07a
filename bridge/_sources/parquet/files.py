"""Read the splits of a scan. This runs in threads on the driver, and in tasks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
import threading
import urllib.parse
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..._arrow.filtering import filtered
from ..._arrow.values import count_true
from ..._base.errors import Declined
from .checksums import ByteRange, page_checksum_option, verify_checksums
from .columns import Matches, leaves_of, match_columns
from .conform import conformed_column
from .deletes import DeleteReader, deletion_flags
from .expressions import evaluate, scalar_of
from .plan import DELETED, Scan, Split
from .statistics import may_match
from .stores import Stores, is_local

BATCH_BYTES = 4 << 20
# A very wide table gets larger batches, since each column of each batch has a fixed cost in Python.
MIN_WIDE_ROWS = 2048
MAX_BATCH_BYTES = 32 << 20
FIRST_TEXT_ROWS = 1024  # Dictionary encoding hides the size of strings until some have been read.
READ_BYTES = 64 << 10
MAX_CACHED_FOOTERS = 16

TRAILER_BYTES = 8  # the footer's size, and the magic bytes
MAGIC = b"PAR1"
ARROW_SCHEMA = b"ARROW:schema"


class Buffering(NamedTuple):
    """How pyarrow asks a file for the bytes of a row group."""

    buffer_size: int
    pre_buffer: bool


IN_SMALL_READS = Buffering(READ_BYTES, pre_buffer=False)
IN_PARALLEL = Buffering(READ_BYTES, pre_buffer=True)
BY_COLUMN = Buffering(0, pre_buffer=False)  # Each column is one read, so a stream only moves forwards.


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    matches: Matches
    midpoints: list[int]  # the byte offset of the middle of each row group
    first_rows: list[int]  # the position in the file of each row group's first row
    deleted_rows: np.ndarray


class Reader:
    def __init__(self, scan: Scan, stores: Stores) -> None:
        self._scan = scan
        self._stores = stores
        self._deletes = DeleteReader(stores)
        self._footers: dict[str, Footer] = {}  # only the latest few; a large file has many splits
        self._lock = threading.Lock()

    def row_groups(self, split: Split) -> list[tuple[int, int]]:
        """Return the number of each of the split's row groups to read, and the bytes read. Raises `Declined`."""
        with _decline_on_error(split):
            footer = self._footer(split)
            indices = [leaf.number for leaf in leaves_of(footer.matches.values())]
            groups = []
            for number, midpoint in enumerate(footer.midpoints):
                if split.start <= midpoint < split.start + split.length:
                    group = footer.metadata.row_group(number)
                    if group.num_rows and all(
                        may_match(expression, group, footer.matches) for expression in self._scan.filters
                    ):
                        groups.append((number, sum(group.column(index).total_uncompressed_size for index in indices)))
            return groups

    def has_unchecked_values(self, split: Split) -> bool:
        """Return whether the split has times or decimals whose values may still make the scan decline."""
        with _decline_on_error(split):
            return any(leaf.bounds for leaf in leaves_of(self._footer(split).matches.values()))

    def batches(self, split: Split, groups: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the scan's filtered output columns for those row groups. Raises `Declined`."""
        with _decline_on_error(split):
            for columns in self._columns(split, groups):
                arrays = [evaluate(expression, columns) for expression in self._scan.outputs]
                batch = pa.RecordBatch.from_arrays(arrays, names=[""] * len(arrays))
                yield filtered(batch, self._passes(columns))

    def passing_share(self, split: Split, group: int) -> float:
        """Return the share of the rows in a row group's first batch that pass the filters. Raises `Declined`."""
        with _decline_on_error(split), contextlib.closing(self._columns(split, [group])) as batches:
            passes = self._passes(next(batches))
        return 1.0 if passes is None else count_true(passes) / len(passes)

    def _passes(self, columns: Mapping[int, pa.Array]) -> pa.Array | None:
        results = [evaluate(expression, columns) for expression in self._scan.filters]
        return functools.reduce(pc.and_kleene, results) if results else None

    def _columns(self, split: Split, groups: Sequence[int]) -> Generator[dict[int, pa.Array], None, None]:
        """Yield all of the scan's columns, by index and in Spark's types, for each batch of those row groups."""
        footer = self._footer(split)
        types = self._scan.types
        constants = {index: scalar_of(value, types[index]) for index, value in split.constants if index in types}
        for first_row, batch in self._read(split, footer, groups):
            columns = {index: pa.repeat(constant, batch.num_rows) for index, constant in constants.items()}
            for index, match in footer.matches.items():
                columns[index] = conformed_column(batch, self._scan.stored[index].field, match)
            if DELETED in types:
                columns[DELETED] = deletion_flags(footer.deleted_rows, first_row, batch.num_rows)
            yield columns

    def _read(self, split: Split, footer: Footer, groups: Sequence[int]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield each batch of the matched fields as the file has them, with the position of its first row."""
        indices = sorted(leaf.number for leaf in leaves_of(footer.matches.values()))
        with self._stores.open(split.uri, split.file_size) as source:
            ranges = (_byte_range(footer.metadata.row_group(n).column(index)) for n in groups for index in indices)
            is_verified = verify_checksums(self._stores, split.uri, source, ranges)
            file = _parquet_file(source, footer.metadata, self._buffering(split.uri), is_verified)
            for group in groups:
                position = footer.first_rows[group]
                for batch in _read_group(file, group, indices):
                    yield position, batch
                    position += batch.num_rows

    def _buffering(self, uri: str) -> Buffering:
        if self._stores.is_in_jvm(uri):
            return BY_COLUMN
        return IN_SMALL_READS if is_local(uri) else IN_PARALLEL

    def _footer(self, split: Split) -> Footer:
        """Read, verify and cache the footer and the deleted rows of the split's file."""
        if footer := self._footers.get(split.uri):
            return footer
        with self._stores.open(split.uri) as source:
            if source.size() != split.file_size:
                raise Declined("has changed since Spark listed it")
            footer_bytes = _footer_bytes(source)
            footer_range = split.file_size - TRAILER_BYTES - footer_bytes, split.file_size
            verify_checksums(self._stores, split.uri, source, [footer_range])
            metadata = _read_metadata(source, footer_bytes)
            matches = match_columns(self._scan, _parquet_file(source, metadata, IN_SMALL_READS), dict(split.constants))
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        is_whole = split.length == split.file_size
        midpoints = [0 if is_whole else _midpoint(group) for group in groups]
        first_rows = [0, *itertools.accumulate(group.num_rows for group in groups)]
        footer = Footer(metadata, matches, midpoints, first_rows, self._deletes.deleted_rows(split))
        with self._lock:
            self._footers[split.uri] = footer
            if len(self._footers) > MAX_CACHED_FOOTERS:
                del self._footers[next(iter(self._footers))]
        return footer


def read_partition(scan: Scan, stores: Stores, partitions: Iterable[Sequence[tuple]]) -> Iterator[pa.RecordBatch]:
    """In a task, yield the batches of the given partitions, each of which is a list of splits as plain tuples."""
    reader = Reader(scan, stores)
    for splits in partitions:
        for split in map(Split._make, splits):
            yield from reader.batches(split, [number for number, _ in reader.row_groups(split)])


@contextlib.contextmanager
def _decline_on_error(split: Split) -> Iterator[None]:
    """Turn any error but `MemoryError` into `Declined`. Spark may read the file, or else reports its own error."""
    shown = urllib.parse.unquote(split.uri)
    try:
        yield
    except Declined as reason:
        raise Declined(f"{shown} {reason}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise Declined(f"pyarrow can't read {shown} ({str(error).strip().rstrip('.')})") from error


def _footer_bytes(source: pa.NativeFile) -> int:
    end = source.size() - TRAILER_BYTES
    size, magic = struct.unpack("<I4s", source.read_at(TRAILER_BYTES, end))
    if magic != MAGIC or size > end:
        raise Declined("is encrypted" if magic == b"PARE" else "doesn't end as Parquet does")
    return int(size)


def _read_metadata(source: pa.NativeFile, size: int) -> pq.FileMetaData:
    """Parse the footer with its Arrow schema hidden. Spark ignores that schema, but pyarrow would follow its types."""
    footer = source.read_at(size + TRAILER_BYTES, source.size() - TRAILER_BYTES - size)
    hidden = ARROW_SCHEMA.lower()
    metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer.replace(ARROW_SCHEMA, hidden)))
    if footer.count(ARROW_SCHEMA) != int(hidden in (metadata.metadata or {})):
        raise Declined(f"has {ARROW_SCHEMA.decode()!r} among its names or values")
    # A signature follows the footer of an encrypted file, and pyarrow would abort at a column's metadata.
    if metadata.serialized_size != size:
        raise Declined("is encrypted")
    return metadata


def _parquet_file(
    source: pa.NativeFile, metadata: pq.FileMetaData, buffering: Buffering, is_verified: bool = False
) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        **buffering._asdict(),
        coerce_int96_timestamp_unit="us",  # Nanoseconds overflow after 2262.
        **({} if is_verified else page_checksum_option()),
    )


def _byte_range(chunk: pq.ColumnChunkMetaData) -> ByteRange:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


def _midpoint(group: pq.RowGroupMetaData) -> int:
    """Return the byte offset of a row group's middle, as parquet-java computes it to assign the group to a split."""
    first = group.column(0)
    start = first.data_page_offset
    if first.has_dictionary_page:
        start = min(start, first.dictionary_page_offset)
    size = sum(group.column(index).total_compressed_size for index in range(group.num_columns))
    return int(start + size // 2)


def _read_group(file: pq.ParquetFile, number: int, indices: list[int]) -> Iterator[pa.RecordBatch]:
    """Read the columns at `indices` of one row group, in batches that `_batch_rows` sizes."""
    group = file.metadata.row_group(number)
    chunks = [group.column(index) for index in indices]
    estimate = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
    rows = _batch_rows(group.num_rows, estimate, len(indices))
    has_text = any(chunk.physical_type == "BYTE_ARRAY" for chunk in chunks)
    first_rows = min(rows, FIRST_TEXT_ROWS) if has_text else rows
    # Columns are chosen by index, since pyarrow can't tell a dot in a name from a dot before a field.
    for batch in file.reader.iter_batches(first_rows, [number], column_indices=indices, use_threads=False):
        if has_text:
            file.reader.set_batch_size(min(rows, _batch_rows(batch.num_rows, batch.nbytes, len(indices))))
        yield batch


def _batch_rows(rows: int, size: int, columns: int) -> int:
    """Return how many rows to read at a time, given that `rows` rows take `size` bytes."""
    batch_bytes = min(max(BATCH_BYTES, 8 * MIN_WIDE_ROWS * columns), MAX_BATCH_BYTES)
    return max(1, rows * batch_bytes // max(size, 8 * rows))
