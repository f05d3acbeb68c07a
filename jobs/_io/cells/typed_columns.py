"""Turn a text file's cells into the typed columns that a model reads, and those that a command copies to its output."""

from __future__ import annotations

import dataclasses

from pyspark.sql import DataFrame

from ..._artifacts.records import CsvOptions
from ..formulas import GUARDED
from ..passthrough_types import LiteralForm, exact_type
from ..staging import literal
from ..table import ReadRequest
from ..text.read import TextTable
from .kinds import ANY_TIME, NUMBERS, CellKind, Spelling
from .stats import missing_words
from .type_inference import TypeInferrer, cleaned

ROWS_ABOVE_A_TOTAL = 10


def typed_columns(text: TextTable, request: ReadRequest) -> tuple[DataFrame, CsvOptions]:
    """Add a typed column `c<i>` for each `r<i>`, as `Table` describes. Also return how the files were written."""
    if request.carried is None and not request.options.keep_totals:
        text = _without_totals(text, request)
    raw = text.frame.columns
    texts = [index for index, (_, type) in enumerate(text.frame.dtypes[: len(text.names)]) if type == "string"]
    read = [_cell_to_read(text, index, request, as_text=False) for index in range(len(text.names))]
    frame = text.frame.selectExpr(*(f"{sql} AS c{index}" for index, sql in enumerate(read)), *raw)

    names = {f"c{index}": text.names[index] for index in texts if request.types_column(text.names[index])}
    cells = {f"c{index}": text.survey.cells.get(index, []) for index in texts}
    typer = TypeInferrer(frame, names, cells, request, text.delimiter)
    columns = {column: column for column in frame.columns}
    for index in texts:
        column = f"c{index}"
        name = text.names[index]
        if column in names:
            want = request.wants.get(name)
            columns[column] = typer.typed(column, None if want == "any" else want)
        stays_text = columns[column] == column
        if request.carried is not None:
            columns[f"r{index}"] = _cell_to_write(text, index, request, None if stays_text else columns[column])
        if stays_text:
            columns[column] = _cell_to_read(text, index, request, as_text=request.keeps_missing_words(name))

    habits = dataclasses.replace(
        request.habits,
        decimal_marks=typer.decimal_marks,
        numbered_categories=typer.numbered_categories,
        encoding=text.encoding,
        delimiter=text.delimiter,
    )
    return frame.selectExpr(*(f"{sql} AS {column}" for column, sql in columns.items())), habits


def _cell_to_read(text: TextTable, index: int, request: ReadRequest, as_text: bool) -> str:
    """Return SQL for a cell as the model reads it: trimmed, and null if it is a word for a missing value."""
    # A run that was trained with the guarding apostrophes left on its formulas must still get them.
    cell = f"r{index}" if request.habits.missing_words_in_text else _unguarded(text, index)
    if index not in text.survey.unclean or not request.cleans_column(text.names[index]):
        return cell
    return cleaned(cell, missing_words(request.options, as_text))


def _cell_to_write(text: TextTable, index: int, request: ReadRequest, typed: str | None) -> str:
    """Return SQL for a cell of the output. `typed` is SQL for the value that the model reads, or None for text."""
    assert request.carried is not None
    name = text.names[index]
    is_json_string = text.delimiter is None and name not in text.numbers_as_text
    if request.carried.format == "csv" or is_json_string:
        return _unguarded(text, index)
    if type := exact_type(LiteralForm(text.survey.forms.get(index, 0)), request.carried.has_times):
        return f"try_cast(r{index} AS {type})"
    # The model reads "9,50" as a number and not as an id, so its spelling needn't be kept. Its digits must be.
    has_long_digits = any(
        cells.kind == CellKind.CODE or cells.spelling in (Spelling.LONG_WHOLE, Spelling.PHONE)
        for cells in text.survey.cells.get(index, [])
    )
    if typed is not None and request.wants[name] == "number" and not has_long_digits:
        return typed
    return _unguarded(text, index)


def _unguarded(text: TextTable, index: int) -> str:
    """Return SQL for a CSV cell without the apostrophe that guards a formula."""
    if text.delimiter is None or "guards" not in text.survey.signs:
        return f"r{index}"
    return f"regexp_replace(r{index}, {literal(GUARDED)}, '$1')"


def _without_totals(text: TextTable, request: ReadRequest) -> TextTable:
    """Leave out the one row that says "Total" in a column of numbers or times, as a spreadsheet's last row does."""
    for index, groups in text.survey.cells.items():
        totals = [cells for cells in groups if cells.kind == CellKind.TOTAL]
        others = [cells for cells in groups if cells.kind != CellKind.TOTAL]
        if sum(cells.count for cells in totals) != 1 or sum(cells.count for cells in others) < ROWS_ABOVE_A_TOTAL:
            continue
        if all(cells.kind & (NUMBERS | ANY_TIME | CellKind.BLANK) for cells in others):
            word = totals[0].example
            request.console.note(f"left out the row of totals, which has {word!r} in column {text.names[index]!r}.")
            frame = text.frame.where(f"NOT ({cleaned(f'r{index}', [''])} <=> {literal(word)})")
            survey = dataclasses.replace(text.survey, cells=text.survey.cells | {index: others})
            text = text._replace(frame=frame, survey=survey)
    return text
