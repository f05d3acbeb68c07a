"""Read the Python values of a few records as numbers and keys, without the fixed cost of Arrow's calls.

This only reads plain cells: those of the fitted type, which their column's rule would neither change nor refuse. A
column with any other cell is left to Arrow and the rule.
"""

from __future__ import annotations

import bisect
import math
import struct
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from xxhash import xxh64_intdigest

from .._base.hashing import SEED
from ._column_types import ColumnRule
from ._kinds.base import EXACT_INTEGERS, MISSING_KEY
from ._text_rule import SPACES, plain_text

# Gives a cell's number and its key, as `read_input` does for an array, or None if the cell isn't plain.
CellReader = Callable[[Any], tuple[float, int] | None]

MISSING = math.nan, int(MISSING_KEY)
BOOLEANS = (0.0, xxh64_intdigest(b"false", SEED)), (1.0, xxh64_intdigest(b"true", SEED))
DOUBLE = struct.Struct("<d")
FLOAT32 = struct.Struct("<f")
# A number further than this from a known fraction is certainly not a rounded form of it.
NEAR_SHARE = 1e-6
NEAR_ZERO = 1e-30


def cell_reader(rule: ColumnRule) -> CellReader:
    """Return the reader for a column of single values."""
    if rule.type == "text":
        return _Texts(rule).read
    if rule.type is None or any(len(known.numbers) for known in rule.known_texts):
        return read_nothing
    return _read_boolean if rule.type == "boolean" else _Numbers(rule).read


def read_nothing(cell: Any) -> None:
    return None


def _if_missing(cell: Any) -> tuple[float, int] | None:
    return MISSING if cell is None or (type(cell) is float and math.isnan(cell)) else None


def _read_boolean(cell: Any) -> tuple[float, int] | None:
    return BOOLEANS[cell] if type(cell) is bool else _if_missing(cell)


class _Texts:
    def __init__(self, rule: ColumnRule) -> None:
        self._is_cleaned = rule.text_rule is not None
        self._missing = {"", *map(str.casefold, rule.text_rule.missing_texts)} if rule.text_rule else set()

    def read(self, cell: Any) -> tuple[float, int] | None:
        if type(cell) is not str:
            return _if_missing(cell)
        if not cell.isascii() and not (cell.isprintable() and plain_text(cell) == cell):
            return None
        if self._is_cleaned and (cell.strip(SPACES) != cell or cell.casefold() in self._missing):
            return None
        return math.nan, xxh64_intdigest(cell.encode(), SEED)


class _Numbers:
    def __init__(self, rule: ColumnRule) -> None:
        self._is_float32 = rule.type == "float32"
        self._fractions = rule.known_fractions.tolist()
        self._missing: set[float] = set()
        if rule.text_rule is not None:
            for type in (pa.int64(), pa.float64()):
                self._missing |= {value.as_py() for value in rule.text_rule.missing_values(type)}

    def read(self, cell: Any) -> tuple[float, int] | None:
        if type(cell) not in (int, float) or not abs(cell) < EXACT_INTEGERS or cell in self._missing:
            return _if_missing(cell)
        if self._is_float32:
            (cell,) = FLOAT32.unpack(FLOAT32.pack(cell))
        if not cell % 1:
            return cell, xxh64_intdigest(b"%d" % cell, SEED)
        if self._may_be_rounded(cell):
            return None
        return cell, xxh64_intdigest(DOUBLE.pack(cell), SEED)

    def _may_be_rounded(self, number: float) -> bool:
        """Return whether a number is close to a known fraction, without being one."""
        index = bisect.bisect_left(self._fractions, number)
        neighbours = self._fractions[index - 1 if index else 0 : index + 1]
        if number in neighbours:
            return False
        return any(math.isclose(number, known, rel_tol=NEAR_SHARE, abs_tol=NEAR_ZERO) for known in neighbours)
