"""Scan a table of text once, to count its malformed records and the kinds of cells in each column."""

from __future__ import annotations

import enum
import functools
import json
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from tensorspan.bridge._arrow.dictionary import dictionary_encoded, in_chunks
from tensorspan.bridge._arrow.lists import bytes_of
from tensorspan.bridge.internal import Task

from ..._config.settings import Data
from ..formulas import GUARDED
from ..sql import CORRUPT
from ..table import ReadRequest, map_partitions_json
from .kinds import MISSING_WORDS, SPACES, CellKind, Spelling, Trait, classify

CONTROL = r"[\x00-\x08\x0a-\x1f]"
ODD_EDGES = rf'^[ \t]+"|^[ \t]*{CONTROL}|{CONTROL}[ \t]*$'
EXAMPLE_LENGTH = 200


class Finding(enum.IntFlag):
    """Something in any cell of a table that affects how its files must be read."""

    QUOTES = enum.auto()
    LINE_BREAKS = enum.auto()
    UNDECODED_BYTES = enum.auto()
    GUARDED_FORMULAS = enum.auto()
    ODD_EDGES = enum.auto()  # a control character at either end, or a quote after leading spaces


@dataclass
class CellGroup:
    """The number of a column's cells that `classify` finds alike, and the first of them, trimmed, as an example."""

    kind: CellKind
    spelling: Spelling
    traits: Trait
    count: int
    example: str


@dataclass
class ColumnStats:
    """A column's groups of cells, in the order of their first rows."""

    groups: list[CellGroup] = field(default_factory=list)

    def add(self, new: CellGroup) -> None:
        for group in self.groups:
            if (group.kind, group.spelling, group.traits) == (new.kind, new.spelling, new.traits):
                group.count += new.count
                return
        self.groups.append(new)

    @property
    def needs_cleaning(self) -> bool:
        return any(group.traits & (Trait.PADDED | Trait.MISSING) for group in self.groups)

    @property
    def values(self) -> list[CellGroup]:
        """Return the groups whose cells aren't missing. The methods below describe only these."""
        return [group for group in self.groups if Trait.MISSING not in group.traits]

    @property
    def kinds(self) -> CellKind:
        """Return the kinds that occur, except `BLANK`, which fits every type."""
        return functools.reduce(operator.or_, (group.kind for group in self.values), CellKind(0)) & ~CellKind.BLANK

    @property
    def spellings(self) -> Spelling:
        return functools.reduce(operator.or_, (group.spelling for group in self.values), Spelling(0))

    def count(self, kinds: CellKind) -> int:
        return sum(group.count for group in self.values if group.kind & kinds)

    def example(self, kinds: CellKind) -> str:
        return next(group.example for group in self.values if group.kind & kinds)


@dataclass
class TextStats:
    """Statistics of a table of text. `columns` are by position, and are empty where the request has no use for them."""

    corrupt: int = 0  # the number of malformed records
    findings: Finding = field(default_factory=lambda: Finding(0))
    columns: defaultdict[int, ColumnStats] = field(default_factory=lambda: defaultdict(ColumnStats))

    def to_json(self) -> str:
        groups = []
        for position, column in self.columns.items():
            groups += [[position, *vars(group).values()] for group in column.groups]
        return json.dumps([self.corrupt, self.findings, groups])

    @classmethod
    def merged(cls, reports: Iterable[list]) -> TextStats:
        """Add up the statistics of partitions, each of which is a parsed result of `to_json`."""
        stats = cls()
        for corrupt, findings, groups in reports:
            stats.corrupt += corrupt
            stats.findings |= findings
            for position, kind, spelling, traits, count, example in groups:
                group = CellGroup(CellKind(kind), Spelling(spelling), Trait(traits), count, example)
                stats.columns[position].add(group)
        return stats


def missing_words(options: Data, in_text: bool = False) -> list[str]:
    """Return the lower-case cells that mean a missing value. With `in_text`, "NA" is a value: it may be Namibia."""
    usual = ("",) if in_text else MISSING_WORDS
    return [*usual, *(word.lower() for word in options.missing)]


def text_positions(frame: DataFrame, names: Sequence[str]) -> list[int]:
    """Return the positions of the user's columns that hold text. JSON also has columns of other types."""
    return [position for position, (_, type) in enumerate(frame.dtypes[: len(names)]) if type == "string"]


