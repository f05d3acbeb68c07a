"""Parse delimited text with Spark, in parallel wherever that is safe."""

from __future__ import annotations

import enum
import functools
import os
from collections.abc import Sequence

from pyspark.sql import DataFrame

from ..._base.errors import JobError
from ..cells.kinds import SPACES
from ..cells.stats import Finding, compute_stats
from ..cells.typed_columns import TextTable
from ..sql import CORRUPT, ROW_POSITION, literal, quoted
from ..staging import StagedFiles
from ..table import ReadRequest
from .dialect import MAX_COLUMNS, Dialect
from .plain_csv import plain_csv_stats
from .text_file import TextFile

SPLIT_FROM_BYTES = 32 << 20
END_OF_FILE = "\x1a"  # DOS's end-of-file mark


class Splitting(enum.Enum):
    """How Spark's tasks share the files. They can split one only at line ends, which a quoted value may also hold."""

    WHOLE_FILES = enum.auto()
    LINES = enum.auto()  # if all quotes are known to close on their own lines
    UNQUOTED_LINES = enum.auto()  # if no quotes are expected. Any that occur stay in their cells, and are found there.


def parse_csv(staged: StagedFiles, files: Sequence[TextFile], request: ReadRequest) -> TextTable:
    """Parse and scan the files with the fastest settings that their starts allow, and again if those don't hold."""
    inputs = staged.inputs
    dialects = _dialects(files)
    is_large = not inputs.is_local or any(os.path.getsize(file.path) > SPLIT_FROM_BYTES for file in files)
    plain_stats = plain_csv_stats(staged.spark, files, request) if is_large and not inputs.partitions else None
    if plain_stats:
        splitting = Splitting.LINES
    elif is_large and not any('"' in file.head for file in files):
        splitting = Splitting.UNQUOTED_LINES
    else:
        splitting = Splitting.WHOLE_FILES
    # Cells that a command copies to its output keep the spaces around them, unless those are the file's layout.
    trims = request.carried is None or any(dialect.is_padded for dialect in dialects)

    while True:
        frame, names = _load(staged, dialects, splitting, trims, request.needs_order)
        stats = plain_stats or compute_stats(frame, names, request, inputs.is_small)
        if splitting is Splitting.UNQUOTED_LINES and Finding.QUOTES in stats.findings:
            splitting = Splitting.WHOLE_FILES
        elif not trims and (stats.corrupt or Finding.ODD_EDGES in stats.findings):
            trims = True  # Otherwise Spark ignores a quote after a space.
        else:
            return TextTable(frame, names, stats, dialects[0].delimiter)


def _dialects(files: Sequence[TextFile]) -> list[Dialect]:
    """Return each file's dialect. Raises `JobError` unless all have the same columns, in any order."""
    dialects = [file.dialect for file in files if file.dialect]
    for file, dialect in zip(files, dialects, strict=True):
        if sorted(dialect.names) != sorted(dialects[0].names):
            different = sorted(set(dialect.names) ^ set(dialects[0].names))
            raise JobError(
                f"{file.path} and {files[0].path} have different columns: {different[:10]}. Give files of one table."
            )
    return dialects


def _load(
    staged: StagedFiles, dialects: Sequence[Dialect], splitting: Splitting, trims: bool, needs_order: bool
) -> tuple[DataFrame, list[str]]:
    """Return the frame of a `TextTable`, without blank rows, and its columns' names. Partition columns come last."""
    names = dialects[0].names
    cells = [f"r{position}" for position in range(len(names))]
    text_columns = [*cells, CORRUPT, *map(quoted, sorted(staged.inputs.text_partitions))]
    place = [ROW_POSITION] if needs_order else []
    paths_by_dialect: dict[Dialect, list[str]] = {}
    for dialect, path in zip(dialects, staged.paths, strict=True):
        paths_by_dialect.setdefault(dialect, []).append(path)

    frames = []
    for dialect, paths in paths_by_dialect.items():
        frame = staged.reader().csv(
            paths,
            schema=", ".join(f"{column} STRING" for column in text_columns),
            sep=dialect.delimiter,
            quote="" if splitting is Splitting.UNQUOTED_LINES else '"',
            escape=dialect.escape,
            header=dialect.has_header,
            multiLine=splitting is Splitting.WHOLE_FILES,
            ignoreLeadingWhiteSpace=trims,
            ignoreTrailingWhiteSpace=trims,
            maxColumns=2 * MAX_COLUMNS,
            mode="PERMISSIVE",
            columnNameOfCorruptRecord=CORRUPT,
        )
        in_order = cells if dialect.names == names else [cells[dialect.names.index(name)] for name in names]
        partitions = frame.columns[len(names) + 1 :]
        columns = in_order + [f"CAST({quoted(name)} AS STRING)" for name in partitions]
        renamed = [f"{column} AS r{position}" for position, column in enumerate(columns)]
        frames.append(frame.selectExpr(*renamed, CORRUPT, *place))

    starts_with_text = "ascii(r0) BETWEEN 33 AND 126"  # This cheap test spares most rows the next one.
    has_text = f"btrim(concat_ws('', {', '.join(cells)}), {literal(SPACES + END_OF_FILE)}) != ''"
    union = functools.reduce(lambda one, other: one.union(other), frames)
    return union.where(f"{starts_with_text} OR {has_text}"), [*names, *partitions]
