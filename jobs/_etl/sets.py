"""Count and check the rows of the train, valid and test sets, and run steps over them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge.internal import (
    REPORT,
    ChunkStep,
    DictionaryColumn,
    PackedRows,
    ShufflePipeline,
    collect_reports,
    is_string,
    records,
    report,
)

from .._base.errors import JobError
from .._config.config import Config
from .labels import TargetColumns
from .pieces import Engine, Piece, SpilledTable
from .ranks import RowHashes, ranks_of
from .split import LEFT_OUT, NAMES, NO_TIME, TEST, TRAIN, VALID, Splitter, Stratum

# `rows` and `positives` have a count for each set, of the rows that have that label. Label -1 stands for all rows.
COUNTS = np.dtype([("label", "i8"), ("rows", "i8", LEFT_OUT + 1), ("positives", "i8", LEFT_OUT + 1)])
ALL_ROWS = -1
RANK = np.dtype([("rank", "i8")])

# Each set's counts of rows and positives: first for all rows, then for each label's rows if there are several labels.
Counts = list[dict[str, np.ndarray]]


class SetSize(NamedTuple):
    rows: int
    positives: int | None


class PieceRows(NamedTuple):
    """The rows of one piece: their columns, their targets, and each row's set and hashes."""

    columns: dict[str, DictionaryColumn]
    targets: dict[str, np.ndarray]
    sets: np.ndarray
    hashes: RowHashes
    piece: Piece

    @property
    def ranks(self) -> np.ndarray:
        return self.hashes.shared_by(1)


class SplitTable(NamedTuple):
    """A spilled table, with its target columns and the rule that assigns its rows to sets."""

    table: SpilledTable
    targets: TargetColumns
    splitter: Splitter
    counted_rows: int  # the number of rows with a weight above 0

    def rows_of(self, piece: Piece) -> PieceRows:
        columns = self.table.read(piece)
        targets = self.targets.values(columns, piece.rows)
        ranks = ranks_of(self.table.folder, piece)
        sets = self.splitter.sets(columns, ranks, targets["label"])
        sets[self.targets.weights(columns, piece.rows) == 0] = LEFT_OUT
        return PieceRows(columns, targets, sets, ranks, piece)


@dataclass(frozen=True)
class DataSplits:
    """The tables whose rows make up the train, valid and test sets. The first table has the training rows."""

    engine: Engine
    tables: Sequence[SplitTable]

    def flow(self, step: Callable[[PieceRows], Iterable[PackedRows]], dtype: np.dtype) -> ShufflePipeline:
        """Return a flow that calls `step` on the rows of each piece, and gives records of `dtype`."""
        items = [(table, piece) for table in self.tables for piece in table.table.pieces]
        return self.engine.flow(items, functools.partial(_on_rows, step), dtype)

    @property
    def first(self) -> DataSplits:
        """Return these splits with only the first table."""
        return replace(self, tables=self.tables[:1])

    def with_splitter(self, splitter: Splitter) -> DataSplits:
        """Return the sets in which the first table is split by another rule."""
        first, *others = self.tables
        return replace(self, tables=[first._replace(splitter=splitter), *others])


def _on_rows(step: Callable[[PieceRows], Iterable[PackedRows]], item: tuple[SplitTable, Piece]) -> Iterable[PackedRows]:
    table, piece = item
    return step(table.rows_of(piece))


@dataclass(frozen=True)
class TrainingChunks:
    """The training rows, in the form in which `fit_chunks` reads them to fit the features."""

    sets: DataSplits
    table_fields: Mapping[str, pa.Field]

    @property
    def buckets(self) -> int:
        return self.sets.engine.buckets

    def fields(self, columns: Sequence[str]) -> dict[str, pa.Field]:
        return {name: self.table_fields[name] for name in columns}

    def flow(self, columns: Sequence[str], step: ChunkStep, dtype: np.dtype) -> ShufflePipeline:
        return self.sets.first.flow(functools.partial(_on_training_rows, step, columns), dtype)


def _on_training_rows(step: ChunkStep, names: Sequence[str], rows: PieceRows) -> Iterator[PackedRows]:
    if len(training := np.flatnonzero(rows.sets == TRAIN)):
        yield from step({name: rows.columns[name].take(training) for name in names})


def stratify_and_count(sets: DataSplits, config: Config) -> tuple[DataSplits, Counts]:
    """Count the sets' rows. If a split by rank left a set without a class, stratify that class where possible.

    Returns the splits and their counts. Raises `JobError` if a row lacks its time, or if the training set is unusable.
    """
    targets = sets.tables[0].targets
    counts = counts_of(sets)
    if without_time := counts[0]["rows"][NO_TIME]:
        raise _no_time(sets, config, without_time)
    splitter = sets.tables[0].splitter
    split_off = len(NAMES) if _has_test_set(config) and splitter.has_own_test else TEST
    if splitter.is_by_rank and (lacking := _lacking_strata(targets, counts[1:] or counts, split_off)):
        strata = [stratum._replace(starts=_starts_of(stratum, sets, split_off)) for stratum in lacking]
        sets = sets.with_splitter(replace(splitter, strata=tuple(own for own in strata if own.starts)))
        counts = counts_of(sets)
    _checked_sizes(targets, counts, NAMES[:VALID])
    return sets, counts


def sizes_of(sets: DataSplits, counts: Counts, config: Config) -> dict[str, SetSize]:
    """Return the sizes of the sets that the config asks for. Raises `JobError` if one is empty or lacks a class."""
    return _checked_sizes(sets.tables[0].targets, counts, NAMES if _has_test_set(config) else NAMES[:TEST])


