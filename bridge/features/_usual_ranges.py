"""Compute the ranges to which a model clips the floats that a transform passes on unclipped."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ._kinds.base import FLOAT32_MAX, Encoder
from ._kinds.categorical import Categorical
from ._kinds.numeric import signed_log

# A model takes weights of up to this many times training's largest, which is about as far as 10 deviations.
WEIGHT_MARGIN = 3.0


def usual_ranges(
    encoder: Encoder, weight_ranges: Mapping[str, tuple[float, float]]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the lowest and the highest float32 by output key. `weight_ranges` has those of training, by feature."""
    ranges = {name: feature._usual_range(name, encoder) for name, feature in encoder.features.items()}
    for name, ends in weight_ranges.items():
        feature = encoder.features[name]
        embedded = feature._as_embedded(name, encoder)
        if not isinstance(embedded, Categorical):  # A dense vector has no weights.
            continue
        widened = WEIGHT_MARGIN * np.array(ends).clip(-FLOAT32_MAX, FLOAT32_MAX)
        if getattr(feature, "scale", "raw") != "raw":
            widened = signed_log(widened)
        ranges[name if embedded.indicator else f"{name}_weights"] = widened[0], widened[1]
    in_float32 = {}
    for key, bounds in ranges.items():
        if bounds is not None:
            low, high = np.clip(bounds, -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
            in_float32[key] = low, high
    return in_float32
