"""Serialize columns of numbers and of lists of numbers to one byte string per row. Numbers have 4 or 8 bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow.lists import binary_of, bytes_of
from .._arrow.ragged import Part, Ragged, concatenated_ranges, offsets_of

WORD = np.dtype(np.uint32)


def pack_rows(columns: Sequence[Part]) -> pa.Array:
    """Serialize each row: first a head with its fixed-size values and list lengths, then the lists' items."""
    count = columns[0].rows
    heads = np.empty(count, _head_dtype(columns))
    lists = []
    for name, column in zip(heads.dtype.names or (), columns, strict=True):
        if isinstance(column, Ragged) and column.offsets:
            (offsets,) = column.offsets
            heads[name] = np.diff(offsets)
            lists.append(binary_of(offsets * column.dtype.itemsize, np.ascontiguousarray(column.values)))
        else:
            column.write_values(heads[name])
    packed = binary_of(np.arange(count + 1) * heads.itemsize, heads)
    return pc.binary_join_element_wise(packed, *lists, pa.scalar(b"", pa.large_binary())) if lists else packed


def unpack_rows(packed: pa.Array, like: Sequence[Ragged]) -> list[Ragged]:
    """Invert `pack_rows`. `like` has columns of the same types and shapes, and may have no rows."""
    dtype = _head_dtype(like)
    edges, data = bytes_of(packed)
    words = data.view(WORD)
    positions = edges[:-1] // WORD.itemsize
    head_words = dtype.itemsize // WORD.itemsize
    has_lists = any(column.offsets for column in like)
    heads = (words[positions[:, None] + np.arange(head_words)].reshape(-1) if has_lists else words).view(dtype)
    positions = positions + head_words
    columns = []
    for name, column in zip(dtype.names or (), like, strict=True):
        if column.offsets:
            list_words = heads[name].astype(np.int64) * (column.dtype.itemsize // WORD.itemsize)
            columns.append(
                Ragged(words[concatenated_ranges(positions, list_words)].view(column.dtype), (offsets_of(heads[name]),))
            )
            positions = positions + list_words
        else:
            columns.append(Ragged(np.ascontiguousarray(heads[name])))
    return columns


def head_bytes(columns: Sequence[Part]) -> int:
    return _head_dtype(columns).itemsize


def _head_dtype(columns: Sequence[Part]) -> np.dtype:
    return np.dtype([("", np.int32, ()) if c.offsets else ("", c.dtype, c.shape[1:]) for c in columns])
