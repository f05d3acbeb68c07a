"""Use Parquet's statistics to skip the row groups that a filter can't match, as Spark's own scan does."""

from __future__ import annotations

import base64
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..._arrow.lists import is_bytes
from .columns import Matches
from .expressions import Expression

MIRRORED = {"equal": "equal", "less": "greater", "less_equal": "greater_equal"}
MIRRORED |= {right: left for left, right in MIRRORED.items()}


def may_match(expression: Expression, group: pq.RowGroupMetaData, matches: Matches) -> bool:
    """Return False only if the filter is sure to pass none of the group's rows."""
    if expression.operation == "and_kleene":
        return all(may_match(operand, group, matches) for operand in expression.operands)
    if expression.operation == "or_kleene":
        return any(may_match(operand, group, matches) for operand in expression.operands)
    if expression.operation == "in":
        extent = _min_max(expression.operands[0], group, matches)
        return extent is None or any(extent[0] <= value <= extent[1] for value in _raw_values(expression.argument))
    if expression.operation not in MIRRORED:
        return True
    column, constant = expression.operands
    operation = expression.operation
    if column.operation == "constant":
        column, constant = constant, column
        operation = MIRRORED[operation]
    extent = _min_max(column, group, matches)
    if extent is None or constant.operation != "constant" or constant.argument is None:
        return True
    lowest, highest = extent
    value = base64.b64decode(constant.argument) if is_bytes(constant.type) else constant.argument
    possible = {
        "equal": lowest <= value <= highest,
        "less": lowest < value,
        "less_equal": lowest <= value,
        "greater": highest > value,
        "greater_equal": highest >= value,
    }
    return bool(possible[operation])


def _min_max(column: Expression, group: pq.RowGroupMetaData, matches: Matches) -> tuple[Any, Any] | None:
    """Return the lowest and the highest value of a stored, top-level column in the group, or None if unknown."""
    match = matches.get(column.argument) if column.operation == "column" else None
    # A column with bounds may store its values in another form than Spark's.
    if match is None or match.leaf is None or match.leaf.bounds:
        return None
    statistics = group.column(match.leaf.number).statistics
    if statistics is None or not statistics.has_min_max:
        return None
    return statistics.min_raw, statistics.max_raw


def _raw_values(values: pa.Array) -> list[Any]:
    if is_bytes(values.type):
        values = values.view(pa.binary())
    elif pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return list(values.drop_null().to_pylist())
