"""Fit features to a DataFrame."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from .._arrow.schema import is_list
from .._base.errors import FeatureError
from .._base.progress import spark_progress
from .._base.spark import is_dataframe
from ._column_types import ColumnType, column_rules, column_types
from ._floats import float_types, nearest_float32
from ._in_spark import FrameChunks
from ._inputs import check_fields
from ._kinds.base import Encoder, Feature, Fitted, columns_of
from ._kinds.bucketized import Bucketized
from ._kinds.vocabulary import Vocabulary
from ._registry import from_definition
from ._statistics import Chunks, statistics_of
from ._text_rule import TextRule
from ._transform import Transform
from ._vocabulary import given_vocabulary
from ._weight_ranges import weights_by_feature
from ._zones import time_zones_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def fit(frame: DataFrame, features: Mapping[str, Feature | Mapping[str, object]]) -> Transform:
    """Fit features in one pass over a Spark DataFrame.

    The result doesn't depend on the partitioning or on the order of the rows.

    Args:
        frame: The training rows.
        features: The features by name. Each is an object such as `Vocabulary()`, or a dict as in a config, such as
            `{"kind": "vocabulary"}`.

    Returns:
        The fitted transform.

    Raises:
        FeatureError: If a definition is invalid, or if a column is missing or unsuitable for its feature.
        TypeError: If `frame` is not a Spark DataFrame.

    Examples:
        >>> frame = spark.sql("VALUES ('oslo'), ('rome'), ('rome') AS rows(city)")
        >>> transform = features.fit(frame, {"city": features.Vocabulary()})
        >>> transform.apply({"city": ["rome", "oslo", "lima", None]})["city"].tolist()
        [3, 4, 2, 1]
    """
    if not is_dataframe(frame):
        raise TypeError(f"features are fitted on a Spark DataFrame, not on a {type(frame).__name__}.")
    named = {name: from_definition(name, feature) for name, feature in features.items()}
    check_references(named)
    with spark_progress("fitting", frame.sparkSession):
        return fit_chunks(frame.sparkSession, FrameChunks(frame), named)


def check_references(features: Mapping[str, Feature]) -> None:
    """Check that there are features, and that their references to each other are valid. It needs no data."""
    if not features:
        raise FeatureError("there are no features. Name at least one.")
    for name, feature in features.items():
        feature._check_references(name, features)


def unfitted_encoder(features: Mapping[str, Feature], fields: Mapping[str, pa.Field]) -> Encoder:
    """Build an encoder that only knows each feature's inputs, and refuse wrong column types before a job runs."""
    lists = {name for name, field in fields.items() if is_list(field.type)}
    multi = frozenset(name for name, feature in features.items() if feature._is_multi(name, lists.__contains__))
    encoder = Encoder(features, multi, {})
    check_fields(encoder.inputs(), fields)
    return encoder


def fit_chunks(
    session: SparkSession, chunks: Chunks, features: Mapping[str, Feature], missing: Sequence[str] | None = None
) -> Transform:
    """Fit `features` on the rows of `chunks`.

    If `missing` is given, even if empty, values are cleaned as a file's cells are, and those words mean null.
    """
    fields = chunks.fields(columns_of(features))
    text_rule = None if missing is None else TextRule(tuple(missing))
    types = column_types(fields)
    encoder = unfitted_encoder(features, fields)
    encoder = dataclasses.replace(encoder, rules=column_rules(encoder, {}, types, text_rule))
    owners = {name: feature for name, feature in features.items() if encoder.owner(name) == name}
    vocabularies = {name: feature for name, feature in owners.items() if isinstance(feature, Vocabulary)}
    given_tables = {
        name: given_vocabulary(name, feature, types.get(feature.column or name) == "float32", text_rule)
        for name, feature in vocabularies.items()
        if not feature.counted
    }
    counted = {name: feature for name, feature in vocabularies.items() if feature.counted}
    sampled = [name for name, feature in owners.items() if feature._needs_sample()]

    counted_tables, samples, weight_ranges = statistics_of(
        chunks, encoder, counted, sampled, weights_by_feature(encoder)
    )
    statistics = given_tables | counted_tables | samples
    states = {name: feature._fit(statistics.get(name)) for name, feature in owners.items()}
    fitted = {name: state for name, state in states.items() if state is not None}
    doubles = {name: feature for name, feature in features.items() if types.get(feature.column or name) == "float64"}
    types |= float_types(doubles, {name: state for name, state in fitted.items() if name in doubles})
    fitted |= _boundaries_in_float32(owners, fitted, types)
    clocks = time_zones_of(session, fields, encoder.inputs())
    return Transform(features, encoder.multi, fitted, clocks, types, text_rule, weight_ranges)


def _boundaries_in_float32(
    owners: Mapping[str, Feature], fitted: Mapping[str, Fitted], types: Mapping[str, ColumnType]
) -> dict[str, np.ndarray]:
    """Round the bucket boundaries of float32 columns. A float32 0.7 is below 0.7, but must still reach that bucket."""
    return {
        name: nearest_float32(fitted[name])
        for name, feature in owners.items()
        if isinstance(feature, Bucketized) and types.get(feature.column or name) == "float32"
    }
