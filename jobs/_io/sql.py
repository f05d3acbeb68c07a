"""Pieces of Spark SQL that the readers share."""

from __future__ import annotations

# Spark reads the largest files first. Sorting by this column restores the order of the files and their rows.
ROW_POSITION = "struct(_metadata.file_path, _metadata.file_block_start, monotonically_increasing_id()) AS place"
CORRUPT = "tensorspan_corrupt"  # the column in which Spark puts a malformed record


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def literal(text: str) -> str:
    """Return a SQL expression for a string. It is written as hex bytes, so it needs no escaping."""
    return f"CAST(X'{text.encode().hex()}' AS STRING)"
