"""Give each row a rank: a uniformly distributed hash that depends only on the row's content.

Equal rows are numbered from 1: content = xxhash64(labels, each column's key), and rank = xxhash64(content, number). A
row's set follows from its rank. A warm start must find every row in the set where its parent had it, so a change to
this rule needs a field in the recipe, such as `splits_by_weight`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.categories import value_keys
from tensorspan.bridge._arrow.dictionary import DictionaryColumn, dictionary_encoded
from tensorspan.bridge._base.hashing import hash_ints, hash_longs, mix, seeds
from tensorspan.bridge._base.storage import Folder
from tensorspan.bridge._exchange.packed import (
    PackedRows,
    group_pairs,
    pair_keys,
    range_partition,
    records,
    split_by_bucket,
)
from tensorspan.bridge._exchange.pipeline import Report, StepOutput

from .labels import TargetColumns
from .pieces import Engine, Piece, SpilledTable

# `inputs` is a second hash, which leaves out the labels if they have few values. It also tells apart different rows
# whose `content` hashes collide. `first` is the index of the piece's first row with the same content and weight.
ROW = np.dtype([("content", "u8"), ("inputs", "u8"), ("first", "i4"), ("copy", "i4")])
DISTINCT = np.dtype(
    [("content", "u8"), ("inputs", "u8"), ("weight", "f8"), ("first", "i4"), ("copies", "i4"), ("piece", "i4")]
)
# For a row of a piece, `copies` counts the equal rows that are numbered before that piece's own.
EARLIER = np.dtype([("first", "i8"), ("copies", "i8")])


class RowHashSpec(NamedTuple):
    """A spilled table, and the columns and targets that go into its rows' hashes."""

    table: SpilledTable
    columns: Sequence[str]
    targets: TargetColumns
    hashes_weight: bool = False


class DuplicateCounts(NamedTuple):
    """Counts of a table's rows and its distinct rows. The two `_inputs` counts ignore labels that have few values."""

    rows: int
    distinct: int
    distinct_inputs: int
    repeated_inputs: int


class RowHashes(NamedTuple):
    """The hashes of a piece's rows. `copies` numbers equal rows, and `ties` orders different rows of equal rank."""

    content: np.ndarray
    copies: np.ndarray
    ties: np.ndarray

    def shared_by(self, copies: int) -> np.ndarray:
        """Return the rows' int64 ranks, where each block of `copies` equal rows shares one rank."""
        numbers = (self.copies - 1) // copies + 1
        return hash_ints(numbers, hash_longs(self.content, seeds(len(numbers)))).view(np.int64)


def rank_rows(engine: Engine, spec: RowHashSpec) -> DuplicateCounts:
    """Hash and number all rows, store the results beside each piece for `ranks_of`, and count the duplicates."""
    pieces = list(enumerate(spec.table.pieces))
    pipeline = engine.pipeline(pieces, functools.partial(_number_copies, spec, engine.buckets))
    pipeline = pipeline.shuffled(DISTINCT, _count_earlier_copies)
    pipeline = pipeline.shuffled(EARLIER, functools.partial(_store_earlier, spec.table))
    counts = pipeline.collect_reports()["duplicates"]
    return DuplicateCounts(*np.sum(counts, axis=0).tolist())


def ranks_of(folder: Folder, piece: Piece) -> RowHashes:
    """Read the hashes that `rank_rows` stored for a piece."""
    rows = np.frombuffer(folder.read(f"{piece.file}.rows"), ROW)
    copies = rows["copy"].astype(np.int64)
    if folder.exists(f"{piece.file}.earlier"):
        earlier = np.frombuffer(folder.read(f"{piece.file}.earlier"), EARLIER)
        by_first = np.zeros(len(rows), np.int64)
        by_first[earlier["first"]] = earlier["copies"]
        copies += by_first[rows["first"]]
    return RowHashes(rows["content"], copies, rows["inputs"])


