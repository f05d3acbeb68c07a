"""Declare a graph's inputs for the raw columns, clean them, and read them in the forms that features take."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..._base.errors import FeatureError
from ..._base.onnx_graph import TEXT, Graph, Shape, Value
from .._column_types import ColumnRule
from .._kinds.base import Input
from .._raw_columns import RawColumn
from .._zones import TimeZoneInfo
from . import numbers, texts
from .lists import Items, padded_list

NO_TEXT = "\uffff"  # A noncharacter stands for missing text wherever empty text is a value of its own.
MEANINGS = {
    "text": "Text.",
    "digits": "An integer as its decimal digits, because a double can't hold all of this column's values.",
    "boolean": "1 for true, and 0 for false.",
    "integer": "A number.",
    "float": "A number.",
    "vector": "A vector. A missing one is all NaN.",
    "sparse vector": "The non-zero values of a sparse vector.",
}
TIME_MEANINGS = {
    True: "Seconds since 1970-01-01 00:00 UTC.",
    False: "Seconds from 1970-01-01 00:00 to the date or the time on the wall clock, with no time zone applied.",
}


class Columns:
    """The graph's inputs. `schema` describes each, as `schema.json` does."""

    def __init__(
        self,
        graph: Graph,
        raw: Mapping[str, RawColumn],
        rules: Mapping[str, ColumnRule],
        zones: Mapping[str, TimeZoneInfo],
    ) -> None:
        self.raw = raw
        self.rules = rules
        self.schema: dict[str, dict[str, Any]] = {}
        self.sparse_indices: dict[str, Value] = {}
        self._graph = graph
        self._zones = zones
        self._items: dict[str, Items] = {}
        single = {}
        for name, column in raw.items():
            if column.is_list or column.size:
                self._items[name] = self._several(name, column)
            else:
                single[name] = self._declare(name, ["batch"])

        # Single values are cleaned together, since each node takes about a microsecond whatever it does.
        groups: dict[Callable[[Value, Sequence[str]], Value], list[str]] = {}
        for name in single:
            groups.setdefault(self._cleaner(name), []).append(name)
        for clean, names in groups.items():
            joined = graph.concatenate([single[name] for name in names], axis=0)
            matrix = joined.op("Reshape", [len(names), -1]).op("Transpose")
            for name, values in zip(names, clean(matrix, names).split(len(names), axis=1), strict=True):
                self._items[name] = Items(values, None)

    def missing_text(self, name: str) -> str:
        column = self.raw[name]
        is_delimited = all(input.delimiter for input in column.inputs) and not column.is_list
        return "" if column.kind == "digits" or self.is_cleaned(name) or is_delimited else NO_TEXT

    def is_cleaned(self, name: str) -> bool:
        column = self.raw[name]
        return column.kind == "text" and not column.is_list and self.rules[name].text_rule is not None

    def read(self, input: Input) -> Items:
        """Return doubles, or for the keys of a column of text, that text."""
        values, is_real = self._items[input.column]
        if input.part:
            return Items(numbers.part_of(values, input.part), is_real)
        if input.multi and is_real is None and input.delimiter:
            values = texts.split(values.replace(values.equals(self.missing_text(input.column)), ""), input.delimiter)
            is_real = ~values.equals("")
        if values.dtype == TEXT and input.form != "key":
            values = texts.as_numbers(values, self.missing_text(input.column))
        return Items(values, is_real)

    def _several(self, name: str, column: RawColumn) -> Items:
        """Declare and read a list or a vector. A rule converts the floats of such a column, and cleans nothing else."""
        length = f"length{len(self.schema)}"
        values = self._declare(name, ["batch", column.size if column.kind == "vector" else length])
        if column.kind in ("integer", "float", "vector", "sparse vector"):
            values = numbers.conformed(values, [dataclasses.replace(self.rules[name], text_rule=None)])
        if column.kind == "vector":
            return Items(values, None)
        lengths = self._declare_beside(name, "lengths", ["batch"], "Each row's number of values. The rest is padding.")
        if column.kind == "sparse vector":
            indices = self._declare_beside(name, "indices", ["batch", length], "Each value's index, from 0.")
            self.sparse_indices[name] = indices.padded(0)
        return padded_list(values, lengths, "" if values.dtype == TEXT else np.nan)

    def _declare(self, name: str, shape: Shape) -> Value:
        """Add a column to the graph's inputs, and describe it in the schema that is exported with the graph."""
        kind = self.raw[name].kind
        is_text = kind in ("text", "digits")
        has_zone = name in self._zones and self._zones[name].has_zone
        self.schema[name] = {
            "dtype": "string" if is_text else "float64",
            "shape": list(shape),
            "kind": kind,
            "meaning": TIME_MEANINGS[has_zone] if kind == "time" else MEANINGS[kind],
            "missing": self.missing_text(name) if is_text else "NaN",
        }
        if kind == "time":
            self.schema[name]["has_zone"] = has_zone
        if self.raw[name].size:
            self.schema[name]["size"] = self.raw[name].size
        return self._graph.input(name, TEXT if is_text else np.float64, shape)

    def _declare_beside(self, column: str, kind: str, shape: Shape, meaning: str) -> Value:
        name = f"{column}_{kind}"
        if name in self.raw:
            raise FeatureError(f"ONNX needs the input {name!r} for {column!r}, and a column has that name. Rename it.")
        self.schema[name] = {"dtype": "int64", "shape": list(shape), "kind": kind, "meaning": meaning, "of": column}
        return self._graph.input(name, np.int64, shape)

    def _cleaner(self, name: str) -> Callable[[Value, Sequence[str]], Value]:
        by_kind = {"text": self._clean_texts, "digits": self._clean_digits, "time": self._clean_times}
        return by_kind.get(self.raw[name].kind, self._clean_numbers)

    def _clean_texts(self, matrix: Value, names: Sequence[str]) -> Value:
        rule = self.rules[names[0]].text_rule
        return matrix if rule is None else texts.cleaned(matrix, rule)

    def _clean_digits(self, matrix: Value, names: Sequence[str]) -> Value:
        rule = self.rules[names[0]].text_rule
        for missing in rule.missing_values(pa.int64()) if rule else []:
            matrix = matrix.replace(matrix.equals(str(missing)), "")
        return matrix

    def _clean_times(self, matrix: Value, names: Sequence[str]) -> Value:
        return numbers.conformed_times(matrix, self.rules[names[0]])

    def _clean_numbers(self, matrix: Value, names: Sequence[str]) -> Value:
        return numbers.conformed(matrix, [self.rules[name] for name in names])
