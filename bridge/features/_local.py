"""Apply features in this process, without Spark, and lay out the results as a dict of arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.ragged import Ragged, concatenate
from .._base.errors import FeatureError, RowLocation
from .._convert.layout import Arrays, Column, Layout, Output
from ._column_types import ColumnRule
from ._coverage import CoverageCounter
from ._inputs import read_input
from ._kinds.base import Encoder, Input, columns_of
from ._kinds.label_mean import LabelMean, LabelSums, category_codes
from ._known_values import KnownValues
from ._plan import Plan
from ._records import LocalRows, Record, array_of, column_batches, few_records
from ._stored import State
from ._zones import check_times


class MeanTable(NamedTuple):
    """Holds a label mean's values for each code of its `sums`, and last for an unknown code."""

    categories: Sequence[str]
    sums: LabelSums
    values: np.ndarray

    def look_up(self, features: Arrays) -> np.ndarray:
        codes = category_codes([features[name] for name in self.categories])
        return self.values.take(self.sums.positions_of(codes), axis=0)


class Plans(NamedTuple):
    """What is prepared once for requests of a few records. `whole` serves if some value is not among the known ones.

    `others` is the layout of the features that are not elementwise, and `keys` are those of the result.
    `label_means` are looked up last, by the ids of the other features.
    """

    known_values: KnownValues
    beside_known: Plan
    whole: Plan
    others: Layout
    label_means: dict[str, MeanTable]
    keys: list[str]


class LocalEncoder:
    """Encodes local rows. `list_columns` are those that hold lists, as opposed to single values or delimited text."""

    def __init__(self, encoder: Encoder, state: State, rules: Mapping[str, ColumnRule]) -> None:
        self._encoder = encoder
        self._zones = state.zones
        self._fitted = state.fitted
        self._rules = rules
        self._columns = columns_of(encoder.features)
        self._inputs = encoder.inputs()
        self.list_columns = {input.column for input in self._inputs if input.multi and not input.delimiter}
        self.layout = _layout_of(encoder, encoder.features)

    def encode(self, source: LocalRows, start: RowLocation, coverage: CoverageCounter | None) -> Arrays:
        """Encode the rows, and add them to `coverage`. `start` is the first row's position, for error messages."""
        records = few_records(source, self._columns, self.list_columns) if coverage is None else None
        if records is not None:
            return self._encode_few(records, start)
        batches = []
        for arrays in column_batches(source, self._columns, self.list_columns):
            inputs = self._read(dict(zip(self._columns, arrays, strict=True)))
            encoded = self._encoder.encode(inputs, start)
            if coverage is not None:
                coverage.add(inputs, encoded)
            batches.append([encoded[column.name] for column in self.layout.columns])
            start = start._replace(row=start.row + len(arrays[0]))
        data = batches[0] if len(batches) == 1 else [concatenate(column) for column in zip(*batches, strict=True)]
        return _assembled(self.layout, data)

    def _encode_few(self, records: Sequence[Record], start: RowLocation) -> Arrays:
        plans = self._plans
        known = plans.known_values.look_up(records)
        plan = plans.whole if known is None else plans.beside_known
        features, inputs = plan.encode(records, self._read_records)
        features.update(known or {})
        if plan.others:
            encoded = self._encoder.encode(inputs, start, plan.others)
            features |= _assembled(plans.others, [encoded[column.name] for column in plans.others.columns])
        for name, table in plans.label_means.items():
            features[name] = table.look_up(features)
        return {key: features[key] for key in plans.keys}

    @functools.cached_property
    def _plans(self) -> Plans:
        label_means = {
            name: MeanTable(feature.columns, self._fitted[name], feature._table(self._fitted[name]))
            for name, feature in self._encoder.features.items()
            if isinstance(feature, LabelMean)
        }
        features = {name: feature for name, feature in self._encoder.features.items() if name not in label_means}
        encoder = dataclasses.replace(self._encoder, features=features)
        known = KnownValues(encoder, self._rules, self._fitted)
        whole = Plan(encoder, self._rules, list(encoder.features))
        beside_known = Plan(encoder, self._rules, [name for name in encoder.features if name not in known.names])
        others = _layout_of(encoder, whole.others)
        return Plans(known, beside_known, whole, others, label_means, list(self.layout.keyed_outputs()))

    def _read_records(self, records: Sequence[Record], columns: Sequence[str]) -> dict[Input, DictionaryColumn]:
        return self._read({name: array_of(name, [record[name] for record in records]) for name in columns})

    def _read(self, arrays: Mapping[str, pa.Array]) -> dict[Input, DictionaryColumn]:
        """Apply these columns' rules, and read every input that they supply."""
        columns = self._encoder.conformed({name: DictionaryColumn(array) for name, array in arrays.items()})
        for name, zone in self._zones.items():
            check_times(name, zone, columns[name].values)
        return {input: read_input(input, columns[input.column]) for input in self._inputs if input.column in columns}


def _assembled(layout: Layout, data: Sequence[Ragged]) -> Arrays:
    return layout.settled(layout.measure(data)).assemble(data)


def _layout_of(encoder: Encoder, names: Iterable[str]) -> Layout:
    columns: list[Column] = []
    for name in names:
        columns += encoder.features[name]._output_columns(name, encoder)
    outputs = []
    for index, column in enumerate(columns):
        outputs.append(Output(column.name, "padded", (index,)))
        if column.widths:
            outputs.append(Output(f"{column.name}_lengths", "lengths", (index,)))
    for name, count in Counter(output.name for output in outputs).items():
        if count > 1:
            raise FeatureError(f"two features would give the key {name!r}. Rename one.")
    return Layout(tuple(columns), tuple(outputs))