def _number_copies(spec: RowHashSpec, buckets: int, item: tuple[int, Piece]) -> Iterator[PackedRows]:
    """Number the copies within a piece, and send its distinct rows to the shuffle."""
    index, piece = item
    columns = spec.table.read(piece)
    hashes, inputs = _hashes(spec, columns, piece.rows)
    weights = spec.targets.weights(columns, piece.rows)

    order, starts = group_pairs(hashes, pair_keys(inputs, weights.view(np.uint64)))
    copies = np.diff(starts, append=piece.rows)
    firsts = np.minimum.reduceat(order, starts)
    rows = records(ROW, piece.rows, content=hashes, inputs=inputs)
    rows["first"][order] = np.repeat(firsts, copies)
    rows["copy"][order] = np.arange(1, piece.rows + 1) - np.repeat(starts, copies)
    spec.table.folder.publish(f"{piece.file}.rows", rows.tobytes())
    spec.table.folder.discard(f"{piece.file}.earlier")  # The table may have been ranked by other columns before.

    counted = weights[firsts] > 0
    firsts = firsts[counted]
    fields = {"content": hashes[firsts], "inputs": inputs[firsts], "weight": weights[firsts]}
    distinct = records(DISTINCT, len(firsts), **fields, first=firsts, copies=copies[counted], piece=index)
    yield PackedRows(distinct, range_partition(distinct["inputs"], buckets))


def _hashes(spec: RowHashSpec, columns: dict[str, DictionaryColumn], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `content` and `inputs` hashes, as uint64."""
    targets = spec.targets.values(columns, rows)
    hashes = seeds(rows)
    for label in targets.pop("label").reshape(rows, -1).T:
        label_keys = label.astype(np.int64) if label.dtype == bool else _keys_of_numbers(label)
        hashes = hash_longs(label_keys, hashes)
    inputs = np.zeros(rows, np.uint64) if spec.targets.has_few_values else hashes
    if not spec.hashes_weight:
        targets.pop("weight", None)

    def each_column() -> Iterator[np.ndarray]:
        yield from (columns[name].row_keys() for name in spec.columns)
        yield from map(_keys_of_numbers, targets.values())

    for keys in each_column():
        hashes = hash_longs(keys, hashes)
        inputs = pair_keys(keys.view(np.uint64), inputs)
    return hashes, mix(inputs)


def _keys_of_numbers(numbers: np.ndarray) -> np.ndarray:
    distinct = dictionary_encoded(pa.array(numbers))
    return distinct.by_row(value_keys(distinct.values).fill_null(0).to_numpy())


def _count_earlier_copies(parts: Iterable[PackedRows]) -> Iterator[StepOutput]:
    """For each piece's distinct rows, count the copies that are numbered first: lighter ones, then earlier pieces'.

    The results go to the bucket of their piece, and the fields of `DuplicateCounts` are reported.
    """
    for part in parts:
        order, starts = group_pairs(part.rows["content"], part.rows["inputs"])
        yield Report("duplicates", tuple(_count_duplicates(part.rows, order, starts)))

        group_sizes = np.diff(starts, append=len(order))
        repeated = part.rows.take(order[np.repeat(group_sizes > 1, group_sizes)])
        group_sizes = group_sizes[group_sizes > 1]
        groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
        repeated = repeated.take(np.lexsort((repeated["piece"], repeated["weight"], groups)))
        # This is an exclusive cumulative sum of the copies, which starts again in each group.
        before = np.cumsum(repeated["copies"], dtype=np.int64) - repeated["copies"]
        before -= np.repeat(before[np.cumsum(group_sizes) - group_sizes], group_sizes)
        earlier = records(EARLIER, len(repeated), first=repeated["first"], copies=before)
        yield PackedRows(earlier, repeated["piece"].copy()).take(np.flatnonzero(before))


def _count_duplicates(rows: np.ndarray, order: np.ndarray, starts: np.ndarray) -> DuplicateCounts:
    """Count the duplicates among `rows`. `order` groups equal contents, and `starts` has each group's first index."""
    copies = np.add.reduceat(rows["copies"].take(order), starts, dtype=np.int64)
    inputs = rows["inputs"].take(order[starts])
    by_value = np.sort(inputs)
    is_second = by_value[1:] == by_value[:-1]
    repeated = np.union1d(by_value[1:][is_second], inputs[copies > 1])
    return DuplicateCounts(int(copies.sum()), len(starts), len(starts) - int(is_second.sum()), len(repeated))


def _store_earlier(table: SpilledTable, parts: Iterable[PackedRows]) -> list[StepOutput]:
    """Write each piece's counts of earlier copies beside it."""
    for index, part in split_by_bucket(parts):
        table.folder.publish(f"{table.pieces[index].file}.earlier", part.rows.tobytes())
    return []
