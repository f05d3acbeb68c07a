"""The feature kinds by name, and conversion between features and the dicts in configs and saved transforms."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from .._base.errors import FeatureError, suggestion
from ._kinds.base import Feature
from ._kinds.bucketized import Bucketized
from ._kinds.crossed import Crossed
from ._kinds.hashed import Hashed
from ._kinds.identity import Identity
from ._kinds.label_mean import LabelMean
from ._kinds.numeric import Numeric
from ._kinds.piecewise import Piecewise
from ._kinds.vector import Vector
from ._kinds.vocabulary import Vocabulary

# A kind's name is its class name in lower case. Saved transforms store it, so it must never change.
KINDS: dict[str, type[Feature]] = {
    "numeric": Numeric,
    "piecewise": Piecewise,
    "vector": Vector,
    "bucketized": Bucketized,
    "identity": Identity,
    "vocabulary": Vocabulary,
    "hashed": Hashed,
    "crossed": Crossed,
    "labelmean": LabelMean,
}

Definition = dict[str, object]


def to_definition(feature: Feature) -> Definition:
    """Return a dict of the feature's kind and of its options that differ from their defaults."""
    definition: Definition = {"kind": type(feature).__name__.lower()}
    for field in dataclasses.fields(feature):
        value = getattr(feature, field.name)
        if value != field.default:
            definition[field.name] = list(value) if isinstance(value, tuple) else value
    return definition


def from_definition(name: str, definition: object) -> Feature:
    """Build a feature from its dict, or return it if it is one already. Raises `FeatureError`."""
    if isinstance(definition, Feature):
        return definition
    try:
        return _feature(definition)
    except FeatureError as error:
        raise FeatureError(f"feature {name!r}: {error}") from None


def _feature(definition: object) -> Feature:
    if not isinstance(definition, Mapping) or not isinstance(definition.get("kind"), str):
        raise FeatureError(f'expected something like {{ kind = "vocabulary" }}, and got {definition!r}.')
    options = dict(definition)
    kind = options.pop("kind")
    if kind not in KINDS:
        raise FeatureError(f"there is no kind {kind!r}. {suggestion(kind, KINDS)}")
    fields = {field.name: field for field in dataclasses.fields(KINDS[kind])}
    unknown = sorted(options.keys() - fields.keys())
    if unknown:
        raise FeatureError(f"the kind {kind} has no option {unknown[0]!r}. {suggestion(unknown[0], fields)}")
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and key not in options:
            raise FeatureError(f"the kind {kind} needs the option {key!r}.")
    return KINDS[kind](**options)
