"""Read the splits of a scan. This runs in threads on the driver, and in tasks."""

from __future__ import annotations

import contextlib
import struct
import threading
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..._arrow.lists import child, is_bytes, unnested
from ..._base.errors import Declined
from .checksums import ByteRange, verify_checksums
from .columns import Leaf, Match, match_columns
from .expressions import evaluate, scalar_of
from .plan import Scan, Split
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


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    matches: list[Match | None]
    midpoints: list[int]  # the byte offset of the middle of each row group


class Reader:
    def __init__(self, scan: Scan, stores: Stores) -> None:
        self._scan = scan
        self._stores = stores
        self._footers: dict[str, Footer] = {}  # only the latest few; a large file has many splits
        self._lock = threading.Lock()

    def row_groups(self, split: Split) -> list[tuple[int, int]]:
        """Return the number and the size in bytes of each of the split's row groups to read. Raises `Declined`."""
        with _decline_on_error(split):
            footer = self._footer(split)
            groups = []
            for number, midpoint in enumerate(footer.midpoints):
                if split.start <= midpoint < split.start + split.length:
                    group = footer.metadata.row_group(number)
                    if group.num_rows and all(
                        may_match(expression, group, footer.matches) for expression in self._scan.filters
                    ):
                        groups.append((number, group.total_byte_size))
            return groups

    def batches(self, split: Split, groups: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the scan's filtered output columns for those row groups. Raises `Declined`."""
        with _decline_on_error(split):
            types = self._scan.partitioned.types
            constants = [scalar_of(value, type) for value, type in zip(split.partition_values, types, strict=True)]
            for rows, stored in self._stored_columns(split, groups):
                yield self._outputs([*stored, *(pa.repeat(constant, rows) for constant in constants)])

    def _outputs(self, columns: list[pa.Array]) -> pa.RecordBatch:
        arrays = [evaluate(expression, columns) for expression in self._scan.outputs]
        batch = pa.RecordBatch.from_arrays(arrays, names=[""] * len(arrays))
        passed = None
        for expression in self._scan.filters:
            result = evaluate(expression, columns)
            passed = result if passed is None else pc.and_kleene(passed, result)
        return batch if passed is None or passed.true_count == len(passed) else batch.filter(passed)

    def _stored_columns(self, split: Split, groups: Sequence[int]) -> Iterator[tuple[int, list[pa.Array]]]:
        """Yield each batch's number of rows, and the columns that come from the file, in Spark's types."""
        footer = self._footer(split)
        indices = sorted(leaf.number for match in footer.matches if match for leaf in match.leaves)
        with self._stores.open(split.uri) as source:
            ranges = (_byte_range(footer.metadata.row_group(n).column(index)) for n in groups for index in indices)
            is_verified = verify_checksums(self._stores, split.uri, source, ranges)
            file = _parquet_file(source, footer.metadata, remote=not is_local(split.uri), is_verified=is_verified)
            for group in groups:
                for batch in _read_group(file, group, indices):
                    pairs = zip(self._scan.stored, footer.matches, strict=True)
                    yield batch.num_rows, [_as_spark_type(batch, field, match) for field, match in pairs]

    def _footer(self, split: Split) -> Footer:
        """Read, verify and cache the footer of the split's file."""
        if footer := self._footers.get(split.uri):
            return footer
        with self._stores.open(split.uri) as source:
            if source.size() != split.file_size:
                raise Declined("has changed since Spark listed it")
            footer_bytes = _footer_bytes(source)
            footer_range = split.file_size - TRAILER_BYTES - footer_bytes, split.file_size
            verify_checksums(self._stores, split.uri, source, [footer_range])
            metadata = _read_metadata(source, footer_bytes)
            matches = match_columns(self._scan, _parquet_file(source, metadata, remote=False))
        whole = split.length == split.file_size
        midpoints = [0 if whole else _midpoint(metadata.row_group(n)) for n in range(metadata.num_row_groups)]
        footer = Footer(metadata, matches, midpoints)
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
    source: pa.NativeFile, metadata: pq.FileMetaData, *, remote: bool, is_verified: bool = False
) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=READ_BYTES,
        pre_buffer=remote,
        coerce_int96_timestamp_unit="us",  # Nanoseconds overflow after 2262.
        page_checksum_verification=not is_verified,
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


def _as_spark_type(batch: pa.RecordBatch, spark_field: pa.Field, match: Match | None) -> pa.Array:
    """Return a column in Spark's type, or nulls if the file lacks it. Raises if its values are out of bounds."""
    if match is None:
        return pa.nulls(batch.num_rows, spark_field.type)
    array = batch.column(match.name)
    if array.type != spark_field.type:
        array = array.view(spark_field.type) if is_bytes(spark_field.type) else array.cast(spark_field.type)
    for leaf in match.leaves:
        if leaf.bounds:
            _check_bounds(array, leaf, spark_field.name)
    return array


def _check_bounds(array: pa.Array, leaf: Leaf, name: str) -> None:
    for step in leaf.steps:
        array = unnested(array)[1] if step is None else child(array, step)
    if pa.types.is_decimal(array.type):
        array.validate(full=True)
        return
    assert leaf.bounds is not None
    lowest, highest = leaf.bounds
    extent = pc.min_max(array)
    if not extent["min"].is_valid:
        return
    if extent["min"].value < lowest or (highest is not None and extent["max"].value > highest):
        raise Declined(f"has a date or a time in {name!r} that Spark may read by another calendar")
