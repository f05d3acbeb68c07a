"""Print what the ETL decided: the labels' classes, each column's features, and the sets' sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tensorspan.bridge.features import Transform
from tensorspan.bridge.internal import columns_of

from .._artifacts.records import AnyClasses, Classes, Recipe
from .._base.console import Console
from .sets import SetSize

SHOWN_CLASSES = 8


def print_summary(
    recipe: Recipe, transform: Transform, sets: Mapping[str, SetSize], labels: Iterable[str], console: Console
) -> None:
    for label in labels:
        console.say(f"label: {label!r}, {_described(recipe.classes_of(label))}")

    print_columns("columns", recipe, transform, console)
    console.say("rows: " + ", ".join(f"{name} {_size(rows)}" for name, rows in sets.items()))


def print_columns(title: str, recipe: Recipe, transform: Transform, console: Console) -> None:
    uses: dict[str, list[str]] = {}
    pairs = [name for name, feature in transform._label_means.items() if len(feature.columns) > 1]
    for name, feature in transform.features.items():
        if name not in transform._label_means:
            uses.setdefault(feature.column or name, []).append(transform._described(name))
    for name in transform._label_means:
        if name not in pairs:
            (column,) = columns_of(transform.features, [name])
            uses[column].append(transform._described(name))
    used = [[column, " + ".join(descriptions)] for column, descriptions in uses.items()]
    left_out = [[column, f"left out: {reason}"] for column, reason in recipe.left_out.items()]
    console.say(f"{title}:")
    console.table(used + left_out)
    if pairs:
        paired = ", ".join(map(repr, columns_of(transform.features, pairs)))
        console.say(f"label means of {len(pairs):,} pair(s) of {paired}")
    if recipe.left_out and not console.shows:
        reasons = "; ".join(f"{column!r}: {reason}" for column, reason in recipe.left_out.items())
        console.warn(
            f"columns are left out. {reasons}. To use one, name it under [features]. To silence this, name them in "
            "drop under [data]."
        )


def _described(classes: AnyClasses) -> str:
    if isinstance(classes, Classes):
        return f"with {classes.positive!r} as positive and {classes.negative!r} as negative"
    if classes is None:
        return "a number"
    more = ", ..." if len(classes) > SHOWN_CLASSES else ""
    return f"with {len(classes):,} classes: {', '.join(map(repr, classes[:SHOWN_CLASSES]))}{more}"


def _size(size: SetSize) -> str:
    if size.positives is None:
        return f"{size.rows:,}"
    return f"{size.rows:,} ({size.positives / size.rows:.1%} positive)"
