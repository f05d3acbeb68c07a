"""Turn a stage's Params and a DataFrame into the arguments of `prepare`."""

from __future__ import annotations

from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from tensorspan.bridge._base.spark import with_numbered_columns
from tensorspan.bridge.internal import columns_of

from .._base.errors import JobError
from .._config.config import Config, ConfigTables, read_config
from .._io.label_texts import MOST_LABELS
from .._io.table import Table
from .classes import check_thresholds, declared_classes
from .params import ClassifierParams, StageParams

DATA_SECTIONS = ("data", "split", "features")

# The keys of [data] that a stage's config may not have, and what to use in place of each.
RESERVED_DATA_KEYS = {
    "label": "labelCol",
    "labels": "labelCol",
    "events": "labelCol",
    "task": "labelCol",
    "positive": "labelCol",
    "weight": "weightCol",
    "drop": "featuresCol",
    "path": "the DataFrame",
    "valid": "validationIndicatorCol",
    "test": "Spark's evaluators",
}


def data_settings(stage: StageParams) -> dict[str, Any]:
    """Collect all settings that the prepared data depends on."""
    config = stage.getOrDefault("config")
    names = ("featuresCol", "labelCol", "weightCol", "validationIndicatorCol", "workDir")
    params = {name: stage.getOrDefault(name) for name in names if stage.isDefined(name)}
    return params | {title: config.get(title, {}) for title in DATA_SECTIONS}


def training_rows(stage: StageParams, frame: DataFrame) -> tuple[DataFrame, ConfigTables]:
    """Select the columns that training needs, and build the config's data, split and features sections for them."""
    config = read_config(stage.getOrDefault("config"))
    for key in config.given.get("data", {}).keys() & RESERVED_DATA_KEYS.keys():
        raise JobError(f"a stage's config takes no [data] {key}. Use {RESERVED_DATA_KEYS[key]} instead.")
    if frame.isStreaming:
        raise JobError("the DataFrame is a stream, which has no end. Fit on stored rows, and transform the stream.")
    table = table_of(frame)
    label = stage.getLabelCol()
    weight = stage._given("weightCol") or None
    indicator = stage._given("validationIndicatorCol") or None
    features = _feature_names(stage, config, table)
    split_columns = [name for name in (indicator, config.data.group, config.split.by, config.split.time) if name]
    for name in {label, weight, indicator}.intersection(features):
        raise JobError(f"featuresCol has {name!r}, which is the label, the weight or the indicator. Leave it out.")

    columns = {name: _column(table, name, "for the features") for name in features}
    for name in filter(None, [weight, *split_columns]):
        columns[name] = _column(table, name, "for the weights or the split")
    columns[label] = _column(table, label, "for labelCol")
    data = {"label": label, "weight": weight, "drop": sorted(set(split_columns) - set(features)), "task": "regression"}
    if isinstance(stage, ClassifierParams):
        data["task"] = "binary" if _count_classes(table, label) == 2 else "multiclass"
        columns[label] = columns[label].cast("int")
    split = config.given.get("split", {})
    if indicator:
        _check_indicator(table, indicator, split)
        columns[indicator] = columns[indicator].cast("int")
        split = split | {"time": indicator, "valid": 1}  # As a time, the indicator holds out the rows from 1 on.
    elif config.split.time is None:
        split = {"test": 0} | split  # Spark ML users hold out their own test set
    sections = {"data": config.given.get("data", {}) | data, "split": split, "features": config.given["features"]}
    return table.frame.select(*columns.values()).toDF(*columns), sections


def table_of(frame: DataFrame) -> Table:
    return Table(with_numbered_columns(frame), tuple(frame.columns), "the DataFrame")


def label_classes(table: Table, label: str) -> int | None:
    """Return the number of classes in the label's metadata, if it has one."""
    return declared_classes(table.frame.schema[table.column(label, "for labelCol")])


def check_stage_thresholds(stage: StageParams, frame: DataFrame) -> None:
    """Refuse wrong `thresholds` before the training, and not only once the model scores rows."""
    if isinstance(stage, ClassifierParams) and stage.isSet("thresholds"):
        check_thresholds(stage.getThresholds(), _count_classes(table_of(frame), stage.getLabelCol()))


def _feature_names(stage: StageParams, config: Config, table: Table) -> list[str]:
    """List the feature columns: those in `featuresCol`, and then those that the config's features read."""
    config_columns = columns_of(config.features)
    if not stage.isSet("featuresCol") and "features" not in table.names:
        if config_columns:
            return list(config_columns)
        examples = [name for name in table.names if name != stage.getLabelCol()][:3]
        raise JobError(
            "the DataFrame has no column 'features'. Name a vector, or a list of plain columns, with featuresCol, as "
            f"in featuresCol={examples}."
        )
    features_col = stage.getOrDefault("featuresCol")
    named = [features_col] if isinstance(features_col, str) else features_col
    return list(dict.fromkeys([*named, *config_columns]))


def _column(table: Table, name: str, role: str) -> Column:
    return table.frame[table.column(name, role)]


def _count_classes(table: Table, label: str) -> int:
    """Count the classes as Spark does: by the label's metadata, or else from 0 to its highest value."""
    fix = "Number the classes from 0, as StringIndexer does, or use TensorspanRegressor for a quantity."
    label_type = table.type_of(label)
    if not isinstance(label_type, T.NumericType | T.BooleanType):
        raise JobError(f"the label {label!r} is {label_type.simpleString()}. {fix}")
    value = _column(table, label, "for labelCol").cast("double")
    is_class = (value >= 0) & (value < MOST_LABELS) & (value == F.rint(value))
    highest, wrong = table.frame.select(F.max(value), F.min(F.when(~is_class, value))).collect()[0]
    if wrong is not None:
        raise JobError(f"the label {label!r} holds {wrong:g}, and a class is 0, 1, 2, up to {MOST_LABELS - 1}. {fix}")
    observed = int(highest or 0) + 1
    declared = label_classes(table, label)
    if declared is not None and observed > declared:
        raise JobError(
            f"the label {label!r} holds {highest:g}, and its metadata counts {declared} classes. Index it again."
        )
    return max(declared or observed, 2)


def _check_indicator(table: Table, indicator: str, split: dict[str, Any]) -> None:
    column_type = table.type_of(indicator)
    if not isinstance(column_type, T.BooleanType):
        raise JobError(f"validationIndicatorCol {indicator!r} is {column_type.simpleString()}. Cast it to boolean.")
    if split.keys() - {"negatives"}:
        raise JobError("validationIndicatorCol and the config's [split] both pick validation rows. Remove one.")
