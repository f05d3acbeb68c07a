"""Encode a chunk of columns as features, and convert the results to Arrow arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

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


def encoded_batches(
    encoder: Encoder,
    outputs: Sequence[Column],
    columns: Mapping[str, DictionaryColumn],
    start: RowLocation,
    gaps: tuple[CoverageCounter, np.ndarray] | None = None,
) -> Iterator[tuple[slice, list[Ragged]]]:
    """Encode the columns in slices, and yield each slice of rows with an array for each of `outputs`.

    `gaps`, if given, is a counter to update and a mask of the rows that it should count.
    """
    columns = encoder.conformed(columns)
    inputs = {input: read_input(input, columns[input.column]) for input in encoder.inputs()}
    count = len(next(iter(inputs.values())))
    step = max(1, BATCH_BYTES // sum(4 * math.prod(output.inner) for output in outputs))
    for first in range(0, count, step):
        rows = slice(first, min(first + step, count))
        sliced = {input: column.sliced(rows) for input, column in inputs.items()}
        encoded = encoder.encode(sliced, start._replace(row=start.row + first))
        if gaps is not None:
            counter, is_counted = gaps
            counter.add(sliced, encoded, is_counted[rows])
        yield rows, [encoded[output.name] for output in outputs]


def to_arrow(ragged: Ragged, fixed_size: bool = False) -> pa.Array:
    """Convert an encoded feature to Arrow. With `fixed_size`, a 2-D array becomes fixed-size lists."""
    values = pa.array(ragged.values.reshape(-1))
    if not ragged.offsets and ragged.values.ndim == 1:
        return values
    if not ragged.offsets and fixed_size:
        return pa.FixedSizeListArray.from_arrays(values, ragged.values.shape[1])
    lengths = np.diff(ragged.offsets[0]) if ragged.offsets else np.full(ragged.rows, ragged.values.shape[1])
    return nested(values, lengths).cast(pa.list_(values.type))
