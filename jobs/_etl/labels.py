"""Check, count and encode the columns that aren't features: a row's labels, its weight and its group."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorspan.bridge._arrow.dictionary import DictionaryColumn, dictionary_encoded
from tensorspan.bridge._arrow.numbers import as_doubles

from .._artifacts.records import AnyClasses, Classes, ReadType, Recipe
from .._assembly.targets.target import Labels, LabelWant
from .._assembly.targets.tasks import task_named
from .._base.console import Console
from .._base.errors import JobError
from .._config.config import Config
from .._io.class_texts import class_texts, class_type, class_values
from .._io.finite import LARGEST, NumberStats, check_numbers, is_number, merge_number_stats, summarize
from .._io.label_texts import MISSING, LabelCounts, count_labels, label_texts, merge_label_counts
from .._io.table import Table

UNKNOWN = -1  # the code of a label value that is none of the known classes


class TargetStats(NamedTuple):
    """Mergeable statistics of the labels and the weights. `counts` and `numbers` have an entry for each label."""

    counts: list[LabelCounts]
    numbers: list[NumberStats]
    weights: NumberStats


def merge_target_stats(parts: Iterable[Sequence[Any]]) -> TargetStats:
    """Merge one or more `TargetStats`, which may have been decoded from JSON as plain lists."""
    counts, numbers, weights = zip(*parts, strict=True)
    return TargetStats(
        [merge_label_counts(of_one_label) for of_one_label in zip(*counts, strict=True)],
        [merge_number_stats(of_one_label) for of_one_label in zip(*numbers, strict=True)],
        merge_number_stats(weights),
    )


class LabelColumn(NamedTuple):
    """A label column, with what is known about it once its table has been read.

    `classes` has the classes' texts, of which the second is a binary label's positive class. `counts` has the number of
    rows of each class or, for a numeric label with few values, of each value. `total` is the value that marks a row of
    totals.
    """

    name: str
    want: LabelWant
    classes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    total: float | None = None

    def texts(self, values: pa.Array) -> list[str]:
        return label_texts(values) if self.want == "text" else class_texts(values)

    def codes(self, column: DictionaryColumn) -> np.ndarray:
        """Return each row's label as float64: its number, or the index of its class. A missing label is NaN."""
        if self.want == "number":
            return column.by_row(as_doubles(column.values))
        code_of_text = {MISSING: np.nan} | {text: index for index, text in enumerate(self.classes)}
        codes = [code_of_text.get(text, UNKNOWN) for text in self.texts(column.values)]
        return column.by_row(np.array(codes, np.float64))


@dataclass(frozen=True)
class TargetColumns:
    """A job's label, weight and group columns. A label may be missing in a row only if there are `several`."""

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
        """Return each row's weight as float64. It is 0 for a row that must not count, such as a row of totals."""
        weights = np.ones(rows)
        if self.weight is not None:
            weights *= columns[self.weight].by_row(as_doubles(columns[self.weight].values))
        for label in self.labels:
            if label.total is not None:
                weights[label.codes(columns[label.name]) == label.total] = 0
        return weights

    def summary(self, columns: Mapping[str, DictionaryColumn], rows: int) -> TargetStats:
        """Compute the statistics of the weights, and of the labels of the rows whose weight isn't 0."""
        weight_stats = NumberStats() if self.weight is None else summarize(columns[self.weight], 0)
        summary = TargetStats([], [], weight_stats)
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
        """Return the labels as float64 `(rows,)`, or `(rows, labels)` if there are several.

        A single binary label gives booleans. Without any label, every row is true.
        """
        codes = [label.codes(columns[label.name]) for label in self.labels]
        if self.several:
            return np.column_stack(codes)
        if not codes:
            return np.ones(rows, bool)
        return codes[0] == 1 if self.is_binary else codes[0]

    def values(self, columns: Mapping[str, DictionaryColumn], rows: int) -> dict[str, np.ndarray]:
        """Return the arrays `label` and, if the config has them, `weight` (float64) and `group` (an int64 key)."""
        values = {"label": self.label_values(columns, rows)}
        if self.weight is not None:
            values["weight"] = columns[self.weight].by_row(as_doubles(columns[self.weight].values))
        if self.group is not None:
            values["group"] = columns[self.group].row_keys()
        return values


