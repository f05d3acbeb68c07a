"""Keep a fraction the same in any precision. In float32, 0.1 is 0.10000000149, and so would be another category."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyarrow as pa

from ._kinds.base import Feature, Fitted
from ._kinds.bucketized import Bucketized
from ._kinds.vocabulary import Vocabulary
from ._number_texts import fractions_in

# pandas' default CSV parser misses a double by a few units of its last place, and reads at most 17 decimals.
PARSER_ERROR = 8 * float(np.finfo(np.float64).eps)
PARSER_ERROR_NEAR_ZERO = 1e-16
MOST_PARSER_ERROR = 1e-12  # as a share of the number


def nearest_float32(numbers: np.ndarray) -> np.ndarray:
    """float64 again. A number beyond float32's range stays as it is."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32)
    return np.where(np.isinf(rounded), numbers, rounded)


def as_printed(floats: pa.Array) -> pa.Array:
    """float32 as the doubles that they print as: 0.1, and not 0.10000000149."""
    return floats.cast(pa.large_string()).cast(pa.float64())


def snap_to_known(numbers: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Replace each fraction that is a `known` one after float32's rounding or a parser's. `known` is in rising order.

    The result is `numbers` itself if none changes.
    """
    nearest = known[np.searchsorted(known[:-1] / 2 + known[1:] / 2, numbers)]
    sizes = np.abs(nearest)
    tolerance = np.maximum(PARSER_ERROR * sizes, np.minimum(PARSER_ERROR_NEAR_ZERO, MOST_PARSER_ERROR * sizes))
    is_near = (np.abs(numbers - nearest) <= tolerance) | (numbers == nearest_float32(nearest))
    changes = is_near & (numbers != nearest) & (numbers != np.rint(numbers))
    # A midpoint between two neighbouring doubles is rounded to one of them, so a known value may seem to be the other.
    changes[changes] = ~np.isin(numbers[changes], known)
    return np.where(changes, nearest, numbers) if changes.any() else numbers


def known_fractions(feature: Feature, fitted: Fitted) -> np.ndarray:
    """The fractions at which a feature's result jumps: a vocabulary's values, or boundaries."""
    if isinstance(feature, Vocabulary):
        numbers = fractions_in(fitted)
    elif isinstance(feature, Bucketized):
        numbers = fitted
    else:
        numbers = np.zeros(0)
    return numbers[numbers != np.rint(numbers)]


def float_types(
    features: Mapping[str, Feature], fitted: Mapping[str, Fitted]
) -> dict[str, Literal["float32", "float64"]]:
    """The columns whose fitted values show that they came from floats, and in which precision.

    That also finds doubles that were widened from float32, and serves transforms that stored no types.
    """
    seen: dict[str, list[np.ndarray]] = {}
    for name, feature in features.items():
        owner = feature._owner(name)
        if owner in fitted and not feature.part and _learns_values(features[owner]):
            seen.setdefault(feature.column or name, []).append(known_fractions(features[owner], fitted[owner]))
    types: dict[str, Literal["float32", "float64"]] = {}
    for column, parts in seen.items():
        fractions = np.concatenate(parts)
        if (nearest_float32(fractions) != fractions).any():
            types[column] = "float64"
        elif (as_printed(pa.array(fractions.astype(np.float32))).to_numpy() != fractions).any():
            types[column] = "float32"
    return types


def _learns_values(feature: Feature) -> bool:
    """Whether its fitted values come from the training rows, and not from its definition."""
    if isinstance(feature, Bucketized):
        return feature.quantiles is not None
    return isinstance(feature, Vocabulary) and feature.counted
