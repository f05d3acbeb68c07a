"""The fitted transform: the public face of the features, their fitted states and the code that applies them."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pyarrow as pa

from .._base import html as _html
from .._base.errors import FeatureError, RowLocation, suggestion
from .._base.spark import is_dataframe
from .._base.storage import FileSystem, folder_at
from .._convert.layout import Arrays
from .._convert.spec import Tensor
from ._batches import ArrowEncoder
from ._column_types import ColumnType, column_rules
from ._coverage import CoverageCounter
from ._extension import extend_vocabularies, first_changed_feature
from ._in_spark import FrameChunks, apply_in_spark, check_columns
from ._kinds.base import Encoder, Feature, Fitted, columns_of
from ._kinds.categorical import Categorical, ids_of, size_of
from ._kinds.label_mean import LabelMean
from ._kinds.vocabulary import KeyIndex
from ._local import LocalEncoder
from ._parts import joined, of_columns
from ._raw_columns import RawColumn, example_records, raw_columns
from ._records import LocalRows
from ._statistics import Chunks
from ._stored import State, digest_of, read, without_values, write
from ._text_rule import TextRule
from ._usual_ranges import usual_ranges
from ._zones import TimeZoneInfo, time_as_fitted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DataType

    from .._base.onnx_graph import Graph, Value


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

    Examples:
        >>> frame = spark.sql("VALUES ('oslo', 1.0D), ('rome', 3.0D) AS rows(city, price)")
        >>> transform = features.fit(frame, {"city": features.Vocabulary(), "price": features.Numeric()})
        >>> transform.columns, transform.sizes
        (['city', 'price'], {'city': 5})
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
        self.features = dict(features)
        self.multi = multi
        self.columns = columns_of(features)
        self._fitted = dict(fitted)
        self._label_means = {name: feature for name, feature in features.items() if isinstance(feature, LabelMean)}
        self._zones = dict(zones or {})
        self._state = State(
            self.features, multi, self._fitted, self._zones, dict(types or {}), text_rule, dict(weight_ranges or {})
        )

        # Executors need only a vocabulary's keys, so the encoder doesn't hold its values.
        definitions = {name: without_values(feature) for name, feature in features.items()}
        encoder = Encoder(definitions, multi, {name: _indexed(state) for name, state in fitted.items()})
        rules = column_rules(encoder, fitted, self._state.types, text_rule)
        self._encoder = dataclasses.replace(encoder, rules=rules)
        self._rules = rules
        self._local = LocalEncoder(self._encoder, self._state, rules)
        self._layout = self._local.layout
        self._multi_columns = self._local.list_columns
        self.text_columns = [name for name in rules if rules[name].needs_text and name not in self._multi_columns]

        self._embedded = {name: feature._as_embedded(name, self._encoder) for name, feature in definitions.items()}
        as_embedded = dataclasses.replace(self._encoder, features=self._embedded)
        categorical = [name for name, feature in self._embedded.items() if isinstance(feature, Categorical)]
        self.sizes = {name: size_of(name, as_embedded) for name in categorical}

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
        spec = {}
        for column in self._layout.columns:
            if column.widths:
                spec[column.name] = Tensor(pad=0, shape=column.widths)
            else:
                spec[column.name] = Tensor(shape=column.inner or None)
        return spec

    @functools.cached_property
    def digest(self) -> str:
        """A hash that is equal for transforms with the same features and fitted values."""
        return digest_of(self._state)

    def extend(self, frame: DataFrame) -> Transform:
        """Append a DataFrame's new values to the counted vocabularies.

        Every known value keeps its id. Scaling, boundaries, label means and the widths of indicators stay as they are.

        Args:
            frame: A Spark DataFrame with the columns that those vocabularies read.

        Returns:
            A new transform. This one is unchanged.

        Raises:
            FeatureError: If a column is missing or unsuitable for its feature.
            TypeError: If `frame` is not a Spark DataFrame.

        Examples:
            >>> transform = features.fit(spark.sql("SELECT 'rome' AS city"), {"city": features.Vocabulary()})
            >>> transform.extend(spark.sql("SELECT 'oslo' AS city")).apply({"city": ["rome", "oslo"]})["city"].tolist()
            [3, 4]
        """
        if not is_dataframe(frame):
            raise TypeError(f"a transform is extended by a Spark DataFrame, not by a {type(frame).__name__}.")
        return self._extended(FrameChunks(frame))

    def _extended(self, chunks: Chunks) -> Transform:
        return Transform(*extend_vocabularies(self._state, self._encoder, chunks))

    def _with_fitted(self, states: Mapping[str, Fitted]) -> Transform:
        """Return the transform in which some features have other fitted states."""
        return Transform(*self._state._replace(fitted={**self._fitted, **states}))

    def _of_columns(self, columns: Collection[str]) -> Transform:
        """Return the transform of those features that read only these columns."""
        return Transform(*of_columns(self._state, columns))

    def _joined(self, other: Transform) -> Transform:
        """Return the transform with these features and then those of `other`, which reads other columns."""
        return Transform(*joined(self._state, other._state))

    def _departure_from(self, earlier: Transform) -> str | None:
        return first_changed_feature(self._state, earlier._state)

    def _earlier_ids(self, name: str, earlier: Transform) -> np.ndarray:
        """For each id that a feature has gained since `earlier`, return the id that its value had there."""
        added = self.sizes[name] - earlier.sizes[name]
        if not added:
            return np.zeros(0, np.int32)
        return ids_of(name, earlier._encoder, self._fitted[name]["key"][-added:].combine_chunks())

    def vocabulary(self, name: str) -> pa.Table:
        """List the known values of a vocabulary feature.

        Args:
            name: The feature's name.

        Returns:
            A table of each `id` and its `value` as canonical text, or as bytes if some value isn't UTF-8.

        Raises:
            FeatureError: If there is no such feature, or it has no vocabulary.

        Examples:
            >>> frame = spark.sql("VALUES ('oslo'), ('rome'), ('rome') AS rows(city)")
            >>> features.fit(frame, {"city": features.Vocabulary()}).vocabulary("city").to_pydict()
            {'id': [3, 4], 'value': ['rome', 'oslo']}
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
        types = {owner: self._state.types[column]} if column in self._state.types else {}
        transform = Transform({owner: single_valued}, frozenset(), fitted, types=types, text_rule=self._state.text_rule)
        return np.asarray(transform.apply({owner: values})[owner])

    def _usual_ranges(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return usual_ranges(self._encoder, self._state.weight_ranges)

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

        Examples:
            >>> transform = features.fit(spark.range(9), {"band": features.Bucketized("id", boundaries=[5])})
            >>> transform.apply({"id": [4, 5]})["band"].tolist()
            [3, 4]
            >>> transform.apply(spark.range(9), keep=["id"]).columns
            ['id', 'band']
        """
        if is_dataframe(source):
            kept = [keep] if isinstance(keep, str) else list(keep)
            return apply_in_spark(source, kept, self._arrow_encoder(), self._zones)
        if keep:
            raise FeatureError("keep is for Spark DataFrames. Take other columns from the source itself.")
        return self._applied(source, RowLocation(0))

    def _arrow_encoder(self, fixed_size: Collection[str] = (), only: Sequence[str] | None = None) -> ArrowEncoder:
        """Return the encoder of all features, or of the single-valued ones in `only`."""
        outputs = [column for column in self._layout.columns if only is None or column.name in only]
        return ArrowEncoder(self._encoder, outputs, fixed_size, only)

    def _check_columns(self, fields: Mapping[str, pa.Field], session: SparkSession) -> None:
        check_columns(fields, self._encoder, self._zones, session)

    def _applied(self, source: LocalRows, start: RowLocation, coverage: CoverageCounter | None = None) -> Arrays:
        return self._local.encode(source, start, coverage)

    def _time_as_fitted(self, column: str, sql: str, type: DataType, session: SparkSession) -> str:
        return time_as_fitted(column, self._zones[column], sql, type, session)

    def _raw_columns(self) -> dict[str, RawColumn]:
        return raw_columns(self._state, self._encoder)

    def _example_records(self, count: int, odd_share: float) -> list[dict[str, Any]]:
        return example_records(self._state, self._encoder, count, odd_share)

    def _add_to_graph(self, graph: Graph) -> tuple[dict[str, Value], dict[str, dict[str, Any]]]:
        from ._onnx.features import add_features

        return add_features(graph, self._state, self._encoder, self._rules)

    def save(self, path: str | os.PathLike[str], *, filesystem: FileSystem | None = None) -> None:
        """Save the transform as JSON and Arrow files, which `load` reads.

        Args:
            path: A new or empty folder, which may be a URI on an object store or a path on `filesystem`.
            filesystem: A file system of pyarrow or fsspec.

        Raises:
            DatasetError: If `path` is a file or a folder with content, or if it can't be written.

        Examples:
            >>> transform = features.fit(spark.range(9), {"id": features.Hashed(buckets=4)})
            >>> transform.save("hashed")
            >>> features.load("hashed").digest == transform.digest
            True
        """
        write(folder_at(path, filesystem), self._state)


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
