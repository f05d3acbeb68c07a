"""Apply features in this process, without Spark, and lay out the results as a dict of arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from .._arrow.dictionary import DictionaryColumn
from .._arrow.ragged import concatenate
from .._base.errors import FeatureError, RowLocation
from .._convert.layout import Arrays, Column, Layout, Output
from ._coverage import CoverageCounter
from ._inputs import read_input
from ._kinds.base import Encoder, columns_of
from ._records import LocalRows, column_batches
from ._zones import TimeZoneInfo, check_times


class LocalEncoder:
    """Encodes local rows. `list_columns` are those that hold lists, as opposed to single values or delimited text."""

    def __init__(self, encoder: Encoder, zones: Mapping[str, TimeZoneInfo]) -> None:
        self._encoder = encoder
        self._zones = zones
        self._columns = columns_of(encoder.features)
        self._inputs = encoder.inputs()
        self.list_columns = {input.column for input in self._inputs if input.multi and not input.delimiter}
        self.layout = _layout_of(encoder)

    def encode(self, source: LocalRows, start: RowLocation, coverage: CoverageCounter | None) -> Arrays:
        """Encode the rows, and add them to `coverage`. `start` is the first row's position, for error messages."""
        batches = []
        for arrays in column_batches(source, self._columns, self.list_columns):
            columns = self._encoder.conformed(dict(zip(self._columns, map(DictionaryColumn, arrays), strict=True)))
            for name, zone in self._zones.items():
                check_times(name, zone, columns[name].values)
            inputs = {input: read_input(input, columns[input.column]) for input in self._inputs}
            encoded = self._encoder.encode(inputs, start)
            if coverage is not None:
                coverage.add(inputs, encoded)
            batches.append([encoded[column.name] for column in self.layout.columns])
            start = start._replace(row=start.row + len(arrays[0]))
        data = batches[0] if len(batches) == 1 else [concatenate(column) for column in zip(*batches, strict=True)]
        return self.layout.settled(self.layout.measure(data)).assemble(data)


def _layout_of(encoder: Encoder) -> Layout:
    columns: list[Column] = []
    for name, feature in encoder.features.items():
        columns += feature._output_columns(name, encoder)
    outputs = []
    for index, column in enumerate(columns):
        outputs.append(Output(column.name, "padded", (index,)))
        if column.widths:
            outputs.append(Output(f"{column.name}_lengths", "lengths", (index,)))
    for name, count in Counter(output.name for output in outputs).items():
        if count > 1:
            raise FeatureError(f"two features would give the key {name!r}. Rename one.")
    return Layout(tuple(columns), tuple(outputs))
