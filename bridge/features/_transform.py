"""The fitted transform, and the code that applies it without Spark."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pyarrow as pa

from .._arrow.dictionary import DictionaryColumn
from .._arrow.ragged import concatenate
from .._base import html as _html
from .._base.errors import FeatureError, RowLocation, suggestion
from .._base.spark import is_dataframe
from .._base.storage import FileSystem, folder_at
from .._convert.layout import Arrays, Column, Layout, Output
from .._convert.spec import Tensor
from ._batches import ArrowEncoder
from ._column_types import ColumnType, column_rules
from ._coverage import CoverageCounter
from ._in_spark import FrameChunks, apply_in_spark, check_columns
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

# A model takes weights of up to this many times training's largest, which is about as far as 10 deviations.
WEIGHT_REACH = 3.0


class Transform:
    """Fitted features, which turn raw columns into a model's ids and floats.

    Get one from `fit` or `load`, which supply the arguments.

    Args:
        features: The features by name.
        multi: The names of the multi-valued features.
        fitted: What each feature has learned, by name.
        zones: For each column of times, its time zone information at fitting.
        types: Each column's type at fitting.
        text_rule: The cleaning that every cell gets first, if any.
        weight_ranges: The lowest and highest weight in training, by feature name.

    Attributes:
        features: The features by name.
        columns: The columns that the features read.
        multi: The names of the multi-valued features.
        sizes: Each categorical feature's number of ids.
        text_columns: The columns that were fitted as text, and so must be read as text.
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
        # Executors need only a vocabulary's keys, so the encoder doesn't hold its values.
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
        """The spec that converts `apply`'s DataFrame to the same arrays that `apply` gives without Spark."""
        return {
            c.name: Tensor(pad=0, shape=c.widths) if c.widths else Tensor(shape=c.inner or None)
            for c in self._layout.columns
        }

    @functools.cached_property
    def digest(self) -> str:
        """A hash that is equal for transforms with the same features and fitted values."""
        return digest_of(self._state)

    @property
    def _state(self) -> State:
        return State(
            self.features, self.multi, self._fitted, self._zones, self._types, self._text_rule, self._weight_ranges
        )

    def extend(self, frame: DataFrame) -> Transform:
        """Append a DataFrame's new values to the counted vocabularies.

        Every known value keeps its id. Scaling, boundaries and the widths of indicators stay as they are.

        Args:
            frame: A Spark DataFrame with the columns that those vocabularies read.

        Returns:
            A new transform. This one is unchanged.

        Raises:
            FeatureError: If a column is missing or unsuitable for its feature.
            TypeError: If `frame` is not a Spark DataFrame.
        """
        if not is_dataframe(frame):
            raise TypeError(f"a transform is extended by a Spark DataFrame, not by a {type(frame).__name__}.")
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
            is_new = self._encoder.fitted[name].find(table["key"].to_numpy().view(np.uint64)) < 0
            fitted[name] = pa.concat_tables([fitted[name], table.filter(is_new)]).combine_chunks()
        return Transform(*self._state._replace(fitted=fitted))

    def _departure_from(self, earlier: Transform) -> str | None:
        """Name the first feature that neither equals nor extends its counterpart in `earlier`, or return None."""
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
        """For each id that a feature has gained since `earlier`, return the id that its value had there."""
        added = self.sizes[name] - earlier.sizes[name]
        keys = self._fitted[name]["key"][-added:].combine_chunks() if added else None
        return np.zeros(0, np.int32) if keys is None else ids_of(name, earlier._encoder, keys)

    def vocabulary(self, name: str) -> pa.Table:
        """List the known values of a vocabulary feature.

        Args:
            name: The feature's name.

        Returns:
            A table of each `id` and its `value` as canonical text, or as bytes if some value isn't UTF-8.

        Raises:
            FeatureError: If there is no such feature, or it has no vocabulary.
        """
        if name not in self.features:
            raise FeatureError(f"there is no feature {name!r}. {suggestion(name, self.features)}")
        table = self._fitted.get(self._encoder.owner(name))
        if not isinstance(table, pa.Table):
            raise FeatureError(f"feature {name!r} has no vocabulary.")
        ids = np.arange(self.sizes[name] - len(table), self.sizes[name], dtype=np.int32)
        try:
            return pa.table({"id": ids, "value": table["value"].cast(pa.large_string())})
        except pa.ArrowInvalid:  # The values of a binary column may not be UTF-8.
            return pa.table({"id": ids, "value": table["value"]})

    def _ids_of(self, name: str, values: pa.Array) -> np.ndarray:
        """Return the ids `(n,)` that a categorical feature, other than a cross, gives to single values."""
        owner = self._encoder.owner(name)
        reset_options: dict[str, Any] = dict.fromkeys(("column", "part", "delimiter", "length", "weights", "candidate"))
        reset_options.update(sequence=False, indicator=False)
        single_valued = dataclasses.replace(self.features[owner], **reset_options)
        fitted = {owner: self._fitted[owner]} if owner in self._fitted else {}
        column = self.features[name].column or name
        types = {owner: self._types[column]} if column in self._types else {}
        transform = Transform({owner: single_valued}, frozenset(), fitted, types=types, text_rule=self._text_rule)
        return np.asarray(transform.apply({owner: values})[owner])

    def _usual_ranges(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the lowest and highest float32 that a model should get, for each key that `apply` doesn't clip."""
        ranges = {name: feature._usual_range(name, self._encoder) for name, feature in self.features.items()}
        for name, ends in self._weight_ranges.items():
            feature = self._embedded[name]
            if not isinstance(feature, Categorical):  # A dense vector has no weights.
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
        """Compute the features of some rows.

        Args:
            source: A Spark DataFrame or, without a JVM, an Arrow stream, a pandas frame, a dict of columns, a list of
                records or a single record. Columns that no feature reads are ignored.
            keep: Columns of a Spark DataFrame to pass through, ahead of the features.

        Returns:
            A DataFrame if `source` is one, and otherwise a dict of arrays `(n, ...)`.

        Raises:
            FeatureError: If a column is missing or unsuitable for its feature, or if `keep` is given for local data.
        """
        if is_dataframe(source):
            kept = [keep] if isinstance(keep, str) else list(keep)
            return apply_in_spark(source, kept, self._arrow_encoder(), self._zones)
        if keep:
            raise FeatureError("keep is for Spark DataFrames. Take other columns from the source itself.")
        return self._applied(source, RowLocation(0))

    def _arrow_encoder(self, fixed_size: Collection[str] = ()) -> ArrowEncoder:
        return ArrowEncoder(self._encoder, self._layout.columns, fixed_size)

    def _check_columns(self, fields: Mapping[str, pa.Field], session: SparkSession) -> None:
        check_columns(fields, self._encoder, self._zones, session)

    def _applied(self, source: LocalRows, start: RowLocation, gaps: CoverageCounter | None = None) -> Arrays:
        """Apply the features to local data. `start` is the position of the first row, for error messages."""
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
        """Wrap the SQL for a column of times in any cast that lets `_applied` read it without knowing the session."""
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
        """Save the transform as JSON and Arrow files, which `load` reads.

        Args:
            path: A new or empty folder, which may be a URI on an object store or a path on `filesystem`.
            filesystem: A file system of pyarrow or fsspec.

        Raises:
            DatasetError: If `path` is a file or a folder with content, or if it can't be written.
        """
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
    """Load a transform that `Transform.save` wrote. It needs no Spark.

    Args:
        path: The transform's folder, which may be a URI or a path on `filesystem`.
        filesystem: A file system of pyarrow or fsspec.

    Returns:
        The fitted transform.

    Raises:
        DatasetError: If a file is missing or damaged, or has a newer format.

    Examples:
        >>> features.fit(spark.range(9), {"id": features.Bucketized(boundaries=[5])}).save("transform")
        >>> features.load("transform").apply({"id": [4, 5]})["id"].tolist()
        [3, 4]
    """
    return Transform(*read(folder_at(path, filesystem)))


def _indexed(state: Fitted) -> Fitted:
    """Replace a vocabulary's table with an index of its keys. Any other state is returned unchanged."""
    return KeyIndex(state["key"].to_numpy()) if isinstance(state, pa.Table) else state
