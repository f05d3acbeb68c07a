"""Fit features to a DataFrame."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from .._arrow.schema import is_list
from .._base.errors import FeatureError
from .._base.progress import spark_progress
from .._base.spark import is_dataframe
from ._column_types import column_rules, column_types
from ._floats import float_types
from ._in_spark import FrameChunks
from ._inputs import check_fields
from ._kinds.base import Encoder, Feature, columns_of
from ._kinds.label_mean import LabelMean
from ._kinds.vocabulary import Vocabulary
from ._registry import from_definition
from ._sample import SampledNumbers
from ._statistics import Chunks, Statistic, compute_statistics
from ._text_rule import TextRule
from ._transform import Transform
from ._vector_sample import SampledVectors
from ._vocabulary import CountedVocabulary, given_vocabulary
from ._weight_ranges import weight_statistics
from ._zones import time_zones_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

ALL_NUMBERS = ("numbers", "")  # The key of the one sample from which all numeric features learn.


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
    for name, feature in named.items():
        if isinstance(feature, LabelMean):
            raise FeatureError(
                f"feature {name!r} is a label mean, which would leak each training row's label to that row. "
                "Name it under [features] for jobs.prepare or jobs.train, which encode those rows without it."
            )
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
    session: SparkSession | None, chunks: Chunks, features: Mapping[str, Feature], missing: Sequence[str] | None = None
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
    type_of = {name: types.get(feature.column or name) for name, feature in features.items()}
    given_vocabularies = {
        name: given_vocabulary(name, feature, type_of[name] == "float32", text_rule)
        for name, feature in owners.items()
        if isinstance(feature, Vocabulary) and not feature.counted
    }
    statistics, weight_ranges = _learn_from_rows(chunks, encoder)
    statistics |= given_vocabularies
    states = {name: feature._fit(statistics.get(name)) for name, feature in owners.items()}
    fitted = {name: state for name, state in states.items() if state is not None}

    # Doubles that were widened from float32 count as float32.
    doubles = {name: feature for name, feature in features.items() if type_of[name] == "float64"}
    types |= float_types(doubles, {name: state for name, state in fitted.items() if name in doubles})
    for name, state in fitted.items():
        if types.get(features[name].column or name) == "float32":
            fitted[name] = features[name]._rounded_to_float32(state)
    zones = time_zones_of(session, fields, encoder.inputs())
    return Transform(features, encoder.multi, fitted, zones, types, text_rule, weight_ranges)


def _learn_from_rows(chunks: Chunks, encoder: Encoder) -> tuple[dict[str, Any], dict[str, tuple[float, float]]]:
    """Return the counted vocabulary or the sample of each owner that needs one, and each feature's range of weights."""
    statistics: dict[tuple[str, str], Statistic] = {}
    number_groups = {}
    for owner, inputs in encoder.inputs_by_owner().items():
        feature = encoder.features[owner]
        if isinstance(feature, Vocabulary) and feature.counted:
            statistics["values", owner] = CountedVocabulary(inputs, feature.min_count, feature.max_size)
        elif feature._needs_sample() and inputs[0].form == "vector":
            statistics["values", owner] = SampledVectors(inputs[0])
        elif feature._needs_sample():
            number_groups[owner] = inputs
    if number_groups:
        statistics[ALL_NUMBERS] = SampledNumbers(number_groups)
    for name, statistic in weight_statistics(encoder).items():
        statistics["weights", name] = statistic

    results = compute_statistics(chunks, encoder, statistics)
    by_owner = results.pop(ALL_NUMBERS, {})
    by_owner |= {owner: result for (about, owner), result in results.items() if about == "values"}
    return by_owner, {name: result for (about, name), result in results.items() if about == "weights"}
