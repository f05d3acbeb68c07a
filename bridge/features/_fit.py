"""Fit features to a DataFrame."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.errors import suggestion
from .._base.progress import spark_progress
from .._sources.source import is_dataframe
from ._encode import Encoder
from ._kinds import Bucketized, Categorical, Crossed, Feature, FeatureError, Numeric, Vocabulary, from_dict
from ._sample import draw
from ._transform import Transform
from ._vocabulary import counted_vocabularies, given_vocabulary


def fit(frame: Any, features: Mapping[str, Any]) -> Transform:
    """Fit `features`, a dict of name to feature, in at most two passes over a Spark DataFrame.

    The result doesn't depend on the partitioning or the order of rows. Raises `FeatureError`.
    """
    if not is_dataframe(frame):
        raise TypeError(f"features are fitted on a Spark DataFrame, not on a {type(frame).__name__}.")
    named = {name: from_dict(name, feature) for name, feature in features.items()}
    check_references(named)
    with spark_progress("fitting", frame.sparkSession):
        return _fitted(frame, named)


def _fitted(frame: Any, named: dict[str, Feature]) -> Transform:
    from ._spark_inputs import SparkInputs

    inputs = SparkInputs(frame)
    multi = frozenset(
        name
        for name, f in named.items()
        if isinstance(f, Categorical)
        and not isinstance(f, Crossed)
        and (f.delimiter or f.sequence or f.length or inputs.is_list(f.column or name))
    )
    encoder = Encoder(named, multi, {})
    for name, feature in named.items():
        if isinstance(feature, Crossed) and any(input.multi for input in encoder.inputs_of(name)):
            raise FeatureError(f"feature {name!r} crosses a multi-valued feature. Cross single values only.")
    inputs.select(encoder.inputs(), [])  # any wrong name or type shows here, before a job runs

    owners = {name: feature for name, feature in named.items() if encoder.owner(name) == name}
    vocabularies = {name: f for name, f in owners.items() if isinstance(f, Vocabulary)}
    fitted: dict[str, Any] = {name: given_vocabulary(name, f) for name, f in vocabularies.items() if not f.counted}
    if counted := {name: f for name, f in vocabularies.items() if f.counted}:
        fitted |= counted_vocabularies(inputs, encoder, counted)
    sampled: dict[str, Any] = {}
    for name, feature in owners.items():
        if isinstance(feature, Bucketized) and feature.boundaries is not None:
            fitted[name] = np.array(feature.boundaries, np.float64)
        elif isinstance(feature, Bucketized | Numeric):
            sampled[name] = feature
    groups = [[encoder.inputs_of(name)[0] for name in named if encoder.owner(name) == owner] for owner in sampled]
    for (name, f), sample in zip(sampled.items(), draw(inputs, groups) if groups else [], strict=True):
        fitted[name] = sample.moments(f.scale == "log") if isinstance(f, Numeric) else sample.boundaries(f.quantiles)
    return Transform(named, multi, fitted)


def check_references(features: Mapping[str, Feature]) -> None:
    """Check what features say of each other. It needs no data."""
    if not features:
        raise FeatureError("there are no features. Name at least one.")
    for name, feature in features.items():
        candidate = getattr(feature, "candidate", None)
        if candidate and (candidate == name or not isinstance(features.get(candidate), Categorical)):
            raise FeatureError(
                f"feature {name!r} has the candidate {candidate!r}, which must be another categorical feature. "
                f"{suggestion(candidate, [other for other in features if other != name])}"
            )
        if not isinstance(feature, Categorical) or feature.shared is None:
            continue
        if feature.shared not in features:
            raise FeatureError(
                f"feature {name!r} shares {feature.shared!r}, which is no feature. "
                f"{suggestion(feature.shared, features)}"
            )
        owner: Any = features[feature.shared]
        if type(owner) is not type(feature) or owner.shared:
            raise FeatureError(f"feature {name!r} can share only with a {type(feature).__name__} that shares no other.")
        general = {field.name for field in dataclasses.fields(Categorical)} - {"dim"} | {"columns"}
        for field in dataclasses.fields(feature):
            mine = getattr(feature, field.name)
            if field.name not in general and mine not in (field.default, getattr(owner, field.name)):
                raise FeatureError(f"feature {name!r} shares {feature.shared!r}, so set {field.name} there alone.")
