"""The columns of a row that aren't features: its labels, its weight and its group."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge.internal import DictionaryColumn, as_doubles, dictionary_encoded

from .._artifacts.records import AnyClasses, Classes, ReadType, Recipe
from .._assembly.targets.registry import target_of
from .._assembly.targets.target import Labels, LabelWant
from .._assembly.targets.tasks import task_named
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._io.class_texts import class_texts, class_type, class_values
from .._io.finite import LARGEST, NumberStats, check_numbers, is_number, merge_number_stats, summarize
from .._io.label_texts import MISSING, LabelCounts, count_labels, label_texts, merge_label_counts
from .._io.table import Table

UNKNOWN = -1  # the code of a label that is none of the classes


class TargetStats(NamedTuple):
    """With an entry for each label."""

    counts: list[LabelCounts]
    numbers: list[NumberStats]
    weights: NumberStats


def merged_summary(parts: Iterable[Sequence[Any]]) -> TargetStats:
    """Of one or more summaries, which may have come as JSON."""
    counts, numbers, weights = zip(*parts, strict=True)
    by_label = [list(zip(*entries, strict=True)) for entries in (counts, numbers)]
    return TargetStats(
        list(map(merge_label_counts, by_label[0])),
        list(map(merge_number_stats, by_label[1])),
        merge_number_stats(weights),
    )


class LabelColumn(NamedTuple):
    """A label, and what is known of it once its table is read.

    `classes` has their texts, and a binary label's positive one is the second. `counts` has the rows of each class or,
    for a number with few values, of each value. `total` is the number that marks a row of totals.
    """

    name: str
    want: LabelWant
    classes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    total: float | None = None

    def texts(self, values: pa.Array) -> list[str]:
        return label_texts(values) if self.want == "text" else class_texts(values)

    def codes(self, column: DictionaryColumn) -> np.ndarray:
        """Doubles: a number, or its class's place. NaN for a missing label."""
        if self.want == "number":
            return column.by_row(as_doubles(column.values))
        places = {MISSING: np.nan} | {text: place for place, text in enumerate(self.classes)}
        return column.by_row(np.array([places.get(text, UNKNOWN) for text in self.texts(column.values)], np.float64))


@dataclass(frozen=True)
class TargetColumns:
    """Only one of `several` labels may be missing."""

    labels: tuple[LabelColumn, ...]
    several: bool
    weight: str | None
    group: str | None

    @property
    def names(self) -> list[str]:
        return [*(label.name for label in self.labels), *filter(None, [self.weight, self.group])]

    @property
    def is_binary(self) -> bool:
        return not self.several and any(label.want == "text" for label in self.labels)

    @property
    def has_few_values(self) -> bool:
        return all(label.counts for label in self.labels)

    def weights(self, columns: Mapping[str, DictionaryColumn], rows: int) -> np.ndarray:
        """Return each row's weight as a double. It is 0 for a row that counts for nothing, such as one of totals."""
        weights = np.ones(rows)
        if self.weight is not None:
            weights *= columns[self.weight].by_row(as_doubles(columns[self.weight].values))
        for label in self.labels:
            if label.total is not None:
                weights[label.codes(columns[label.name]) == label.total] = 0
        return weights

    def summary(self, columns: Mapping[str, DictionaryColumn], rows: int) -> TargetStats:
        """Describe the weights, and the labels of the rows that have weight."""
        summary = TargetStats([], [], NumberStats() if self.weight is None else summarize(columns[self.weight], 0))
        counted = np.flatnonzero(self.weights(columns, rows))
        for label in self.labels:
            column = columns[label.name]
            if len(counted) < rows:
                column = dictionary_encoded(column.take(counted).rows())
            summary.counts.append(count_labels(column, label.texts))
            is_numeric = label.want == "number"
            summary.numbers.append(summarize(column, -LARGEST, self.several) if is_numeric else NumberStats())
        return summary

    def label_values(self, columns: Mapping[str, DictionaryColumn], rows: int) -> np.ndarray:
        """Doubles `(n,)`, or `(n, labels)` for several, or booleans for a binary one. Without any, all are true."""
        codes = [label.codes(columns[label.name]) for label in self.labels]
        if self.several:
            return np.column_stack(codes)
        if not codes:
            return np.ones(rows, bool)
        return codes[0] == 1 if self.is_binary else codes[0]

    def values(self, columns: Mapping[str, DictionaryColumn], rows: int) -> dict[str, np.ndarray]:
        """`label`; and if the config has them, `weight`, a double, and `group`, a 64-bit key."""
        values = {"label": self.label_values(columns, rows)}
        if self.weight is not None:
            values["weight"] = columns[self.weight].by_row(as_doubles(columns[self.weight].values))
        if self.group is not None:
            values["group"] = columns[self.group].row_keys()
        return values


