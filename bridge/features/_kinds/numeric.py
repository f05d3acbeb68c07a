"""The feature that scales a number."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._arrow.ragged import Ragged
from ..._base.errors import RowLocation
from ..._convert.layout import Column
from .base import FLOAT32_MAX, Encoder, Feature, Sample, numbers_of
from .options import is_finite, require

SCALES = ("standardized", "raw", "log")

# A sentinel, such as the largest double, stands for "unknown". It is huge, and far from all ordinary values.
MIN_SENTINEL = 1e9 - 1
SENTINEL_DISTANCE = 1e4  # As a multiple of the range of the ordinary values.
MAX_SENTINELS = 4

# A sentinel is scaled to this. Other numbers are clipped to it, or to training's extremes if those lie further out.
MAX_DEVIATIONS = 10.0

# Values that differ by no more than this share of their size, as 0.3 and 0.1 + 0.2 do, differ only by rounding.
ROUNDING = 64 * float(np.finfo(np.float64).eps)
FLOAT32_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Moments(NamedTuple):
    """The mean and standard deviation, taken after any logarithm, and the extremes, taken before it."""

    mean: float
    deviation: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Numeric(Feature):
    """Scales a number to float32 `(n,)`.

    An infinity becomes the fitted extreme. A standardized number is clipped to 10 standard deviations, or to the fitted
    extremes where those lie further out.

    Args:
        column: The column to read, by default the one with the feature's name.
        part: The part of a time to read: `hour`, `weekday`, `day`, `month`, `year`, or `days` since 1970.
        scale: `"standardized"`, `"raw"`, or `"log"`, which standardizes sign(x) log(1 + |x|).
        default: The value, in the column's units, that replaces null and NaN. Without one, their result is 0.

    Raises:
        FeatureError: If an option is invalid.

    Examples:
        >>> frame = spark.sql("VALUES (10), (30) AS rows(x)")
        >>> features.fit(frame, {"x": features.Numeric()}).apply({"x": [10, 40, None]})["x"].tolist()
        [-1.0, 2.0, 0.0]
    """

    scale: str = "standardized"
    default: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.scale in SCALES, "scale", self.scale, "standardized, raw or log")
        require(self.default is None or is_finite(self.default), "default", self.default, "a finite number")

    def _needs_sample(self) -> bool:
        return True

    def _fit(self, statistic: Sample) -> Moments:
        """Compute the weighted mean, the standard deviation and the range of the sample, whose values are sorted."""
        values, weights = statistic if self.scale == "raw" else without_sentinels(statistic)
        if not len(values):
            return Moments(0.0, 1.0, 0.0, 0.0)
        logged = self._logged(values)
        unit = 2.0 ** (math.frexp(np.abs(logged).max())[1] - 1)  # Dividing by this keeps squares from overflowing.
        scaled = logged / unit
        total = _exact_sum(weights)
        mean = _exact_sum(scaled * weights) / total if logged[0] < logged[-1] else scaled[0]
        deviation = math.sqrt(_exact_sum(np.square(scaled - mean) * weights) / total)
        if _is_constant(values[0], values[-1]):
            deviation = 0.0
        return Moments(float(mean * unit), deviation * unit or 1.0, float(values[0]), float(values[-1]))

    def _to_json(self, fitted: Moments) -> dict[str, object]:
        return {"moments": fitted._asdict()}

    def _from_json(self, entry: Mapping[str, Any]) -> Moments:
        return Moments(**entry["moments"])

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        return [Column(name, "float32")]

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        return {name: Ragged(self._scaled(numbers_of(arrays[0]), encoder.fitted[name]))}

    def _is_elementwise(self, name: str, encoder: Encoder) -> bool:
        return True

    def _mapped(self, fitted: Moments, values: np.ndarray) -> np.ndarray:
        return self._scaled(values, fitted)

    def _stack_key(self, fitted: Moments) -> Hashable | None:
        return self.scale, self.default

    def _stacked(self, states: Sequence[Moments]) -> Moments:
        return Moments(*np.array(states).T.copy())

    def _scaled(self, numbers: np.ndarray, moments: Moments) -> np.ndarray:
        """Scale numbers to float32. The moments may be arrays, which broadcast along the last axis.

        An infinity becomes the end of the fitted range, and a missing number becomes `default` or else 0. Outliers are
        clipped, unless the scale is raw.
        """
        if self.scale != "raw" and ((numbers >= moments.low) & (numbers <= moments.high)).all():  # and so not NaN
            return _as_float32(self._standardized(numbers, moments))
        is_default: np.ndarray | bool = False
        if not np.isfinite(numbers).all():
            numbers = np.where(np.isinf(numbers), np.where(numbers > 0, moments.high, moments.low), numbers)
            if self.default is not None:
                is_default = np.isnan(numbers)
                numbers = np.where(is_default, self.default, numbers)
        if self.scale != "raw":
            scaled = self._standardized(numbers, moments)
            if ((numbers < moments.low) | (numbers > moments.high)).any():
                # The default isn't clipped, since the model saw it in training.
                clipped = np.where(is_default, scaled, scaled.clip(*self._limits(moments)))
                is_sentinel = _are_sentinels(numbers, moments.low, moments.high)
                scaled = np.where(is_sentinel, np.copysign(MAX_DEVIATIONS, scaled), clipped)
            numbers = scaled
        return _as_float32(np.where(np.isnan(numbers), 0, numbers))

    def _standardized(self, numbers: np.ndarray, moments: Moments) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (self._logged(numbers) - moments.mean) / moments.deviation

    def _limits(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and highest value that a standardized number is clipped to."""
        lowest, highest = self._standardized(np.array([moments.low, moments.high]), moments)
        reach = _max_deviations(moments)
        return np.minimum(lowest, -reach).clip(-FLOAT32_MAX), np.maximum(highest, reach).clip(max=FLOAT32_MAX)

    def _usual_range(self, name: str, encoder: Encoder) -> tuple[Any, Any] | None:
        return self._raw_range(encoder.fitted[name])

    def _raw_range(self, moments: Moments) -> tuple[Any, Any] | None:
        """Return the raw scale's equivalent of `_limits`, in the column's units and including a null's result."""
        if self.scale != "raw":
            return None
        missing = self.default or 0.0
        with np.errstate(over="ignore"):
            reach = _max_deviations(moments) * moments.deviation
            lowest = np.minimum(moments.low, moments.mean - reach)
            highest = np.maximum(moments.high, moments.mean + reach)
        return np.minimum(lowest, missing), np.maximum(highest, missing)

    def _describe(self, name: str, encoder: Encoder) -> str:
        return f"numeric ({self.scale})"

    def _logged(self, numbers: np.ndarray) -> np.ndarray:
        return signed_log(numbers) if self.scale == "log" else numbers


