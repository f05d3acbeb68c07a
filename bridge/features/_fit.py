"""Fit features to a DataFrame."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pyarrow as pa

from .._base.errors import FeatureError
from .._base.progress import spark_progress
from .._base.spark import is_dataframe
from ._kinds.base import Encoder, Feature, Sample
from ._kinds.vocabulary import Vocabulary
from ._registry import from_definition
from ._sample import draw
from ._spark_inputs import SparkInputs
from ._transform import Transform
from ._vocabulary import counted_vocabularies, given_vocabulary
from ._zones import zones_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def fit(frame: DataFrame, features: Mapping[str, Feature | Mapping[str, object]]) -> Transform:
    """Fit `features`, a dict of name to feature, in at most two passes over a Spark DataFrame.

    The result doesn't depend on the partitioning or the order of rows. Raises `FeatureError`.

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
        return _fitted(SparkInputs(frame), named)


def check_references(features: Mapping[str, Feature]) -> None:
    """Check what features say of each other. It needs no data."""
    if not features:
        raise FeatureError("there are no features. Name at least one.")
    for name, feature in features.items():
        feature._check_references(name, features)


def _fitted(inputs: SparkInputs, features: dict[str, Feature]) -> Transform:
    multi = frozenset(name for name, feature in features.items() if feature._is_multi(name, inputs.is_list))
    encoder = Encoder(features, multi, {})
    inputs.select(encoder.inputs(), [])  # any wrong name or type shows here, before a job runs

    owners = {name: feature for name, feature in features.items() if encoder.owner(name) == name}
    statistics = _vocabularies(inputs, encoder, owners) | _samples(inputs, encoder, owners)
    fitted = {name: feature._fit(statistics.get(name)) for name, feature in owners.items()}
    zones = zones_of(inputs.frame.sparkSession, inputs.schema, encoder.inputs())
    return Transform(features, multi, {name: state for name, state in fitted.items() if state is not None}, zones)


def _vocabularies(inputs: SparkInputs, encoder: Encoder, owners: Mapping[str, Feature]) -> dict[str, pa.Table]:
    wanted = {name: feature for name, feature in owners.items() if isinstance(feature, Vocabulary)}
    given = {name: given_vocabulary(name, feature) for name, feature in wanted.items() if not feature.counted}
    counted = {name: feature for name, feature in wanted.items() if feature.counted}
    return given | counted_vocabularies(inputs, encoder, counted)


def _samples(inputs: SparkInputs, encoder: Encoder, owners: Mapping[str, Feature]) -> dict[str, Sample]:
    """Each is over the values of all features that share its owner."""
    sampled = [name for name, feature in owners.items() if feature._needs_sample()]
    if not sampled:
        return {}
    groups = []
    for owner in sampled:
        groups.append([encoder.inputs_of(name)[0] for name in encoder.features if encoder.owner(name) == owner])
    return dict(zip(sampled, draw(inputs, groups), strict=True))