def with_classes(targets: TargetColumns, classes: Mapping[str, AnyClasses]) -> TargetColumns:
    """Return `targets` with each label's `classes` filled in.

    This is not a method, because `TargetColumns` is pickled by value for the executors with all that its methods refer
    to. A record's class can't be pickled that way once msgspec has read such a record.
    """
    labels = tuple(label._replace(classes=texts_of(classes[label.name])) for label in targets.labels)
    return replace(targets, labels=labels)


def with_label_stats(targets: TargetColumns, summary: TargetStats, totals: Mapping[str, float]) -> TargetColumns:
    """Return `targets` with each label's `counts` and `total` filled in. The labels must have their `classes`."""
    labels = []
    for label, label_counts in zip(targets.labels, summary.counts, strict=True):
        label_counts = label_counts or {}
        counts = [label_counts.get(text, 0) for text in label.classes] if label.classes else label_counts.values()
        labels.append(label._replace(counts=tuple(counts), total=totals.get(label.name)))
    return replace(targets, labels=tuple(labels))


def texts_of(classes: AnyClasses) -> tuple[str, ...]:
    return (classes.negative, classes.positive) if isinstance(classes, Classes) else tuple(classes or ())


def known_classes(recipe: Recipe, config: Config) -> dict[str, AnyClasses]:
    return {name: recipe.classes_of(name) for name in config.data.every_label}


def target_column_types(config: Config, recipe: Recipe | None = None) -> dict[str, ReadType]:
    """Return the types to read the label and weight columns as, in agreement with `recipe` if there is one.

    The group column isn't included, since its feature decides its type.
    """
    read_types: dict[str, ReadType] = {}
    if config.data.weight:
        read_types[config.data.weight] = "number"
    for name, label in config.data.every_label.items():
        read_types[name] = task_named(label.task).label_want
        if read_types[name] == "category" and recipe is not None and recipe.types[name] is None:
            read_types[name] = "text"
    return read_types


def columns_for(config: Config) -> TargetColumns:
    data = config.data
    labels = tuple(LabelColumn(name, task_named(label.task).label_want) for name, label in data.every_label.items())
    return TargetColumns(labels, bool(data.labels), data.weight or None, data.group or None)


def target_columns(table: Table, config: Config) -> TargetColumns:
    """Return the config's target columns. Raises `JobError` if the table lacks one, or has it with the wrong type."""
    targets = columns_for(config)
    roles = [("weight", targets.weight, True), ("group", targets.group, False)]
    roles += [("label", label.name, label.want == "number") for label in targets.labels]
    for role, name, needs_number in roles:
        if name is None:
            continue
        table.column(name, f"for the {role}")
        if needs_number and not is_number(table.arrow_types[name]):
            actual = table.type_of(name).simpleString()
            raise JobError(f"the {role} {name!r} of {table.source} must be a number, and is {actual}. Cast it.")
    return targets


def class_types(table: Table, config: Config) -> dict[str, str | None]:
    """Return the `class_type` of each multiclass label, by column."""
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
        training_classes = known.classes_of(name) if known else None
        classes[name] = task_named(label.task).check_labels(labels, label, console, training_classes)
        if known and isinstance(training_classes, list):
            _check_type_of_classes(texts_of(classes[name]), known.types[name], where)
    return classes


def _check_type_of_classes(texts: Sequence[str], type: str | None, where: str) -> None:
    try:
        class_values(texts, type)
    except pa.ArrowInvalid as error:
        raise JobError(f"{where} has a class that is no {type}, as those of training are: {error}. Cast it.") from None


def target_dtypes(config: Config, label_dtype: str) -> dict[str, str]:
    """Return the dtypes that the label, the weight and the group have in prepared data."""
    dtypes = {"label": label_dtype}
    if config.data.weight:
        dtypes["weight"] = "float64"
    if config.data.group:
        dtypes["group"] = "int64"
    return dtypes
