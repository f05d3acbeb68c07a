"""Encode the values of small vocabularies in advance, so that a record of such values needs only lookups."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ._column_types import ColumnRule
from ._kinds.base import Encoder, Fitted, columns_of
from ._plain_cells import cell_reader
from ._plan import Plan
from ._records import Record

MAX_COLUMN_VALUES = 4096
MAX_VALUES = 1 << 16  # over all columns, which bounds the time and the memory that the tables take


class Table(NamedTuple):
    """The results of features of one dtype. From its `starts` on, a feature has one for each cell of its column."""

    names: list[str]
    columns: np.ndarray
    starts: np.ndarray
    results: np.ndarray


class KnownValues:
    """The results of the features `names`, which are all that read a column with a small vocabulary."""

    def __init__(self, encoder: Encoder, rules: Mapping[str, ColumnRule], fitted: Mapping[str, Fitted]) -> None:
        self._indices: list[tuple[str, dict[tuple[type, Any], int]]] = []
        results: dict[str, tuple[int, np.ndarray]] = {}
        room = MAX_VALUES
        for column, names in _elementwise_features(encoder).items():
            states = (fitted.get(encoder.owner(name)) for name in names)
            vocabulary = next((state for state in states if isinstance(state, pa.Table)), None)
            if vocabulary is None or len(vocabulary) > min(room, MAX_COLUMN_VALUES):
                continue
            read = cell_reader(rules[column])
            cells = [cell for cell in _cells_of(vocabulary, rules[column].type) if read(cell)]
            if cells:
                room -= len(vocabulary)
                features, _ = Plan(encoder, rules, names).encode([{column: cell} for cell in cells], None)
                results |= {name: (len(self._indices), array) for name, array in features.items()}
                # The type is part of the key, because Python takes True for 1.
                self._indices.append((column, {(type(cell), cell): index for index, cell in enumerate(cells)}))
        self.names = set(results)
        dtypes = {array.dtype for _, array in results.values()}
        self._tables = [_table({n: own for n, own in results.items() if own[1].dtype == dtype}) for dtype in dtypes]

    def look_up(self, records: Sequence[Record]) -> dict[str, np.ndarray] | None:
        """Return the features, or None unless every cell is a known value or None."""
        try:
            found = [indices[type(cell := record[name]), cell] for name, indices in self._indices for record in records]
        except (KeyError, TypeError):  # The second is for a cell that can't be hashed.
            return None
        by_column = np.array(found, np.intp).reshape(-1, len(records))
        features: dict[str, np.ndarray] = {}
        for names, columns, starts, results in self._tables:
            features.update(zip(names, results.take(by_column.take(columns, axis=0) + starts), strict=True))
        return features


def _table(results: Mapping[str, tuple[int, np.ndarray]]) -> Table:
    columns, arrays = zip(*results.values(), strict=True)
    starts = np.cumsum([0, *map(len, arrays)])[:-1, None]
    return Table(list(results), np.array(columns), starts, np.concatenate(arrays))


def _elementwise_features(encoder: Encoder) -> dict[str, list[str]]:
    """Return the features of each column that only elementwise features read, and none of them a part of."""
    by_column: dict[str, list[str]] = {}
    for name in encoder.features:
        for column in columns_of(encoder.features, [name]):
            by_column.setdefault(column, []).append(name)
    simple = {name for name, f in encoder.features.items() if f._is_elementwise(name, encoder) and not f.part}
    return {column: names for column, names in by_column.items() if simple.issuperset(names)}


def _cells_of(vocabulary: pa.Table, type: str | None) -> Iterator[Any]:
    """Yield the Python values that a record may hold for a vocabulary's values, and for a missing one."""
    yield from (None, False, True)
    for value in vocabulary["value"].to_pylist():
        with contextlib.suppress(ValueError):  # The value is not of the column's type.
            if type == "text":
                yield value.decode()
            else:
                yield float(value)
                yield int(value)
