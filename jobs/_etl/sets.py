"""Count and check the rows of the train, valid and test sets, and run steps over them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.dictionary import DictionaryColumn
from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._exchange.pipeline import ShufflePipeline, StepOutput

from .._base.errors import JobError
from .._config.config import Config
from .labels import TargetColumns
from .pieces import Engine, Piece, SpilledTable
from .ranks import RowHashes, ranks_of
from .split import LEFT_OUT, NAMES, NO_TIME, TEST, TRAIN, VALID, Splitter, Stratum

T = TypeVar("T")
ColumnsStep = Callable[[Mapping[str, DictionaryColumn]], Iterable[StepOutput]]


class SetCounts(NamedTuple):
    """The numbers of rows and of positives, each indexed by the constants from `TRAIN` to `LEFT_OUT`."""

    rows: np.ndarray
    positives: np.ndarray

    def size_of(self, set_index: int, is_binary: bool) -> SetSize:
        return SetSize(int(self.rows[set_index]), int(self.positives[set_index]) if is_binary else None)


Counts = list[SetCounts]  # first of all rows, then of the rows that have each label, if there are several labels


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

    def pipeline(self, step: Callable[[PieceRows], Iterable[StepOutput]]) -> ShufflePipeline:
        """Start a pipeline that runs `step` on the rows of each piece."""
        return self.engine.pipeline(self._pieces(), functools.partial(_on_rows, step))

    def map(self, function: Callable[[PieceRows], T]) -> list[T]:
        """Return the result of `function` for the rows of each piece, as `Engine.map` does."""
        return self.engine.map(self._pieces(), functools.partial(_on_rows, function))

    def _pieces(self) -> list[tuple[SplitTable, Piece]]:
        return [(table, piece) for table in self.tables for piece in table.table.pieces]

    @property
    def first(self) -> DataSplits:
        """Return these splits with only the first table."""
        return replace(self, tables=self.tables[:1])

    def with_splitter(self, splitter: Splitter) -> DataSplits:
        """Return the sets in which the first table is split by another rule."""
        first, *others = self.tables
        return replace(self, tables=[first._replace(splitter=splitter), *others])


def _on_rows(function: Callable[[PieceRows], T], item: tuple[SplitTable, Piece]) -> T:
    table, piece = item
    return function(table.rows_of(piece))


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

    def pipeline(self, columns: Sequence[str], step: ColumnsStep) -> ShufflePipeline:
        return self.sets.first.pipeline(functools.partial(_on_training_rows, step, columns))


def _on_training_rows(step: ColumnsStep, names: Sequence[str], rows: PieceRows) -> Iterator[StepOutput]:
    training = np.flatnonzero(rows.sets == TRAIN)
    if len(training):
        yield from step({name: rows.columns[name].take(training) for name in names})


def stratify_and_count(sets: DataSplits, config: Config) -> tuple[DataSplits, Counts]:
    """Count the sets' rows. If a split by rank left a set without a class, stratify that class where possible.

    Returns the splits and their counts. Raises `JobError` if a row lacks its time, or if the training set is unusable.
    """
    targets = sets.tables[0].targets
    counts = counts_of(sets)
    rows_without_time = counts[0].rows[NO_TIME]
    if rows_without_time:
        raise _missing_time_error(sets, config, rows_without_time)
    splitter = sets.tables[0].splitter
    set_count = 3 if _has_test_set(config) and splitter.has_own_test else 2
    lacking = _lacking_strata(targets, counts[1:] or counts, set_count)
    if splitter.is_by_rank and lacking:
        strata = [stratum._replace(starts=_rank_cut_offs(stratum, sets, set_count)) for stratum in lacking]
        sets = sets.with_splitter(replace(splitter, strata=tuple(stratum for stratum in strata if stratum.starts)))
        counts = counts_of(sets)
    _checked_sizes(targets, counts, NAMES[:VALID])
    return sets, counts


def sizes_of(sets: DataSplits, counts: Counts, config: Config) -> dict[str, SetSize]:
    """Return the sizes of the sets that the config asks for. Raises `JobError` if one is empty or lacks a class."""
    return _checked_sizes(sets.tables[0].targets, counts, NAMES if _has_test_set(config) else NAMES[:TEST])


def _checked_sizes(targets: TargetColumns, all_counts: Counts, names: Sequence[str]) -> dict[str, SetSize]:
    counts, *by_label = all_counts
    sizes = {}
    for index, name in enumerate(names):
        sizes[name] = counts.size_of(index, targets.is_binary)
        _check_size(f"the {name} set", sizes[name])
        for label, label_counts in zip(targets.labels, by_label, strict=False):
            size = label_counts.size_of(index, is_binary=label.want == "text")
            _check_size(f"for the label {label.name!r}, the {name} set", size)
    return sizes


def counts_of(sets: DataSplits) -> Counts:
    return [SetCounts(*counts) for counts in np.sum(sets.map(_count_rows), axis=0)]


def _count_rows(rows: PieceRows) -> np.ndarray:
    """Return a piece's `Counts` as one array."""

    def by_set(sets: np.ndarray) -> np.ndarray:
        return np.bincount(sets, minlength=LEFT_OUT + 1)

    labels = rows.targets["label"]
    if labels.ndim == 1:
        return np.array([[by_set(rows.sets), by_set(rows.sets[labels == 1])]])
    of_all_rows = [by_set(rows.sets), np.zeros(LEFT_OUT + 1, np.int64)]
    by_label = [[by_set(rows.sets[~np.isnan(column)]), by_set(rows.sets[column == 1])] for column in labels.T]
    return np.array([of_all_rows, *by_label])


