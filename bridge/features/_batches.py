"""Encode a chunk of columns as features in Arrow's form. This is the part of a transform that executors run."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.lists import nested
from .._arrow.ragged import Ragged
from .._base.errors import RowLocation
from .._convert.layout import Column
from ._coverage import CoverageCounter
from ._inputs import read_input
from ._kinds.base import Encoder

BATCH_BYTES = 32 << 20  # Bounds the output, since an indicator is far larger than the value that it encodes.


@dataclass(frozen=True)
class ArrowEncoder:
    """Gives an Arrow array for each of `outputs`. Those named in `fixed_size` become fixed-size lists.

    `only` names the features to compute, if not all of them have outputs here.
    """

    encoder: Encoder
    outputs: Sequence[Column]
    fixed_size: Collection[str] = ()
    only: Sequence[str] | None = None

    def fields(self) -> list[pa.Field]:
        return [pa.field(output.name, self._to_arrow(output.name, output.no_rows()).type) for output in self.outputs]

    def encode(
        self,
        columns: Mapping[str, DictionaryColumn],
        start: RowLocation,
        coverage: CoverageCounter | None = None,
        is_counted: np.ndarray | None = None,
    ) -> Iterator[tuple[slice, list[pa.Array]]]:
        """Encode the columns in slices, and yield each slice of rows with its arrays.

        The rows in the mask `is_counted`, or else all rows, are added to `coverage`.
        """
        columns = self.encoder.conformed(columns)
        inputs = {input: read_input(input, columns[input.column]) for input in self.encoder.inputs(self.only)}
        count = len(next(iter(inputs.values())))
        row_bytes = sum(4 * math.prod(output.inner) for output in self.outputs)
        step = max(1, BATCH_BYTES // row_bytes)
        for first in range(0, count, step):
            rows = slice(first, min(first + step, count))
            sliced = {input: column.sliced(rows) for input, column in inputs.items()}
            encoded = self.encoder.encode(sliced, start._replace(row=start.row + first), self.only)
            if coverage is not None:
                coverage.add(sliced, encoded, None if is_counted is None else is_counted[rows])
            yield rows, [self._to_arrow(output.name, encoded[output.name]) for output in self.outputs]

    def _to_arrow(self, name: str, ragged: Ragged) -> pa.Array:
        values = pa.array(ragged.values.reshape(-1))
        if ragged.offsets:
            lengths = np.diff(ragged.offsets[0])
        elif ragged.values.ndim == 1:
            return values
        elif name in self.fixed_size:
            return pa.FixedSizeListArray.from_arrays(values, ragged.values.shape[1])
        else:
            lengths = np.full(ragged.rows, ragged.values.shape[1])
        return nested(values, lengths).cast(pa.list_(values.type))
