"""A fitted transform, and how it applies without Spark."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.ragged import concatenate
from .._base import html as _html
from .._base.errors import FeatureError, RowLocation
from .._base.spark import is_dataframe
from .._base.storage import FileSystem, folder_at
from .._convert.layout import Arrays, Column, Layout, Output
from .._convert.spec import Tensor
from ._column_types import ColumnType, column_rules
from ._coverage import CoverageCounter
from ._in_spark import FrameChunks, apply_in_spark
from ._inputs import check_fields, read_input
from ._kinds.base import FLOAT32_MAX, Encoder, Feature, Fitted, columns_of
from ._kinds.categorical import Categorical, ids_of, size_of
from ._kinds.numeric import signed_log
from ._kinds.vocabulary import KeyIndex, Vocabulary
from ._records import LocalRows, column_batches
from ._statistics import Chunks, statistics_of
from ._stored import State, digest_of, read, without_values, write
from ._text_rule import TextRule
from ._zones import TimeZoneInfo, check_time_type, check_times, wall_clock_type

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DataType

WEIGHT_REACH = 3.0  # a model takes weights up to this many times the largest of training, about as far as 10 deviations


class Transform:
    """Fitted features. Get one from `fit` or `load`.

    `features` maps names to definitions, `columns` lists the columns that they read, `multi` has the names of
    the multi-valued ones, and `sizes` has each categorical feature's number of ids. `text_columns` lists the columns
    that were fitted as text, and so must be read as text.
    """

    def __init__(
        self,
        features: Mapping[str, Feature],
        multi: frozenset[str],
        fitted: Mapping[str, Fitted],
        zones: Mapping[str, TimeZoneInfo] | None = None,
        types: Mapping[str, ColumnType] | None = None,
        text_rule: TextRule | None = None,
        weight_ranges: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        self._zones = dict(zones or {})
        self._types = dict(types or {})
        self._text_rule = text_rule
        self._weight_ranges = dict(weight_ranges or {})
        self.features = dict(features)
        self.multi = multi
        self.columns = columns_of(features)
        self._fitted = dict(fitted)
        # Executors need a vocabulary's keys alone, so its values stay behind.
        definitions = {name: without_values(feature) for name, feature in features.items()}
        encoder = Encoder(definitions, multi, {name: _indexed(state) for name, state in fitted.items()})
        rules = column_rules(encoder, fitted, self._types, text_rule)
        self._encoder = dataclasses.replace(encoder, rules=rules)
        texts = [name for name, rule in rules.items() if rule.needs_text]
        self.text_columns = [name for name in texts if name not in self._multi_columns]
        self._embedded = {name: feature._as_embedded(name, self._encoder) for name, feature in definitions.items()}
        as_embedded = dataclasses.replace(self._encoder, features=self._embedded)
        categorical = [name for name, feature in self._embedded.items() if isinstance(feature, Categorical)]
        self.sizes = {name: size_of(name, as_embedded) for name in categorical}
        self._layout = self._make_layout()

    def __repr__(self) -> str:
        return f"Transform({list(self.features)})"

    def _repr_html_(self) -> str:
        return _html.table(f"Transform: {len(self.features):,} features", ["feature", "columns", "as"], self._summary())

    def _summary(self) -> list[list[str]]:
        return [[name, ", ".join(columns_of(self.features, [name])), self._described(name)] for name in self.features]

    def _described(self, name: str) -> str:
        return self.features[name]._describe(name, self._encoder)

    @property
    def spec(self) -> dict[str, Tensor]:
        """With this, the bridge turns `apply`'s DataFrame into the arrays that `apply` gives without Spark."""
        return {
            c.name: Tensor(pad=0, shape=c.widths) if c.widths else Tensor(shape=c.inner or None)
            for c in self._layout.columns
        }

    @functools.cached_property
    def digest(self) -> str:
        """Equal for transforms with the same features and fitted values."""
        return digest_of(self._state)

    @property
    def _state(self) -> State:
        return State(
            self.features, self.multi, self._fitted, self._zones, self._types, self._text_rule, self._weight_ranges
        )

    def extend(self, frame: DataFrame) -> Transform:
        """A transform whose counted vocabularies also have the DataFrame's new values, after the known ones.

        Every known value keeps its id. Scaling, boundaries and the widths of indicators stay as they are.
        """
        return self._extended(FrameChunks(frame))

    def _extended(self, chunks: Chunks) -> Transform:
        indicators = [name for name, feature in self.features.items() if getattr(feature, "indicator", False)]
        fixed = set(map(self._encoder.owner, indicators))
        growing = {
            name: feature
            for name, feature in self.features.items()
            if isinstance(feature, Vocabulary) and feature.counted and name in self._fitted and name not in fixed
        }
        fitted = dict(self._fitted)
        counted = [self._encoder.inputs_of(name)[0] for name in self.features if self._encoder.owner(name) in growing]
        check_fields(counted, chunks.fields([input.column for input in counted]))
        for name, table in statistics_of(chunks, self._encoder, growing, [], {}).vocabularies.items():
            new = self._encoder.fitted[name].find(table["key"].to_numpy().view(np.uint64)) < 0
            fitted[name] = pa.concat_tables([fitted[name], table.filter(new)]).combine_chunks()
        return Transform(*self._state._replace(fitted=fitted))

    def _departure_from(self, earlier: Transform) -> str | None:
        """The name of a feature that is neither as in `earlier` nor an extension of it, if there is one."""
        for name in sorted(self.features.keys() | earlier.features.keys()):
            if name not in self.features or name not in earlier.features:
                return name
            new: Fitted = self._fitted.get(name)
            old: Fitted = earlier._fitted.get(name)
            alike = without_values(self.features[name]) == without_values(earlier.features[name])
            if not alike or (name in self.multi) != (name in earlier.multi):
                return name
            if isinstance(old, pa.Table) and not getattr(self.features[name], "indicator", False):
                new = new[: len(old)]
            to_json = self.features[name]._to_json
            if old is not None and not (old.equals(new) if isinstance(old, pa.Table) else to_json(old) == to_json(new)):
                return name
        return None

    def _earlier_ids(self, name: str, earlier: Transform) -> np.ndarray:
        """For each id that a feature has gained since `earlier`, the one that its value had there."""
        added = self.sizes[name] - earlier.sizes[name]
        keys = self._fitted[name]["key"][-added:].combine_chunks() if added else None
        return np.zeros(0, np.int32) if keys is None else ids_of(name, earlier._encoder, keys)

    def vocabulary(self, name: str) -> pa.Table:
        """A vocabulary feature's `id`s, and their `value`s as canonical text."""
        table = self._fitted.get(self._encoder.owner(name))
        if not isinstance(table, pa.Table):
            raise FeatureError(f"feature {name!r} has no vocabulary.")
        ids = np.arange(self.sizes[name] - len(table), self.sizes[name], dtype=np.int32)
        try:
            return pa.table({"id": ids, "value": table["value"].cast(pa.large_string())})
        except pa.ArrowInvalid:  # from a binary column
            return pa.table({"id": ids, "value": table["value"]})

    def _ids_of(self, name: str, values: pa.Array) -> np.ndarray:
        """The ids `(n,)` that a categorical feature, other than a cross, gives to single values."""
        owner = self._encoder.owner(name)
        plain: dict[str, Any] = dict.fromkeys(("column", "part", "delimiter", "length", "weights", "candidate"))
        plain.update(sequence=False, indicator=False)
        alone = dataclasses.replace(self.features[owner], **plain)
        fitted = {owner: self._fitted[owner]} if owner in self._fitted else {}
        column = self.features[name].column or name
        types = {owner: self._types[column]} if column in self._types else {}
        transform = Transform({owner: alone}, frozenset(), fitted, types=types, text_rule=self._text_rule)
        return np.asarray(transform.apply({owner: values})[owner])

    def _usual_ranges(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By key, the lowest and highest float32 that a model should get, where `apply` gives any number as it is."""
        ranges = {name: feature._usual_range(name, self._encoder) for name, feature in self.features.items()}
        for name, ends in self._weight_ranges.items():
            feature = self._embedded[name]
            if not isinstance(feature, Categorical):  # a dense vector
                continue
            widened = WEIGHT_REACH * np.array(ends).clip(-FLOAT32_MAX, FLOAT32_MAX)
            if getattr(self.features[name], "scale", "raw") != "raw":
                widened = signed_log(widened)
            ranges[name if feature.indicator else f"{name}_weights"] = widened[0], widened[1]
        in_float32 = {
            key: np.clip(ends, -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32) for key, ends in ranges.items() if ends
        }
        return {key: (low, high) for key, (low, high) in in_float32.items()}

    @overload
    def apply(self, source: DataFrame, *, keep: Sequence[str] = ()) -> DataFrame: ...  # type: ignore[overload-overlap]

    @overload
    def apply(self, source: LocalRows, *, keep: Sequence[str] = ()) -> Arrays: ...

    def apply(self, source: DataFrame | LocalRows, *, keep: Sequence[str] = ()) -> DataFrame | Arrays:
        """A DataFrame gives a DataFrame, with the columns `keep` first. Anything else gives arrays `(n, ...)`.

        That may be an Arrow stream, a pandas frame, a dict of columns, a list of records or a single record,
        and needs no JVM. Other columns are ignored. Raises `FeatureError`.
        """
        if is_dataframe(source):
            kept = [keep] if isinstance(keep, str) else list(keep)
            return apply_in_spark(source, kept, self._encoder, self._layout.columns, self._zones)
        if keep:
            raise FeatureError("keep is for Spark DataFrames. Take other columns from the source itself.")
        return self._applied(source, RowLocation(0))

    def _applied(self, source: LocalRows, start: RowLocation, gaps: CoverageCounter | None = None) -> Arrays:
        """`start` is the place of the first row, for errors."""
        inputs = self._encoder.inputs()
        pieces = []
        for arrays in column_batches(source, self.columns, self._multi_columns):
            by_name = self._encoder.conformed(dict(zip(self.columns, map(DictionaryColumn, arrays), strict=True)))
            for column, clock in self._zones.items():
                check_times(column, clock, by_name[column].values)
            given = {input: read_input(input, by_name[input.column]) for input in inputs}
            encoded = self._encoder.encode(given, start)
            if gaps is not None:
                gaps.add(given, encoded)
            pieces.append([encoded[column.name] for column in self._layout.columns])
            start = start._replace(row=start.row + len(arrays[0]))
        data = pieces[0] if len(pieces) == 1 else [concatenate(column) for column in zip(*pieces, strict=True)]
        return self._layout.settled(self._layout.measure(data)).assemble(data)

    def _time_as_fitted(self, column: str, sql: str, type: DataType, session: SparkSession) -> str:
        """SQL for a DataFrame's column of times, which `_applied` can then take without knowing the session."""
        clock = self._zones[column]
        if "timestamp_ntz" in type.simpleString():
            check_time_type(column, clock, pa.timestamp("us"), session)
        wall_clock = wall_clock_type(clock, type)
        return sql if wall_clock is None else f"CAST({sql} AS {wall_clock})"

    @functools.cached_property
    def _multi_columns(self) -> set[str]:
        """The columns that hold lists, as opposed to single values or delimited text."""
        return {input.column for input in self._encoder.inputs() if input.multi and not input.delimiter}

    def save(self, path: str | os.PathLike[str], *, filesystem: FileSystem | None = None) -> None:
        """Write JSON and Arrow files into a new or empty folder, which may be on an object store."""
        write(folder_at(path, filesystem), self._state)

    def _make_layout(self) -> Layout:
        columns: list[Column] = []
        for name, feature in self.features.items():
            columns += feature._output_columns(name, self._encoder)
        outputs = []
        for index, column in enumerate(columns):
            outputs.append(Output(column.name, "padded", (index,)))
            if column.widths:
                outputs.append(Output(f"{column.name}_lengths", "lengths", (index,)))
        for name, count in Counter(output.name for output in outputs).items():
            if count > 1:
                raise FeatureError(f"two features would give the key {name!r}. Rename one.")
        return Layout(tuple(columns), tuple(outputs))


def load(path: str | os.PathLike[str], *, filesystem: FileSystem | None = None) -> Transform:
    """The transform that `Transform.save` wrote. It needs no Spark. Raises `DatasetError` if it is damaged.

    Examples:
        >>> features.fit(spark.range(9), {"id": features.Bucketized(boundaries=[5])}).save("transform")
        >>> features.load("transform").apply({"id": [4, 5]})["id"].tolist()
        [3, 4]
    """
    return Transform(*read(folder_at(path, filesystem)))


def _indexed(state: Fitted) -> Fitted:
    return KeyIndex(state["key"].to_numpy()) if isinstance(state, pa.Table) else state
