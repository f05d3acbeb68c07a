"""Turn a text file's cells into the typed columns that a model reads, and those that a command copies to its output."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from ..._artifacts.records import CsvOptions
from ..formulas import GUARDED
from ..sql import CORRUPT, literal
from ..table import ReadRequest
from .kinds import ANY_TIME, NUMBERS, SPACES, CellKind, Spelling
from .stats import ColumnStats, Finding, TextStats, missing_words, text_positions
from .type_inference import TextColumn, TypeInferrer, lossless_type

MIN_ROWS_ABOVE_A_TOTAL = 10


@dataclass(frozen=True)
class TextTable:
    """CSV or JSON files as Spark has parsed them. `frame` has `r0`, `r1`, ..., `CORRUPT` and, if asked for, `place`."""

    frame: DataFrame
    names: Sequence[str]
    stats: TextStats
    delimiter: str | None = None  # None for JSON
    numbers_as_text: Sequence[str] = ()  # the keys of JSON numbers that a double would have rounded


def typed_columns(table: TextTable, request: ReadRequest) -> tuple[DataFrame, CsvOptions]:
    """Add a typed column `c<i>` for each `r<i>`, as `Table` describes. Also return how the cells were written."""
    positions = text_positions(table.frame, table.names)
    typed_positions = [position for position in positions if request.types_column(table.names[position])]
    if request.carried is None and not request.options.keep_totals:
        for position in typed_positions:
            table = _without_row_of_totals(table, position, request)
    cleaned = [f"{_cell_to_read(table, position, request)} AS c{position}" for position in range(len(table.names))]
    frame = table.frame.drop(CORRUPT).selectExpr(*cleaned, "*")

    columns = {
        position: TextColumn(table.names[position], f"c{position}", table.stats.columns[position])
        for position in typed_positions
    }
    inferrer = TypeInferrer(frame, list(columns.values()), request, table.delimiter)
    outputs = {name: name for name in frame.columns}
    for position in positions:
        typed = inferrer.typed(columns[position]) if position in columns else None
        in_text = request.keeps_missing_words(table.names[position])
        outputs[f"c{position}"] = typed or _cell_to_read(table, position, request, in_text)
        if request.carried is not None:
            outputs[f"r{position}"] = _cell_to_write(table, position, request, typed)

    csv_options = dataclasses.replace(
        request.habits,
        decimal_marks=inferrer.decimal_marks,
        numbered_categories=inferrer.numbered_categories,
        delimiter=table.delimiter,
    )
    return frame.selectExpr(*(f"{sql} AS {name}" for name, sql in outputs.items())), csv_options


def _cell_to_read(table: TextTable, position: int, request: ReadRequest, in_text: bool = False) -> str:
    """Return SQL for a cell as the model reads it: trimmed, and null if it is a word for a missing value."""
    # A run that was trained with the guarding apostrophes left on its formulas must still get them.
    cell = f"r{position}" if request.habits.missing_words_in_text else _unguarded(table, position)
    if not table.stats.columns[position].needs_cleaning or not request.cleans_column(table.names[position]):
        return cell
    words = ", ".join(map(literal, missing_words(request.options, in_text)))
    return f"IF(lower({_trimmed(cell)}) IN ({words}), NULL, {_trimmed(cell)})"


def _cell_to_write(table: TextTable, position: int, request: ReadRequest, typed: str | None) -> str:
    """Return SQL for a cell of the output. `typed` is SQL for the value that the model reads, or None for text."""
    assert request.carried is not None
    name = table.names[position]
    stats = table.stats.columns[position]
    is_json_string = table.delimiter is None and name not in table.numbers_as_text
    if request.carried.format == "csv" or is_json_string:
        return _unguarded(table, position)
    if type := lossless_type(stats, request.carried.has_times):
        return f"try_cast(r{position} AS {type})"
    # The model reads "9,50" as a number and not as an id, so its spelling needn't be kept. Its digits must be.
    could_lose_digits = stats.kinds & CellKind.CODE or stats.spellings & (Spelling.LONG_WHOLE | Spelling.PHONE)
    if typed is not None and request.wants[name] == "number" and not could_lose_digits:
        return typed
    return _unguarded(table, position)


def _without_row_of_totals(table: TextTable, position: int, request: ReadRequest) -> TextTable:
    """Leave out the one row that says "Total" in a column of numbers or times, as a spreadsheet's last row does."""
    stats = table.stats.columns[position]
    if stats.count(CellKind.TOTAL) != 1 or stats.count(~CellKind.TOTAL) < MIN_ROWS_ABOVE_A_TOTAL:
        return table
    if stats.kinds not in NUMBERS | ANY_TIME | CellKind.TOTAL:
        return table
    total = next(group for group in stats.values if group.kind == CellKind.TOTAL)
    word = total.example
    request.console.note(f"left out the row of totals, which has {word!r} in column {table.names[position]!r}.")
    frame = table.frame.where(f"NOT ({_trimmed(f'r{position}')} <=> {literal(word)})")
    others = ColumnStats([group for group in stats.groups if group is not total])
    columns = table.stats.columns | {position: others}
    return dataclasses.replace(table, frame=frame, stats=dataclasses.replace(table.stats, columns=columns))


def _unguarded(table: TextTable, position: int) -> str:
    """Return SQL for a CSV cell without the apostrophe that guards a formula."""
    if table.delimiter is None or Finding.GUARDED_FORMULAS not in table.stats.findings:
        return f"r{position}"
    return f"regexp_replace(r{position}, {literal(GUARDED)}, '$1')"


def _trimmed(cell: str) -> str:
    return f"btrim({cell}, {literal(SPACES)})"