def _checked_sizes(targets: TargetColumns, all_counts: Counts, names: Sequence[str]) -> dict[str, SetSize]:
    counts, *by_label = all_counts
    has_classes = targets.is_binary
    sizes = {}
    for index, name in enumerate(names):
        sizes[name] = SetSize(int(counts["rows"][index]), int(counts["positives"][index]) if has_classes else None)
        _check_size(f"the {name} set", sizes[name])
        for label, label_counts in zip(targets.labels, by_label, strict=False):
            positives = int(label_counts["positives"][index]) if label.want == "text" else None
            _check_size(
                f"for the label {label.name!r}, the {name} set", SetSize(int(label_counts["rows"][index]), positives)
            )
    return sizes


def counts_of(sets: DataSplits) -> Counts:
    found = np.concatenate([part.rows for part in sets.flow(_count_rows, COUNTS).collect()])
    by_label = [found[found["label"] == label] for label in np.unique(found["label"])]
    return [{field: own[field].sum(axis=0) for field in ("rows", "positives")} for own in by_label]


def _count_rows(rows: PieceRows) -> Iterator[PackedRows]:
    """Count a piece's rows and positives in each set, as `COUNTS` records."""

    def counted(label: int, is_present: np.ndarray | slice, is_positive: np.ndarray | slice) -> PackedRows:
        present, positives = (
            np.bincount(rows.sets[selected], minlength=LEFT_OUT + 1) for selected in (is_present, is_positive)
        )
        return PackedRows(records(COUNTS, 1, label=label, rows=present, positives=positives), np.zeros(1, np.int32))

    labels = rows.targets["label"]
    yield counted(ALL_ROWS, slice(None), labels == 1 if labels.ndim == 1 else slice(0))
    for index, column in enumerate(labels.T if labels.ndim == 2 else ()):
        yield counted(index, ~np.isnan(column), column == 1)


def _lacking_strata(targets: TargetColumns, by_label: Counts, sets: int) -> list[Stratum]:
    """Return a stratum for each binary class, and each other label, that has no row in one of the first `sets` sets."""
    lacking = []
    for index, counts in enumerate(by_label):
        rows = counts["rows"][:sets]
        positives = counts["positives"][:sets]
        if targets.labels and targets.labels[index].want == "text":
            lacking += [
                Stratum(index, code)
                for code, class_rows in enumerate((rows - positives, positives))
                if not class_rows.all()
            ]
        elif not rows.all():
            lacking.append(Stratum(index, None))
    return lacking


def _starts_of(stratum: Stratum, sets: DataSplits, split_off: int) -> tuple[int, ...]:
    """Return the rank cut-offs that give each set its share of a stratum's rows, or () if there are too few rows."""
    splitter = sets.tables[0].splitter
    parts = sets.first.flow(functools.partial(_ranks_in, stratum, splitter.copies), RANK).collect()
    ranks = np.unique(np.concatenate([records(RANK, 0), *(part.rows for part in parts)])["rank"])
    held_out = [max(1, round(share * len(ranks))) for share in splitter.shares[: split_off - 1]]
    training = len(ranks) - sum(held_out)
    return tuple(ranks[np.cumsum([training, *held_out[:-1]])].tolist()) if training >= 1 else ()


def _ranks_in(stratum: Stratum, copies: int, rows: PieceRows) -> Iterator[PackedRows]:
    ranks = rows.hashes.shared_by(copies)[stratum.rows(rows.targets["label"]) & (rows.sets != LEFT_OUT)]
    yield PackedRows(records(RANK, len(ranks), rank=ranks), np.zeros(len(ranks), np.int32))


def _no_time(sets: DataSplits, config: Config, rows: int) -> JobError:
    """Build the error for rows whose time is missing or unreadable, with an example if there is one."""
    splitter = sets.tables[0].splitter
    where = f"the split's column {config.split.time!r}"
    examples = collect_reports(sets.first.flow(functools.partial(_unreadable_time, splitter.column or ""), REPORT))
    if not examples:
        return JobError(f"{where} is missing in {rows:,} row(s). Fill it in.")
    expected = "a time such as 2024-01-31" if splitter.starts[0].is_time else "a number"
    return JobError(
        f"{where} must hold {expected}, like its cut-off, and doesn't in {rows:,} row(s), such as "
        f'{min(examples).decode()}. Name its pattern with date_format under [data], such as "d/M/yyyy", or cast it.'
    )


def _unreadable_time(column: str, rows: PieceRows) -> Iterator[PackedRows]:
    values = rows.columns[column].take(np.flatnonzero(rows.sets == NO_TIME)).rows()
    if is_string(values.type) and len(texts := values.drop_null()):
        yield report(f"{texts.sort()[0].as_py()!r:.100}")


def _has_test_set(config: Config) -> bool:
    if config.data.test or config.data.valid:
        return bool(config.data.test)
    if config.split.time:
        return config.split.test is not None
    return config.split.shares[1] > 0


def _check_size(where: str, size: SetSize) -> None:
    if size.positives is not None and not 0 < size.positives < size.rows:
        problem = f"{size.rows:,} row(s), {size.positives:,} of them positive, and needs both classes"
    elif not size.rows:
        problem = "no rows"
    else:
        return
    raise JobError(f"{where} has {problem}. Give more data, or change [split] in the config.")