def _as_float32(numbers: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0, which Spark doesn't always keep, into 0.0.
    return (np.minimum(np.maximum(numbers, -FLOAT32_MAX), FLOAT32_MAX) + 0.0).astype(np.float32)


def signed_log(numbers: np.ndarray) -> np.ndarray:
    """Compute sign(x) log(1 + |x|) with the C library's logarithm. NumPy's own for AVX-512 gives other last bits."""
    logs = pc.log1p(np.abs(numbers).ravel()).to_numpy()
    return np.copysign(logs.reshape(numbers.shape), numbers)


def _exact_sum(values: np.ndarray) -> float:
    return math.fsum(values.data)  # Iterating over a memory view is three times as fast as over the array.


def _max_deviations(moments: Moments) -> np.ndarray:
    """Return how many deviations a number may lie from the mean: 0 for a constant, as a model knows no other value."""
    return np.where(_is_constant(moments.low, moments.high), 0, MAX_DEVIATIONS)


def _is_constant(low: float, high: float) -> np.ndarray:
    """Return whether `low` and `high` differ at most by rounding. Two different integers never count as such."""
    extremes = np.array([low, high])
    with np.errstate(over="ignore"):
        are_float32 = (extremes.astype(np.float32) == extremes).all(axis=0)
        rounding = np.where(are_float32, FLOAT32_ROUNDING, ROUNDING) * np.abs(extremes).max(axis=0)
        are_close = extremes[1] - extremes[0] <= rounding
    are_whole = (extremes == np.rint(extremes)).all(axis=0)
    return (extremes[0] == extremes[1]) | (are_close & ~are_whole)


def sentinel_margin(low: float, high: float) -> np.ndarray:
    """Return how far a sentinel lies outside the ordinary values at least."""
    with np.errstate(over="ignore"):
        return np.where(high > low, SENTINEL_DISTANCE * (high - low), math.inf)


def _are_sentinels(numbers: np.ndarray, low: float, high: float) -> np.ndarray:
    """Mark the numbers that are sentinels, given that ordinary values range from `low` to `high`."""
    margin = sentinel_margin(low, high)
    with np.errstate(over="ignore"):
        return (np.abs(numbers) >= MIN_SENTINEL) & ((numbers < low - margin) | (numbers > high + margin))


def without_sentinels(sample: Sample) -> Sample:
    """Drop the largest set of distinct values at the sample's two ends that are all sentinels relative to the rest."""
    if np.abs(sample.values).max(initial=0) < MIN_SENTINEL:
        return sample
    distinct = np.unique(sample.values)
    for count in range(min(MAX_SENTINELS, len(distinct) - 2), 0, -1):
        for below in range(count + 1):
            low = float(distinct[below])
            high = float(distinct[len(distinct) - 1 - (count - below)])
            if _are_sentinels(distinct[(distinct < low) | (distinct > high)], low, high).all():
                ordinary = (sample.values >= low) & (sample.values <= high)
                return Sample(sample.values[ordinary], sample.weights[ordinary])
    return sample