def compute_stats(frame: DataFrame, names: Sequence[str], request: ReadRequest, is_small: bool) -> TextStats:
    """Scan `frame`, which has `CORRUPT` and a column `r<i>` for each name.

    Spark checks only the columns that a query reads, so this reads all text columns.
    """
    positions = text_positions(frame, names)
    columns = [f"r{position}" for position in positions] or ["r0 IS NULL"]  # Spark refuses to read `CORRUPT` alone.
    task = stats_task(positions, names, request)
    return TextStats.merged(map_partitions_json(frame.selectExpr(CORRUPT, *columns), task, is_small))


def stats_task(positions: Sequence[int], names: Sequence[str], request: ReadRequest) -> Task:
    """Return a task that computes statistics from batches of `CORRUPT` and the text columns at `positions`."""
    writes_types = request.carried is not None and request.carried.format != "csv"
    classified = [position for position in positions if writes_types or request.cleans_column(names[position])]
    return _StatsTask(positions, classified, missing_words(request.options), request.carried is not None, writes_types)


@dataclass(frozen=True)
class _StatsTask:
    positions: Sequence[int]
    classified: Sequence[int]  # the positions that get `ColumnStats`
    missing_words: Sequence[str]
    checks_edges: bool
    checks_lossless: bool

    def __call__(self, batches: Iterable[pa.RecordBatch], partition: int | None) -> str:
        stats = TextStats()
        for corrupt, *arrays in in_chunks(batches):
            stats.corrupt += len(corrupt) - corrupt.null_count
            if not self.positions:
                continue
            # The distinct cells of all columns are processed as one array, so that each pattern is compiled only once.
            columns = [dictionary_encoded(array.drop_null().cast(pa.large_binary())) for array in arrays]
            cells = _decoded(pa.concat_arrays([column.values for column in columns]))
            counts = np.concatenate([column.counts() for column in columns])
            positions = np.repeat(self.positions, [len(column.values) for column in columns])

            stats.findings |= self._findings(cells)
            used = np.isin(positions, self.classified)
            for position, group in self._groups(cells.filter(pa.array(used)), counts[used], positions[used]):
                stats.columns[position].add(group)
        return stats.to_json()

    def _findings(self, cells: pa.Array) -> Finding:
        text = bytes_of(cells)[1].tobytes().decode()
        is_found = {
            Finding.QUOTES: '"' in text,
            Finding.LINE_BREAKS: "\n" in text,
            Finding.UNDECODED_BYTES: "\ufffd" in text,
            Finding.GUARDED_FORMULAS: "'" in text and _any_match(cells, GUARDED),
            Finding.ODD_EDGES: self.checks_edges and _any_match(cells, ODD_EDGES),
        }
        return Finding(sum(finding for finding in Finding if is_found[finding]))

    def _groups(self, cells: pa.Array, counts: np.ndarray, positions: np.ndarray) -> Iterator[tuple[int, CellGroup]]:
        """Classify distinct cells, each of which has a row count and its column's position, and group the alike."""
        kinds, spellings, traits = classify(cells, self.missing_words, self.checks_lossless)
        groups = dictionary_encoded(pa.array(positions << 32 | kinds << 16 | spellings << 8 | traits))
        assert groups.codes is not None
        # Codes are numbered in order of first appearance, so this finds each group's first cell.
        firsts = np.searchsorted(np.maximum.accumulate(groups.codes), np.arange(len(groups.values)))
        for first, count in zip(firsts.tolist(), groups.counts(counts).tolist(), strict=True):
            flags = CellKind(int(kinds[first])), Spelling(int(spellings[first])), Trait(int(traits[first]))
            example = cells[first].as_py().strip(SPACES)[:EXAMPLE_LENGTH]
            yield int(positions[first]), CellGroup(*flags, count, example)


def _decoded(cells: pa.Array) -> pa.Array:
    """Cast bytes to text. A Spark string may hold invalid UTF-8, which becomes U+FFFD."""
    try:
        return cells.cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.array([cell.decode(errors="replace") for cell in cells.to_pylist()], pa.large_string())


def _any_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