def _lacking_strata(targets: TargetColumns, by_label: Counts, set_count: int) -> list[Stratum]:
    """Return a stratum for each binary class, and each other label, that one of the first `set_count` sets lacks."""
    lacking = []
    for index, counts in enumerate(by_label):
        rows = counts.rows[:set_count]
        positives = counts.positives[:set_count]
        if targets.labels and targets.labels[index].want == "text":
            for code, class_rows in enumerate((rows - positives, positives)):
                if not class_rows.all():
                    lacking.append(Stratum(index, code))
        elif not rows.all():
            lacking.append(Stratum(index, None))
    return lacking


def _rank_cut_offs(stratum: Stratum, sets: DataSplits, set_count: int) -> tuple[int, ...]:
    """Return the rank cut-offs that give each set its share of a stratum's rows, or () if there are too few rows."""
    splitter = sets.tables[0].splitter
    ranks = np.unique(np.concatenate(sets.first.map(functools.partial(_ranks_in, stratum, splitter.copies))))
    held_out = [max(1, round(share * len(ranks))) for share in splitter.shares[: set_count - 1]]
    training = len(ranks) - sum(held_out)
    if training < 1:
        return ()
    return tuple(ranks[np.cumsum([training, *held_out[:-1]])].tolist())


def _ranks_in(stratum: Stratum, copies: int, rows: PieceRows) -> np.ndarray:
    is_in_stratum = stratum.rows(rows.targets["label"]) & (rows.sets != LEFT_OUT)
    return rows.hashes.shared_by(copies)[is_in_stratum]


def _missing_time_error(sets: DataSplits, config: Config, rows: int) -> JobError:
    """Build the error for rows whose time is missing or unreadable, with an example if there is one."""
    splitter = sets.tables[0].splitter
    where = f"the split's column {config.split.time!r}"
    by_piece = sets.first.map(functools.partial(_unreadable_time, splitter.column or ""))
    examples = [example for example in by_piece if example is not None]
    if not examples:
        return JobError(f"{where} is missing in {rows:,} row(s). Fill it in.")
    expected = "a time such as 2024-01-31" if splitter.starts[0].is_time else "a number"
    return JobError(
        f"{where} must hold {expected}, like its cut-off, and doesn't in {rows:,} row(s), such as "
        f'{min(examples)}. Name its pattern with date_format under [data], such as "d/M/yyyy", or cast it.'
    )


def _unreadable_time(column: str, rows: PieceRows) -> str | None:
    """Quote one of a piece's texts that can't be read as a time, if there is any."""
    values = rows.columns[column].take(np.flatnonzero(rows.sets == NO_TIME)).rows().drop_null()
    if not is_string(values.type) or not len(values):
        return None
    return f"{values.sort()[0].as_py()!r:.100}"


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
