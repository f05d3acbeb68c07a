"""Scan a table of text once, to find malformed records and to classify the cells of each column."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from tensorspan.bridge.internal import Task, bytes_of, dictionary_encoded, in_chunks

from ..._config.settings import Data
from ..formulas import GUARDED
from ..passthrough_types import forms_of
from ..staging import CORRUPT
from ..table import PassthroughColumns, ReadRequest, map_partitions_json
from ..text.dialect import SPACES
from .kinds import CellKind, Spelling, kinds_of

# These cells count as missing values among numbers, times and booleans.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "?", "null", "nan", "\\n")
CONTROL = r"[\x00-\x08\x0a-\x1f]"
ODD_EDGES = rf'^[ \t]+"|^[ \t]*{CONTROL}|{CONTROL}[ \t]*$'
SHOWN_CHARACTERS = 200


@dataclass
class CellGroup:
    """The number of a column's cleaned cells that have one kind and spelling, and the first of them as an example."""

    kind: CellKind
    spelling: Spelling
    count: int
    example: str


@dataclass
class TextStats:
    """Mergeable statistics of a table of text. Columns are identified by their positions.

    `unclean` has the columns with spaces around a cell, or with a word for a missing value. `signs` names what was seen
    in any cell: "quotes", line "breaks", "undecoded" bytes, the "guards" of formulas, or "odd edges", which are a
    control character at either end or a quote after leading spaces. `forms` has the union of each column's
    `LiteralForm`s, if a command writes the columns with types.
    """

    corrupt: int = 0
    signs: set[str] = field(default_factory=set)
    unclean: set[int] = field(default_factory=set)
    cells: dict[int, list[CellGroup]] = field(default_factory=dict)  # in the order of their first rows
    forms: dict[int, int] = field(default_factory=dict)

    def add_forms(self, column: int, forms: int) -> None:
        self.forms[column] = self.forms.get(column, 0) | forms

    def add_cells(self, column: int, new: CellGroup) -> None:
        known = self.cells.setdefault(column, [])
        for cells in known:
            if (cells.kind, cells.spelling) == (new.kind, new.spelling):
                cells.count += new.count
                return
        known.append(new)

    def to_json(self) -> dict[str, Any]:
        cells = [[column, *asdict(group).values()] for column, known in self.cells.items() for group in known]
        return {
            "corrupt": self.corrupt,
            "signs": list(self.signs),
            "unclean": list(self.unclean),
            "cells": cells,
            "forms": list(self.forms.items()),
        }

    def add_json(self, other: dict[str, Any]) -> None:
        self.corrupt += other["corrupt"]
        self.signs.update(other["signs"])
        self.unclean.update(other["unclean"])
        for column, kind, spelling, count, example in other["cells"]:
            self.add_cells(column, CellGroup(CellKind(kind), Spelling(spelling), count, example))
        for column, forms in other["forms"]:
            self.add_forms(column, forms)


def missing_words(options: Data, as_text: bool = False) -> list[str]:
    """Return the lower-case cells that mean a missing value. With `as_text`, "NA" is a value: it may be Namibia."""
    usual = ("",) if as_text else MISSING
    return [*usual, *(word.lower() for word in options.missing)]


def compute_text_stats(frame: DataFrame, names: Sequence[str], request: ReadRequest, is_small: bool) -> TextStats:
    """Scan `frame`, which has `CORRUPT` and a column `r<i>` for each name.

    Spark checks only the columns that a query reads, so this reads all text columns.
    """
    texts = [position for position, (_, type) in enumerate(frame.dtypes[: len(names)]) if type == "string"]
    columns = [f"r{position}" for position in texts] or ["r0 IS NULL"]
    task = survey_task(texts, names, request)
    return merged_survey(map_partitions_json(frame.selectExpr(CORRUPT, *columns), task, is_small))


def survey_task(texts: Sequence[int], names: Sequence[str], request: ReadRequest) -> Task:
    """Return a task that computes statistics from batches of `CORRUPT` and the columns at the positions `texts`."""
    typed = {position for position in texts if request.types_column(names[position])}
    return functools.partial(_survey_partition, texts, typed, missing_words(request.options), request.carried)


def merged_survey(reports: Iterable[dict[str, Any]]) -> TextStats:
    survey = TextStats()
    for report in reports:
        survey.add_json(report)
    return survey


def _survey_partition(
    texts: Sequence[int],
    typed: set[int],
    missing: Sequence[str],
    carried: PassthroughColumns | None,
    batches: Iterable[pa.RecordBatch],
    _: int | None,
) -> str:
    survey = TextStats()
    for corrupt, *arrays in in_chunks(batches):
        survey.corrupt += len(corrupt) - corrupt.null_count
        if not texts:
            continue
        # The distinct values of all columns are processed as one array, so that each pattern is compiled only once.
        columns = [dictionary_encoded(array.drop_null().cast(pa.large_binary())) for array in arrays]
        cells = _decoded(pa.concat_arrays([column.values for column in columns]))
        counts = np.concatenate([column.counts() for column in columns])
        positions = np.repeat(texts, [len(column.values) for column in columns])
        survey.signs |= _signs(cells)
        if carried and pc.any(pc.match_substring_regex(cells, ODD_EDGES)).as_py():
            survey.signs.add("odd edges")

        cleaned = pc.utf8_trim(cells, SPACES)
        is_missing = _to_numpy(pc.is_in(pc.utf8_lower(cleaned), pa.array(missing, pa.large_string())))
        is_padded = _to_numpy(pc.binary_length(cleaned)) != _to_numpy(pc.binary_length(cells))
        survey.unclean.update(np.unique(positions[is_missing | is_padded]).tolist())
        used = ~is_missing & np.isin(positions, list(typed))
        _count_cells(survey, cleaned.filter(used), counts[used], positions[used])
        if carried and carried.format != "csv":
            filled = ~_to_numpy(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING, pa.large_string())))
            for pair in np.unique(positions[filled] << 32 | forms_of(cells.filter(filled))).tolist():
                survey.add_forms(*divmod(pair, 1 << 32))
    return json.dumps(survey.to_json())


def _decoded(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.large_string())
    except pa.ArrowInvalid:
        return pa.array([cell.decode(errors="replace") for cell in cells.to_pylist()], pa.large_string())


def _signs(cells: pa.Array) -> set[str]:
    text = bytes_of(cells)[1].tobytes().decode()
    is_seen = {
        "quotes": '"' in text,
        "breaks": "\n" in text,
        "undecoded": "\ufffd" in text,
        "guards": "'" in text and pc.any(pc.match_substring_regex(cells, GUARDED)).as_py(),
    }
    return {sign for sign, is_there in is_seen.items() if is_there}


def _count_cells(survey: TextStats, cells: pa.Array, counts: np.ndarray, positions: np.ndarray) -> None:
    """Classify distinct cells, and add them to the statistics. Each has its row count and its column's position."""
    kinds, spellings = kinds_of(cells)
    groups = dictionary_encoded(pa.array(positions << 32 | kinds << 8 | spellings))
    assert groups.codes is not None
    # Codes are numbered in order of first appearance, so this finds each group's first cell.
    firsts = np.searchsorted(np.maximum.accumulate(groups.codes), np.arange(len(groups.values)))
    for first, count in zip(firsts.tolist(), groups.counts(counts).tolist(), strict=True):
        example = cells[first].as_py()[:SHOWN_CHARACTERS]
        group = CellGroup(CellKind(int(kinds[first])), Spelling(int(spellings[first])), count, example)
        survey.add_cells(int(positions[first]), group)


def _to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
