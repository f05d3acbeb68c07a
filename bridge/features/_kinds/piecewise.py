"""The feature for the piecewise-linear encoding of Gorishniy et al. (2022, arXiv:2203.05556)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..._arrow.ragged import Ragged
from ..._base.errors import RowLocation
from ..._convert.layout import Column
from .base import Encoder, Feature, Sample, numbers_of
from .numeric import without_sentinels
from .options import require_count
from .quantiles import quantile_cuts

MISSING_POSITION = -1


@dataclass(frozen=True, kw_only=True)
class Piecewise(Feature):
    """Maps a number to its float32 position `(n,)` from 0 to 1, interpolating linearly between quantiles.

    Null and NaN give -1. A model learns a vector for each piece. It adds up the vectors of the pieces below the number,
    and a share of the one that the number is in. So close numbers get close vectors, and the column takes part in the
    pairwise terms.

    Args:
        column: The column to read, by default the one with the feature's name.
        part: The part of a time to read: `hour`, `weekday`, `day`, `month`, `year`, or `days` since 1970.
        pieces: The largest number of equally full pieces to fit.

    Raises:
        FeatureError: If an option is invalid.

    Examples:
        >>> frame = spark.sql("VALUES (0), (10), (1000) AS rows(x)")
        >>> features.fit(frame, {"x": features.Piecewise(pieces=2)}).apply({"x": [5, 505, None]})["x"].tolist()
        [0.25, 0.75, -1.0]
    """

    pieces: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("pieces", self.pieces, maximum=1024)

    def _needs_sample(self) -> bool:
        return True

    def _fit(self, statistic: Sample) -> np.ndarray:
        """Return the knots, which are the ends of the pieces."""
        sample = without_sentinels(statistic)
        if not len(sample.values):
            return np.zeros(1)
        return np.unique([sample.values[0], *quantile_cuts(sample, self.pieces), sample.values[-1]])

    def _to_json(self, fitted: np.ndarray) -> dict[str, object]:
        return {"knots": fitted.tolist()}

    def _from_json(self, entry: Mapping[str, Any]) -> np.ndarray:
        return np.array(entry["knots"], np.float64)

    def _output_columns(self, name: str, encoder: Encoder) -> list[Column]:
        return [Column(name, "float32")]

    def _encode(self, name: str, encoder: Encoder, arrays: list[pa.Array], start: RowLocation) -> dict[str, Ragged]:
        knots = encoder.fitted[name]
        numbers = numbers_of(arrays[0])
        positions = np.zeros(len(numbers))
        if len(knots) > 1:
            # np.interp is avoided because its rounding depends on the processor. Halving keeps differences from
            # overflowing.
            halves = knots / 2
            within = numbers.clip(knots[0], knots[-1]) / 2
            piece = np.searchsorted(halves[1:-1], within, "right")
            widths = np.maximum(np.diff(halves), np.finfo(np.float64).tiny)
            positions = (piece + (within - halves[piece]) / widths[piece]) / len(widths)
        return {name: Ragged(np.where(np.isnan(numbers), MISSING_POSITION, positions).astype(np.float32))}

    def _describe(self, name: str, encoder: Encoder) -> str:
        return f"piecewise ({len(encoder.fitted[name]) - 1:,} pieces)"
