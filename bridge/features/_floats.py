"""Keep a fraction in the same category or bucket in any precision. In float32, 0.1 is 0.10000000149."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pyarrow as pa

from ._kinds.base import Feature, Fitted, nearest_float32

# pandas' default CSV parser can be off by a few units in the last place, and reads at most 17 decimals.
PARSER_ERROR = 8 * float(np.finfo(np.float64).eps)
PARSER_ERROR_NEAR_ZERO = 1e-16
MAX_RELATIVE_PARSER_ERROR = 1e-12  # Relative to the number.


def as_printed(floats: pa.Array) -> pa.Array:
    """Widen float32 values to the doubles that they print as: 0.1, and not 0.10000000149."""
    return floats.cast(pa.large_string()).cast(pa.float64())


def snap_to_known(numbers: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Restore each fraction that differs from a `known` one only by float32's rounding or by a parser's error.

    `known` is in ascending order. If nothing changes, the result is `numbers` itself.
    """
    nearest = known[np.searchsorted(known[:-1] / 2 + known[1:] / 2, numbers)]
    is_near = (np.abs(numbers - nearest) <= parser_tolerance(nearest)) | (numbers == nearest_float32(nearest))
    changes = is_near & (numbers != nearest) & (numbers != np.rint(numbers))
    # A midpoint between two neighbouring doubles is rounded to one of them, so a known value may seem to be the other.
    changes[changes] = ~np.isin(numbers[changes], known)
    return np.where(changes, nearest, numbers) if changes.any() else numbers


def parser_tolerance(numbers: np.ndarray) -> np.ndarray:
    sizes = np.abs(numbers)
    return np.maximum(PARSER_ERROR * sizes, np.minimum(PARSER_ERROR_NEAR_ZERO, MAX_RELATIVE_PARSER_ERROR * sizes))


def known_fractions(feature: Feature, fitted: Fitted) -> np.ndarray:
    """Return the non-integer numbers at which a feature's result jumps: vocabulary values or bucket boundaries."""
    numbers = feature._known_numbers(fitted)
    return numbers[numbers != np.rint(numbers)]


def float_types(
    features: Mapping[str, Feature], fitted: Mapping[str, Fitted]
) -> dict[str, Literal["float32", "float64"]]:
    """Infer from their fitted values which columns held floats, and in which precision.

    This also detects doubles that were widened from float32, and serves saved transforms that have no types.
    """
    fractions_by_column: dict[str, list[np.ndarray]] = {}
    for name, feature in features.items():
        owner = feature._owner(name)
        if owner in fitted and not feature.part and features[owner]._learns_known_numbers():
            fractions = known_fractions(features[owner], fitted[owner])
            fractions_by_column.setdefault(feature.column or name, []).append(fractions)
    types: dict[str, Literal["float32", "float64"]] = {}
    for column, parts in fractions_by_column.items():
        fractions = np.concatenate(parts)
        if (nearest_float32(fractions) != fractions).any():
            types[column] = "float64"
        elif (as_printed(pa.array(fractions.astype(np.float32))).to_numpy() != fractions).any():
            types[column] = "float32"
    return types
