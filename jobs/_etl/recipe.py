"""Build the recipe, which says what a job learns from and how each column is read, anew or from an earlier run's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import pyarrow as pa

from tensorspan.bridge._arrow.lists import is_string
from tensorspan.bridge._arrow.schema import is_list
from tensorspan.bridge.features import Crossed, LabelMean, Vector
from tensorspan.bridge.internal import Feature, columns_of, from_definition

from .._artifacts.records import AnyClasses, ReadType, Recipe
from .._base.errors import JobError
from .._config.config import Config, definitions_of
from .._io.finite import is_number
from .._io.table import Table
from .labels import class_types, target_column_types

Features = dict[str, Feature]


def new_recipe(
    table: Table, features: Features, left_out: dict[str, str], classes: dict[str, AnyClasses], config: Config
) -> Recipe:
    column_types = {name: table.arrow_types[name] for name in columns_of(features)}
    configured = feature_column_types(config.features)
    return Recipe(
        classes=classes.get(config.data.label or ""),
        labels=classes if config.data.labels else None,
        columns={name: _read_type(type, configured.get(name)) for name, type in column_types.items()},
        types={name: _value_type(type) for name, type in column_types.items()} | class_types(table, config),
        features=definitions_of(features),
        left_out=left_out,
        habits=table.habits,
    )


def inherited_features(earlier: Recipe) -> Features:
    return {name: from_definition(name, definition) for name, definition in earlier.features.items()}


def inherit_recipe(table: Table, earlier: Recipe, classes: dict[str, AnyClasses], config: Config) -> Recipe:
    accounted_for = {*earlier.columns, *target_column_types(config), *config.data.drop}
    left_out = {name: "the earlier run didn't use it" for name in table.names if name not in accounted_for}
    labels = classes if config.data.labels else None
    return dataclasses.replace(earlier, left_out=left_out, classes=classes.get(config.data.label or ""), labels=labels)


def feature_column_types(features: Mapping[str, Feature]) -> dict[str, ReadType]:
    """Return the type that each configured feature needs its column of text to be read as."""
    read_types: dict[str, ReadType] = {}
    for name, feature in features.items():
        if isinstance(feature, LabelMean):  # A column without a feature of its own gets a vocabulary.
            read_types |= {other: "category" for other in feature.columns if other not in (*features, *read_types)}
        if isinstance(feature, Crossed | LabelMean):
            continue
        column = feature.column or name
        delimited = getattr(feature, "delimiter", None)
        if feature.part:
            read_types[column] = "time"
        elif isinstance(feature, Vector):
            read_types[column] = "any"
        elif delimited:
            read_types[column] = "text"
        elif feature._reads == "number":
            read_types[column] = "number"
        else:
            read_types.setdefault(column, "category")
        if weights := getattr(feature, "weights", None):
            read_types[weights] = "text" if delimited else "number"
    return read_types


def _read_type(type: pa.DataType, configured: ReadType | None) -> ReadType:
    """Return the type that later files must read a column as, so that they agree with the training data."""
    if is_string(type):
        return "text"
    if pa.types.is_date(type) or pa.types.is_timestamp(type):
        return "time"
    return configured or ("number" if is_number(type) else "category")


def _value_type(type: pa.DataType) -> str | None:
    """Return the name of the numeric or boolean type of a column or of its lists' items, or None for other types."""
    if is_list(type):
        type = type.value_type
    is_plain = pa.types.is_primitive(type) and not pa.types.is_temporal(type)
    return str(type) if is_plain else None


def check_names(table: Table, config: Config, features: Mapping[str, Feature]) -> None:
    """Raise `JobError` if a named column is absent, or if a feature reads a label, the weight or a dropped column."""
    data = config.data
    for name in data.drop:
        if name not in table.names:
            table.column(name, "to drop")
    for name in data.every_label:
        table.column(name, "for the label")
    roles = {
        "for the weight": data.weight,
        "for the group": data.group,
        "to split by": config.split.by or config.split.time,
    }
    for role, column in roles.items():
        if column is not None:
            table.column(column, role)
    forbidden = dict.fromkeys(data.drop, "dropped") | {data.weight: "the weight"}
    forbidden |= dict.fromkeys(data.every_label, "the label")
    for name in columns_of(features):
        table.column(name, "for a feature")
        if name in forbidden:
            raise JobError(f"a feature reads {name!r}, which is {forbidden[name]}. Change one.")