def with_classes(targets: TargetColumns, classes: Mapping[str, AnyClasses]) -> TargetColumns:
    """No method, since those go to executors by value, and a record's class can't once msgspec has read one."""
    labels = tuple(label._replace(classes=texts_of(classes[label.name])) for label in targets.labels)
    return replace(targets, labels=labels)


def with_label_stats(targets: TargetColumns, summary: TargetStats, totals: Mapping[str, float]) -> TargetColumns:
    """Give labels that have their classes their `counts` and their `total`."""
    labels = []
    for label, found in zip(targets.labels, summary.counts, strict=True):
        found = found or {}
        counts = [found.get(text, 0) for text in label.classes] if label.classes else found.values()
        labels.append(label._replace(counts=tuple(counts), total=totals.get(label.name)))
    return replace(targets, labels=tuple(labels))


def texts_of(classes: AnyClasses) -> tuple[str, ...]:
    return (classes.negative, classes.positive) if isinstance(classes, Classes) else tuple(classes or ())


def known_classes(recipe: Recipe, config: Config) -> dict[str, AnyClasses]:
    return {name: recipe.classes_of(name) for name in config.data.every_label}


def target_column_types(config: Config, recipe: Recipe | None = None) -> dict[str, ReadType]:
    """How files must read these columns, after those of a `recipe`. The group's goes by its feature."""
    wants: dict[str, ReadType] = {}
    if config.data.weight:
        wants[config.data.weight] = "number"
    for name, label in config.data.every_label.items():
        wants[name] = task_named(label.task).label_want
        if wants[name] == "category" and recipe is not None and recipe.types[name] is None:
            wants[name] = "text"
    return wants


def columns_for(config: Config) -> TargetColumns:
    data = config.data
    labels = tuple(LabelColumn(name, task_named(label.task).label_want) for name, label in data.every_label.items())
    return TargetColumns(labels, bool(data.labels), data.weight or None, data.group or None)


def target_columns(table: Table, config: Config) -> TargetColumns:
    """Refuses a column that is missing, or of the wrong type."""
    targets = columns_for(config)
    roles = [("weight", targets.weight, True), ("group", targets.group, False)]
    roles += [("label", label.name, label.want == "number") for label in targets.labels]
    for role, name, needs_number in roles:
        if name is None:
            continue
        table.column(name, f"for the {role}")
        if needs_number and not is_number(table.arrow_types[name]):
            found = table.type_of(name).simpleString()
            raise JobError(f"the {role} {name!r} of {table.source} must be a number, and is {found}. Cast it.")
    return targets


def class_types(table: Table, config: Config) -> dict[str, str | None]:
    """Of the multiclass labels."""
    labels = [label.name for label in columns_for(config).labels if label.want == "category"]
    return {name: class_type(table.arrow_types[name]) for name in labels}


def check_target(
    summary: TargetStats, table: Table, config: Config, console: Console, known: Recipe | None
) -> dict[str, AnyClasses]:
    """Check every label and weight, and return each label's classes. `known` has those of the training data."""
    data = config.data
    check_numbers(summary.weights, f"the weight {data.weight!r} of {table.source}", ", at least 0")
    if data.weight and not summary.weights.nonzero:
        raise JobError(f"the weight {data.weight!r} of {table.source} is 0 in all rows. Correct it, or leave it out.")
    types = class_types(table, config)
    classes = {}
    for (name, label), counts, numbers in zip(data.every_label.items(), summary.counts, summary.numbers, strict=True):
        where = f"the label {name!r} of {table.source}"
        check_numbers(numbers, where)
        missing = counts.pop(MISSING, 0) if counts else 0
        if missing and not data.labels:
            raise JobError(f"{where} is missing in {missing:,} row(s). Fill it in, or remove those rows.")
        if missing and not counts:
            raise JobError(f"{where} is missing in all rows. Fill it in, or leave that label out.")
        labels = Labels(where, numbers, counts, types.get(name))
        of_training = known.classes_of(name) if known else None
        classes[name] = task_named(label.task).check_labels(labels, label, console, of_training)
        if known and isinstance(of_training, list):
            _check_type_of_classes(texts_of(classes[name]), known.types[name], where)
    return classes


def _check_type_of_classes(texts: Sequence[str], type: str | None, where: str) -> None:
    try:
        class_values(texts, type)
    except pa.ArrowInvalid as error:
        raise JobError(f"{where} has a class that is no {type}, as those of training are: {error}. Cast it.") from None


def target_dtypes(config: Config) -> dict[str, str]:
    """Those columns' dtypes in prepared data."""
    dtypes = {"label": target_of(config).label_dtype}
    if config.data.weight:
        dtypes["weight"] = "float64"
    if config.data.group:
        dtypes["group"] = "int64"
    return dtypes
