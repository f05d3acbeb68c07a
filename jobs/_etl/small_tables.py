"""Infer the further features that a small table gets. They pay where there are few rows to learn embeddings from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

from tensorspan.bridge.features import LabelMean, Numeric, Piecewise, Vocabulary
from tensorspan.bridge.internal import Feature

from .labels import TargetColumns
from .profile import Profile

PIECES = 48
FEW_VALUES = 32  # A category with more values gets a label mean.
MAX_CLASSES = 8
MAX_MEANS = 32  # of single columns
MAX_PAIR_MEANS = 48  # A pair has one for each class.


def finer_pieces(column: str, profile: Profile, features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Return the piecewise feature for a column of over two numbers. `features` are the column's others."""
    if isinstance(features.get(column), Numeric) and profile.distinct > 2:
        return {f"{column}.piecewise": Piecewise(column, pieces=PIECES)}
    return {}


def label_means(
    inferred: Mapping[str, Feature], profiles: Mapping[str, Profile], targets: TargetColumns
) -> Iterator[tuple[str, LabelMean]]:
    """Yield a name and a label mean for the vocabularies with the most values, and for pairs of them.

    `inferred` has the features of the columns that hold one value in each row. A column of numbers is in no pair.
    """
    if targets.several or not targets.labels or targets.weight:
        return
    (label,) = targets.labels
    outputs = len(label.classes) if label.want == "category" else 1
    if outputs > MAX_CLASSES:
        return
    sizes = {name: profiles[f.column or name].distinct for name, f in inferred.items() if isinstance(f, Vocabulary)}
    largest_first = sorted(sizes, key=lambda name: (-sizes[name], name))
    singles = [name for name in largest_first if sizes[name] > FEW_VALUES][:MAX_MEANS]
    for name in singles:
        yield f"{name}.mean", LabelMean(columns=[name])

    numeric_columns = {feature.column for feature in inferred.values() if isinstance(feature, Numeric)}
    paired = [name for name in singles if inferred[name].column not in numeric_columns]
    while math.comb(len(paired), 2) * outputs > MAX_PAIR_MEANS:
        paired.pop()
    for first, second in itertools.combinations(sorted(paired), 2):
        yield f"{first}.{second}.mean", LabelMean(columns=[first, second])
